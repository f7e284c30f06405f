#pragma once

// Floats as a GPU has them. This shares no code with the library, whose conversions it runs.

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

namespace emulator {

// Both 16-bit formats read the low half of a word, and round to nearest even. They have no branches, so that loops
// over them become vector code.

struct f16 {
  static float widen(std::uint32_t bits) {
    const std::uint32_t size = bits & 0x7FFFU;
    const std::uint32_t normal = (size << 13U) + ((size >= 0x7C00U ? 255U - 31U : 127U - 15U) << 23U);
    const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(size)) * 0x1p-24F);
    return std::bit_cast<float>((size < 0x400U ? subnormal : normal) | (bits & 0x8000U) << 16U);
  }

  static std::uint32_t narrow(float value) {
    const float size = std::fabs(value);
    const auto bits = std::bit_cast<std::uint32_t>(size);
    const std::uint32_t normal = (bits - ((127U - 15U) << 23U) + 0xFFFU + (bits >> 13U & 1U)) >> 13U;
    // The last place of a half is 2^-24, which is that of a subnormal f16.
    const std::uint32_t subnormal = std::bit_cast<std::uint32_t>(size + 0.5F) - std::bit_cast<std::uint32_t>(0.5F);
    const std::uint32_t finite = size < 0x1p-14F ? subnormal : normal;
    const std::uint32_t sign = std::bit_cast<std::uint32_t>(value) >> 16U & 0x8000U;
    const std::uint32_t number = (size >= 65520.0F ? 0x7C00U : finite) | sign;
    return std::isnan(value) ? 0x7FFFU : number;
  }
};

struct bf16 {
  static float widen(std::uint32_t bits) { return std::bit_cast<float>(bits << 16U); }

  static std::uint32_t narrow(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    return std::isnan(value) ? 0x7FFFU : (bits + 0x7FFFU + (bits >> 16U & 1U)) >> 16U;
  }
};

/// a + b, with its last bit set if it is inexact. Narrowing that gives what narrowing the exact sum would.
inline float add_rounding_to_odd(float a, float b) {
  const float sum = a + b;
  const float b_part = sum - a;
  const float error = (a - (sum - b_part)) + (b - b_part);
  const auto bits = std::bit_cast<std::uint32_t>(sum);
  const std::uint32_t toward_zero = bits - ((bits ^ std::bit_cast<std::uint32_t>(error)) >> 31U);
  return std::bit_cast<float>(std::fabs(error) > 0 ? toward_zero | 1U : bits);
}

/// What `.ftz` and `.sat` do to the operands and the result of an instruction.
template <class T>
class float_rules {
 public:
  float_rules(bool flushes, bool saturates)
      : smallest_(flushes ? std::numeric_limits<T>::min() : 0), saturates_(saturates) {}

  [[nodiscard]] T operand(T value) const { return std::fabs(value) < smallest_ ? std::copysign(T{0}, value) : value; }

  [[nodiscard]] T result(T value) const {
    const T flushed = operand(value);
    const T above_zero = flushed > 0 ? flushed : 0;
    const T saturated = above_zero < 1 ? above_zero : 1;
    const T plain = std::isnan(value) ? static_cast<T>(std::bit_cast<float>(0x7FFF'FFFF)) : flushed;
    return saturates_ != 0 ? saturated : plain;
  }

 private:
  T smallest_;
  T saturates_;  ///< Not a bool, which would keep a loop from becoming vector code.
};

}  // namespace emulator
