#pragma once

#include <cmath>
#include <cstdint>

#include "kvcache/core/host_device.hpp"
#include "kvcache/storage/storage_format.hpp"

namespace kvcache {

/// A signed byte for each value, and a float scale for each token and head.
struct int8 {
  using code = std::int8_t;
  static constexpr float largest_code = 127;
  KVCACHE_HOST_DEVICE static code encode(float value) noexcept { return static_cast<code>(::rintf(value)); }
};
static_assert(scaled_format<int8>);

}  // namespace kvcache
