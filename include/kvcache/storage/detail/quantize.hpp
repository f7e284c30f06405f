#pragma once

#include <cstdint>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/float8.hpp"
#include "kvcache/storage/detail/packing.hpp"

// The arithmetic of storing a value. Every back end calls it, so they all store the same bytes.

namespace kvcache::detail {

/// Orders floats by magnitude, with NaN above infinity, so that a maximum cannot lose a NaN. The sign is
/// the lowest bit.
[[nodiscard]] KVCACHE_HOST_DEVICE inline std::uint32_t magnitude_rank(float value) noexcept {
  const auto bits = bit_cast<std::uint32_t>(value);
  return bits << 1U | bits >> 31U;
}

[[nodiscard]] KVCACHE_HOST_DEVICE constexpr bool is_finite_rank(std::uint32_t rank) noexcept {
  return rank / 2 < float_infinity;
}

[[nodiscard]] KVCACHE_HOST_DEVICE inline float not_a_number() noexcept { return bit_cast<float>(float_magnitude); }

/// The scale of a row whose largest `magnitude_rank` is given. A row with a NaN or an infinity in it
/// gets a NaN scale, and so reads as NaN throughout. A finite one saturates: at the largest scale, or at 2¹²⁰, which
/// leaves room for attention's sums.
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

/// How staged keys are written: as f16, but a finite key saturates. The limit leaves room for half of int8's largest
/// step, since a GPU's tensor cores get the quantized keys as f16 too.
struct saturating_f16 {
  using code = half;
  static constexpr float limit = 65216;

  KVCACHE_HOST_DEVICE static code encode(float value) noexcept {
    return half(is_finite_rank(magnitude_rank(value)) ? greater(lesser(value, limit), -limit) : value);
  }
};

/// What the codes of one channel of a block stand for, in a staged format.
template <staged_format Format>
struct channel_range {
  typename Format::step step;
  typename Format::centre centre;

  /// For values from `least` to `most`. With a NaN or an infinity among them, the channel reads as NaN.
  [[nodiscard]] KVCACHE_HOST_DEVICE static channel_range covering(float least, float most, bool are_finite) noexcept {
    using step_type = typename Format::step;
    using centre_type = typename Format::centre;
    if (!are_finite) return {rounded_up<step_type>(not_a_number()), centre_type(0.0F)};
    if constexpr (Format::lowest_code == -Format::highest_code) {  // The step makes up for a rough centre.
      const centre_type middle((least + most) / 2);
      const auto at = static_cast<float>(middle);
      return {rounded_up<step_type>(greater(most - at, at - least) / Format::highest_code), middle};
    } else {
      const auto size = rounded_up<step_type>((most - least) / (Format::highest_code - Format::lowest_code));
      return {size, centre_type(least - Format::lowest_code * static_cast<float>(size))};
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
