#pragma once

// From a format's codes, in registers, to the operands of a tensor core.

#include <cstdint>
#include <type_traits>

#include "kvcache/core/detail/float8.hpp"
#include "kvcache/cuda/detail/hardware.cuh"
#include "kvcache/storage/detail/packing.hpp"
#include "kvcache/storage/fp8.hpp"

namespace kvcache::detail::cuda {

template <class Code>
concept float8_code = std::is_same_v<Code, float8_e4m3> || std::is_same_v<Code, float8_e5m2>;

/// A format whose every code fits the operand type: a float of 8 or 16 bits, or a byte or less with scales.
template <class Format>
concept tensor_core_format =
    element_format<Format> && (std::is_same_v<typename Format::code, half> ||
                               std::is_same_v<typename Format::code, bfloat16> || float8_code<typename Format::code> ||
                               (sizeof(typename Format::code) == 1 &&
                                (staged_format<Format> || (scaled_format<Format> && Format::largest_code <= 65504))));

/// The same 16 bits in both halves of a word.
[[nodiscard]] __device__ constexpr std::uint32_t both(std::uint32_t bits) noexcept { return bits | bits << 16U; }

/// Two e4m3 codes with their bits moved into the places of `half`s, which makes them 256 times too small. A NaN code
/// reads as the number 480 would.
[[nodiscard]] __device__ inline std::uint32_t widen_e4m3_bits(std::uint32_t word, unsigned low,
                                                              unsigned high) noexcept {
  return extend_signs(word, low, high) << 7U & both(0xBF80);
}

/// Bytes `low` and `high` of a word, which are numbers of type `Byte`, as two `half`s.
template <class Byte>
[[nodiscard]] __device__ std::uint32_t widen(std::uint32_t word, unsigned low, unsigned high) noexcept {
  constexpr std::uint32_t one = both(0x3C00);
  if constexpr (std::is_same_v<Byte, std::int8_t>) {
    // From 1,024 up, consecutive halves differ by 1. This computes (1,024 + 128 + code) − 1,152.
    return multiply_add_halves(__byte_perm(word ^ 0x8080'8080U, 0x64, 0x4040U | high << 8U | low), one, both(0xE480));
  } else if constexpr (std::is_same_v<Byte, short_half>) {
    return __byte_perm(word, 0, 0x4040U | high << 8U | low) << 7U;
  } else if constexpr (std::is_same_v<Byte, float8_e5m2>) {
    return __byte_perm(word, 0, 0x0404U | high << 12U | low << 4U);
  } else if constexpr (std::is_same_v<Byte, float8_e4m3>) {
    return multiply_add_halves(widen_e4m3_bits(word, low, high), both(0x5C00), both(0x8000));
  } else {
    const auto decode = [&](unsigned byte) {
      return static_cast<float>(bit_cast<Byte>(static_cast<std::uint8_t>(word >> 8 * byte)));
    };
    return pack<half>(decode(low), decode(high));
  }
}

template <tensor_core_format Format>
struct operands {
  using code = typename Format::code;
  using type = std::conditional_t<std::is_same_v<code, bfloat16>, bfloat16, half>;

  /// How many codes fit in 16 bits.
  static constexpr int packing = nibble_format<Format> ? 4 : 2 / sizeof(code);
  /// 2 for 4-bit codes, where field 0 is the first half of a head's channels and field 1 the second. Otherwise 1.
  static constexpr int fields = nibble_format<Format> ? 2 : 1;
  /// A code's value is its operand times this. It is folded into the token's scale, which saves a multiplication for
  /// each code.
  static constexpr float code_scale = std::is_same_v<code, float8_e4m3> && scaled_format<Format> ? 256 : 1;

  /// The codes in bytes `low` and `high` of a word, as two operands.
  [[nodiscard]] __device__ static std::uint32_t pair(std::uint32_t word, unsigned low, unsigned high,
                                                     [[maybe_unused]] int field) noexcept {
    if constexpr (nibble_format<Format>) {
      // (1,024 + 8 + code) − 1,032, or from the upper four bits (1,024 + 16 × (8 + code)) ÷ 16 − 72.
      const std::uint32_t bytes = high == low + 2 ? word >> 8 * low : __byte_perm(word, 0, high << 8U | low);
      if (field == 0)
        return multiply_add_halves(mask_and_flip(bytes, both(0xF), both(0x6408)), both(0x3C00), both(0xE408));
      return multiply_add_halves(mask_and_flip(bytes, both(0xF0), both(0x6480)), both(0x2C00), both(0xD480));
    } else if constexpr (code_scale != 1) {
      return widen_e4m3_bits(word, low, high);
    } else if constexpr (std::is_same_v<code, float8_e4m3>) {
      // Without a scale to carry a NaN, a code may be NaN, which `widen` reads as 480. Only 480 × 140 overflows, and ∞
      // × 0 restores the NaN.
      const std::uint32_t values = widen<code>(word, low, high);
      return multiply_add_halves(multiply_add_halves(values, both(0x5860), 0), 0, values);
    } else {
      return widen<code>(word, low, high);
    }
  }
};

/// The steps and centres that dequantize two adjacent channels of staged keys.
struct range_pair {
  std::uint32_t steps;
  std::uint32_t centres;

  [[nodiscard]] __device__ std::uint32_t decode(std::uint32_t codes) const noexcept {
    return multiply_add_halves(codes, steps, centres);
  }
};

}  // namespace kvcache::detail::cuda
