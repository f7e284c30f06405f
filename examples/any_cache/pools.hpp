#pragma once

#include <kvcache/any_cache.hpp>
#include <vector>

/// The pool types that a name may choose.
[[nodiscard]] std::vector<kvcache::pool_type> cpu_pools();
