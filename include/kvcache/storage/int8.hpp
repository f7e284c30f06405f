#pragma once

#include <cmath>
#include <cstdint>

#include "kvcache/core/detail/float8.hpp"
#include "kvcache/storage/storage_format.hpp"

namespace kvcache {

/// Stores each number in a signed byte.
///
/// Values have a one-byte scale for each token and head. Keys stay in f16 until their block is full, and are then
/// quantized with a one-byte scale (`step`) and offset (`centre`) for each channel. The default block size is 32
/// tokens.
struct int8 {
  using code = std::int8_t;
  using scale = detail::short_scale;
  static constexpr float largest_code = 127;
  KVCACHE_HOST_DEVICE static code encode(float value) noexcept { return static_cast<code>(::rintf(value)); }

  struct key_format {
    using code = std::int8_t;
    using step = detail::short_half;
    using centre = detail::float8_e4m3;
    static constexpr float lowest_code = -127;
    static constexpr float highest_code = 127;
    static constexpr int block_size = 32;
    KVCACHE_HOST_DEVICE static code encode(float value) noexcept { return int8::encode(value); }
  };
};
static_assert(scaled_format<int8> && detail::staged_format<int8::key_format>);

}  // namespace kvcache
