#pragma once

#include <kvcache/any_pool.hpp>
#include <vector>

#include "support/any_device.hpp"
#include "support/device_adapter.hpp"

namespace test {

/// Those of `pool_names`. Other tests use most of these storages, so a unity build compiles their kernels once.
template <class Backend>
std::vector<kvcache::pool_type> pools_on() {
  using namespace kvcache;
  return {pool_type_of<kv<f32>, Backend>("f32"),
          pool_type_of<kv<f16>, Backend>("f16"),
          pool_type_of<kv<bf16>, Backend>("bf16"),
          pool_type_of<kv<int8>, Backend>("int8"),
          pool_type_of<kv<int8, kvcache::int4>, Backend>("int8-int4"),
          pool_type_of<kv<kvcache::int4>, Backend>("int4"),
          pool_type_of<kv<fp8_e4m3, fp8_e5m2>, Backend>("fp8"),
          pool_type_of<kv<backwards>, Backend>("grouped"),
          pool_type_of<latent<kvcache::int4, int8>, Backend>("latent")};
}

}  // namespace test
