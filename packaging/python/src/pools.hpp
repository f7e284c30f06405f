#pragma once

#include <kvcache/any_cache.hpp>
#include <vector>

namespace kvcache::python {

/// Those that were compiled in. Each object of kernels adds its own as the module is loaded.
inline std::vector<pool_type>& pool_types() {
  static std::vector<pool_type> types;
  return types;
}

}  // namespace kvcache::python
