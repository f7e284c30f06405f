#pragma once

#include <kvcache/any_pool.hpp>
#include <string>

#include "pools.hpp"

namespace kvcache::python {

template <class Format, class Backend, bool WithLatent>
bool add_pools() {
  const std::string name(detail::format_name<Format>);
  pool_types().push_back(pool_type_of<kv<Format>, Backend>(name));
  if constexpr (WithLatent) pool_types().push_back(pool_type_of<latent<Format>, Backend>("latent-" + name));
  return true;
}

}  // namespace kvcache::python
