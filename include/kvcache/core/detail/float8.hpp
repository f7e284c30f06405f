#pragma once

#include <cstdint>
#include <type_traits>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/float16.hpp"

namespace kvcache::detail {

/// The 8-bit floats of the OCP standard. They round to nearest even, and saturate at `largest`.
template <unsigned MantissaBits>
struct float8 {
  static_assert(MantissaBits == 2 || MantissaBits == 3);
  static constexpr float largest = MantissaBits == 3 ? 448 : 57344;
  static constexpr float smallest_normal = MantissaBits == 3 ? 0x1p-6F : 0x1p-14F;
  /// The difference between the exponent biases of float and of this type, shifted into a float's exponent field.
  static constexpr std::uint32_t exponent_gap = (MantissaBits == 3 ? 120U : 112U) << 23U;

  std::uint8_t bits;

  float8() = default;

  KVCACHE_HOST_DEVICE explicit float8(float value) noexcept {
    const auto word = bit_cast<std::uint32_t>(value);
    const float magnitude = lesser(bit_cast<float>(word & float_magnitude), largest);
    // Adding this constant to a subnormal magnitude rounds it, and leaves its code in the sum's lowest bits.
    constexpr float subnormal_anchor = MantissaBits == 3 ? 0x1p14F : 0x1p7F;
    const std::uint32_t code = magnitude < smallest_normal
                                   ? bit_cast<std::uint32_t>(magnitude + subnormal_anchor) & 0xFU
                                   : round_off(bit_cast<std::uint32_t>(magnitude) - exponent_gap, 23 - MantissaBits);
    bits = static_cast<std::uint8_t>((word & float_magnitude) > float_infinity ? nan : code | (word >> 24U & 0x80U));
  }

  KVCACHE_HOST_DEVICE explicit operator float() const noexcept {
    const std::uint32_t magnitude = bits & 0x7FU;
    const auto widened = static_cast<std::uint16_t>(
        magnitude == nan ? 0x7FFFU : (bits & 0x80U) << 8U | magnitude << (10 - MantissaBits));
    return static_cast<float>(bit_cast<half>(widened)) * (MantissaBits == 3 ? 256 : 1);
  }

 private:
  static constexpr std::uint32_t nan = 0x7F;
};

using float8_e4m3 = float8<3>;
using float8_e5m2 = float8<2>;

/// A positive `half` cut to one byte: its exponent, and 3 bits of its mantissa.
struct short_half {
  std::uint8_t bits;

  KVCACHE_HOST_DEVICE explicit operator half() const noexcept {
    return bit_cast<half>(static_cast<std::uint16_t>(bits << 7U));
  }
  KVCACHE_HOST_DEVICE explicit operator float() const noexcept { return static_cast<float>(static_cast<half>(*this)); }
};

/// A one-byte scale: a `short_half` divided by 64. That range suits a scale which maps f16 values to int8 codes.
struct short_scale {
  static constexpr float unit = 1.0F / 64;
  short_half units;

  KVCACHE_HOST_DEVICE explicit operator float() const noexcept { return static_cast<float>(units) * unit; }
};

/// The largest finite value of each type that is used for scales.
template <class Number>
inline constexpr float max_finite = 0x1.FEp127F;  // bfloat16's
template <>
inline constexpr float max_finite<half> = 65504;
template <>
inline constexpr float max_finite<short_scale> = 61440 * short_scale::unit;

/// Rounds `value`, which must not be negative, up to the nearest `Number`. A value beyond the type's range becomes
/// infinite, and NaN stays NaN.
template <class Number>
[[nodiscard]] KVCACHE_HOST_DEVICE Number rounded_up(float value) noexcept {
  if constexpr (std::is_same_v<Number, short_scale>) {
    return {rounded_up<short_half>(value / short_scale::unit)};
  } else if constexpr (std::is_same_v<Number, short_half>) {
    return {static_cast<std::uint8_t>(lesser(ceil_div<std::uint32_t>(rounded_up<half>(value).bits, 128), 255))};
  } else {
    Number nearest(value);
    if (static_cast<float>(nearest) < value) ++nearest.bits;
    return nearest;
  }
}

}  // namespace kvcache::detail
