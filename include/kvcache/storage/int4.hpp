#pragma once

#include <cmath>
#include <cstdint>

#include "kvcache/core/float16.hpp"
#include "kvcache/storage/storage_format.hpp"

namespace kvcache {

/// Four bits for each value. Values have a scale for each token and head, whose sign gives their
/// largest magnitude the code −8, so that all 16 codes are used. Keys are staged, and have a step
/// and a centre for each channel of a block, which is then 64 tokens by default.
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
