// The one file that compiles kernels. The tools link it too.

#include "any_cache/pools.hpp"

#include <kvcache/any_pool.hpp>

std::vector<kvcache::pool_type> cpu_pools() { return kvcache::standard_pools<kvcache::cpu_backend>(); }
