#pragma once

#include <cstdint>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/float8.hpp"
#include "kvcache/storage/detail/packing.hpp"

// The arithmetic of storing a value. Every back end calls it, so they all store the same bytes.

namespace kvcache::detail {

/// Maps a float to an integer that sorts by magnitude, with NaN above infinity, so that taking a maximum never loses a
/// NaN. The float's sign becomes the lowest bit.
[[nodiscard]] KVCACHE_HOST_DEVICE inline std::uint32_t magnitude_rank(float value) noexcept {
  const auto bits = bit_cast<std::uint32_t>(value);
  return bits << 1U | bits >> 31U;
}

[[nodiscard]] KVCACHE_HOST_DEVICE constexpr bool is_finite_rank(std::uint32_t rank) noexcept {
  return rank / 2 < float_infinity;
}

[[nodiscard]] KVCACHE_HOST_DEVICE inline float not_a_number() noexcept { return bit_cast<float>(float_magnitude); }

/// The scale for one token and head, given the largest `magnitude_rank` of its channels. If a channel is NaN or
/// infinite, the scale is NaN, so the whole head reads back as NaN. Otherwise the scale is capped: it must fit its
/// type, and no stored value may exceed 2¹²⁰, which keeps attention's sums from overflowing.
template <scaled_format Format>
[[nodiscard]] KVCACHE_HOST_DEVICE auto scale_for(std::uint32_t rank) noexcept {
  using scale_type = typename scale_of<Format>::type;
  constexpr auto max_scale = lesser(max_finite<scale_type>, 0x1p120F / Format::largest_code);
  const auto scale = rounded_up<scale_type>(
      is_finite_rank(rank) ? lesser(bit_cast<float>(rank / 2) / Format::largest_code, max_scale) : not_a_number());
  if constexpr (nibble_format<Format>) {
    if (rank % 2 == 0) return scale_type(-static_cast<float>(scale));
  }
  return scale;
}

/// The format of staged keys: f16, except that a finite key is clamped to ±`limit` and never becomes infinite. A GPU's
/// tensor cores also take the dequantized keys as f16, so `limit` is below f16's maximum by at least the rounding error
/// of int8, which is half of its largest step.
struct saturating_f16 {
  using code = half;
  static constexpr float limit = 65216;

  KVCACHE_HOST_DEVICE static code encode(float value) noexcept {
    return half(is_finite_rank(magnitude_rank(value)) ? greater(lesser(value, limit), -limit) : value);
  }
};

/// The quantization parameters of one key channel in one block: a code stands for code × step + centre.
template <staged_format Format>
struct channel_range {
  typename Format::step step;
  typename Format::centre centre;

  /// Chooses parameters whose codes span `min_value` to `max_value`. Unless `are_finite`, the whole channel reads back
  /// as NaN.
  [[nodiscard]] KVCACHE_HOST_DEVICE static channel_range covering(float min_value, float max_value,
                                                                  bool are_finite) noexcept {
    using step_type = typename Format::step;
    using centre_type = typename Format::centre;
    if (!are_finite) return {rounded_up<step_type>(not_a_number()), centre_type(0.0F)};
    // The centre is rounded coarsely, so the step is measured from the rounded centre.
    if constexpr (Format::lowest_code == -Format::highest_code) {
      const centre_type middle((min_value + max_value) / 2);
      const auto at = static_cast<float>(middle);
      return {rounded_up<step_type>(greater(max_value - at, at - min_value) / Format::highest_code), middle};
    } else {
      const auto size = rounded_up<step_type>((max_value - min_value) / (Format::highest_code - Format::lowest_code));
      return {size, centre_type(min_value - Format::lowest_code * static_cast<float>(size))};
    }
  }

  [[nodiscard]] KVCACHE_HOST_DEVICE typename Format::code quantize(float value) const noexcept {
    const auto size = static_cast<float>(step);
    if (!(size > 0)) return Format::encode(0);
    return Format::encode(
        greater(lesser((value - static_cast<float>(centre)) / size, Format::highest_code), Format::lowest_code));
  }
};

template <element_format Format>
[[nodiscard]] KVCACHE_HOST_DEVICE typename Format::code quantize(float value, [[maybe_unused]] float scale) noexcept {
  if constexpr (scaled_format<Format>) {
    constexpr float limit = Format::largest_code;
    constexpr float highest = nibble_format<Format> ? lesser(limit, 7) : limit;
    return Format::encode(scale > 0 || scale < 0 ? greater(lesser(value / scale, highest), -limit) : 0.0F);
  } else {
    return Format::encode(value);
  }
}

}  // namespace kvcache::detail
