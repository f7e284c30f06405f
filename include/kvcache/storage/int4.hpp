#pragma once

#include <cmath>
#include <cstdint>

#include "kvcache/core/float16.hpp"
#include "kvcache/storage/storage_format.hpp"

namespace kvcache {

/// Stores each number in four bits.
///
/// Values have a scale for each token and head. The scale's sign is chosen so that the value of largest magnitude gets
/// the code −8, which puts all 16 codes to use. Keys stay in f16 until their block is full, and are then quantized with
/// a scale (`step`) and an offset (`centre`) for each channel. The default block size is 64 tokens.
struct int4 {
  using code = std::int8_t;
  static constexpr int bits = 4;
  static constexpr float largest_code = 8;
  KVCACHE_HOST_DEVICE static code encode(float value) noexcept { return static_cast<code>(::rintf(value)); }

  struct key_format {
    using code = std::int8_t;
    using step = half;
    using centre = half;
    static constexpr int bits = 4;
    static constexpr float lowest_code = -8;
    static constexpr float highest_code = 7;
    static constexpr int block_size = 64;
    KVCACHE_HOST_DEVICE static code encode(float value) noexcept { return int4::encode(value); }
  };
};
static_assert(scaled_format<int4> && detail::staged_format<int4::key_format>);

}  // namespace kvcache
