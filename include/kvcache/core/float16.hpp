#pragma once

#include <cstdint>
#include <cstring>

#include "kvcache/core/host_device.hpp"

namespace kvcache {
namespace detail {

/// std::bit_cast, for device code too.
template <class To, class From>
  requires(sizeof(To) == sizeof(From))
[[nodiscard]] KVCACHE_HOST_DEVICE inline To bit_cast(From from) noexcept {
  To to;
  std::memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

/// Drops the low `shift` bits, rounding to nearest with ties to even.
[[nodiscard]] KVCACHE_HOST_DEVICE constexpr std::uint32_t round_off(std::uint32_t bits, unsigned shift) noexcept {
  return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1U)) >> shift;
}

inline constexpr std::uint32_t float_infinity = 0x7F80'0000U;
inline constexpr std::uint32_t float_magnitude = 0x7FFF'FFFFU;

// These replace std::isfinite and std::isnan, which -ffast-math turns into constants. They take a reference, because
// under that flag clang assumes that a float passed by value is finite.
[[nodiscard]] inline bool is_finite(const float& value) noexcept {
  std::uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return (bits & float_magnitude) < float_infinity;
}
[[nodiscard]] inline bool is_nan(const double& value) noexcept {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits << 1U > 0xFFE0'0000'0000'0000U;
}

}  // namespace detail

/// IEEE binary16, with the bits of CUDA's `__half` and PyTorch's float16. Rounds to nearest even.
struct half {
  std::uint16_t bits;

  half() = default;

  KVCACHE_HOST_DEVICE explicit half(float value) noexcept {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto word = detail::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = word & detail::float_magnitude;
    std::uint32_t result = (word >> 16U) & 0x8000U;
    if (magnitude > detail::float_infinity) {
      result = 0x7FFFU;
    } else if (magnitude >= smallest_overflow) {
      result |= 0x7C00U;
    } else if (magnitude >= smallest_normal) {
      result |= detail::round_off(magnitude - exponent_gap, 13);
    } else {  // Floats near 0.5 are spaced as subnormal halves are, so the addition does the rounding.
      result |= detail::bit_cast<std::uint32_t>(detail::bit_cast<float>(magnitude) + 0.5F) & 0x7FFU;
    }
    bits = static_cast<std::uint16_t>(result);
#endif
  }

  KVCACHE_HOST_DEVICE explicit operator float() const noexcept {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const std::uint32_t magnitude = bits & 0x7FFFU;
    std::uint32_t word = (magnitude << 13U) + exponent_gap;
    if (magnitude >= 0x7C00U) word |= detail::float_infinity;
    if (magnitude < 0x400U) word = detail::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    return detail::bit_cast<float>(word | ((bits & 0x8000U) << 16U));
#endif
  }

 private:
  // These three are bit patterns of 32-bit floats.
  static constexpr std::uint32_t exponent_gap = (127U - 15U) << 23U;
  static constexpr std::uint32_t smallest_normal = (127U - 14U) << 23U;
  static constexpr std::uint32_t smallest_overflow = (127U + 16U) << 23U;
};

/// The upper half of a float, with the bits of CUDA's `__nv_bfloat16`. Rounds to nearest even.
struct bfloat16 {
  std::uint16_t bits;

  bfloat16() = default;

  KVCACHE_HOST_DEVICE explicit bfloat16(float value) noexcept {
    const auto word = detail::bit_cast<std::uint32_t>(value);
    const bool is_nan = (word & detail::float_magnitude) > detail::float_infinity;
    bits = static_cast<std::uint16_t>(is_nan ? 0x7FFFU : detail::round_off(word, 16));
  }

  KVCACHE_HOST_DEVICE explicit operator float() const noexcept {
    return detail::bit_cast<float>(std::uint32_t{bits} << 16U);
  }
};

}  // namespace kvcache
