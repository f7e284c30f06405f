#pragma once

// From a format's codes, as `load_matrices` leaves them in registers, to the operands of a tensor core.

#include <cstdint>
#include <type_traits>

#include "kvcache/core/float8.hpp"
#include "kvcache/cuda/hardware.cuh"
#include "kvcache/storage/storage_format.hpp"

namespace kvcache::detail::cuda {

/// A format whose every code fits the operand type: one of the 16-bit floats, or a byte or less with scales.
template <class Format>
concept tensor_core_format =
    element_format<Format> &&
    (std::is_same_v<typename Format::code, half> || std::is_same_v<typename Format::code, bfloat16> ||
     (sizeof(typename Format::code) == 1 &&
      (staged_format<Format> || (scaled_format<Format> && Format::largest_code <= 65504))));

template <tensor_core_format Format>
struct operands {
  using code = typename Format::code;
  using type = std::conditional_t<std::is_same_v<code, bfloat16>, bfloat16, half>;

  /// The codes in each 16-bit element of a matrix.
  static constexpr int packing = nibble_format<Format> ? 4 : 2 / sizeof(code);

  /// A product takes 16 channels a *slice*, in two halves of 8. Packed codes come out of order, so the
  /// queries and the output are put in the same order instead.
  template <int Width>
  [[nodiscard]] __device__ static int channel(int slice, int upper, int column) noexcept {
    const int index = ((slice / packing * 2 + upper) * 8 + column) * packing + slice % packing;
    return nibble_format<Format> ? index / 2 + index % 2 * (Width / 2) : index;
  }

  /// Code number `index` of each half of the word, as two operands.
  [[nodiscard]] __device__ static std::uint32_t pair(std::uint32_t word, int index) noexcept {
    word >>= 16 / packing * index;
    if constexpr (packing == 1) {
      return word;
    } else if constexpr (std::is_same_v<code, std::int8_t>) {
      // From 1,024 up, halves count in ones. For a byte, this is (1,024 + 128 + code) − 1,152.
      constexpr std::uint32_t bias = both(nibble_format<Format> ? 0x6408 : 0x6480);
      return multiply_add_halves((word & both(nibble_format<Format> ? 0xF : 0xFF)) ^ bias, both(0x3C00),
                                 bias | both(0x8000));
    } else if constexpr (std::is_same_v<code, float8_e5m2>) {
      return (word & both(0xFF)) << 8U;
    } else if constexpr (std::is_same_v<code, float8_e4m3>) {
      // As a half it is 256 times too small. A NaN is in the scale, never in a code.
      return multiply_add_halves((word & both(0x80)) << 8U | (word & both(0x7F)) << 7U, both(0x5C00), 0);
    } else {
      const auto decode = [&](unsigned shift) {
        return static_cast<float>(bit_cast<code>(static_cast<std::uint8_t>(word >> shift)));
      };
      return pack<type>(decode(0), decode(16));
    }
  }

 private:
  __device__ static constexpr std::uint32_t both(std::uint32_t bits) noexcept { return bits | bits << 16U; }
};

}  // namespace kvcache::detail::cuda
