#pragma once

#include <cstdint>

#include "kvcache/core/arithmetic.hpp"
#include "kvcache/core/float16.hpp"
#include "kvcache/storage/storage_format.hpp"

// The arithmetic of storing a value. Every back end calls it, so they all store the same bytes.

namespace kvcache::detail {

/// Orders floats by magnitude, with NaN above infinity, so that a maximum cannot lose a NaN.
[[nodiscard]] KVCACHE_HOST_DEVICE inline std::uint32_t magnitude_bits(float value) noexcept {
  return bit_cast<std::uint32_t>(value) & float_magnitude;
}

/// The scale of a row whose largest `magnitude_bits` is given. A row with a NaN or an infinity in it
/// gets a NaN scale, and so reads as NaN throughout.
template <scaled_format Format>
[[nodiscard]] KVCACHE_HOST_DEVICE float scale_for(std::uint32_t largest) noexcept {
  return largest < float_infinity ? bit_cast<float>(largest) / Format::largest_code : bit_cast<float>(float_magnitude);
}

template <storage_format Format>
[[nodiscard]] KVCACHE_HOST_DEVICE typename Format::code quantize(float value, [[maybe_unused]] float scale) noexcept {
  if constexpr (scaled_format<Format>) {
    constexpr float limit = Format::largest_code;
    return Format::encode(scale > 0 ? greater(lesser(value / scale, limit), -limit) : 0.0F);
  } else {
    return Format::encode(value);
  }
}

}  // namespace kvcache::detail
