#pragma once

// From a format's codes, as `load_matrices` leaves them in registers, to the operands of a tensor core.

#include <cstdint>
#include <type_traits>

#include "kvcache/cuda/hardware.cuh"
#include "kvcache/storage/storage_format.hpp"

namespace kvcache::detail::cuda {

/// A format whose every code fits the operand type: one of the 16-bit floats, or a scaled byte.
template <class Format>
concept tensor_core_format =
    std::is_same_v<typename Format::code, half> || std::is_same_v<typename Format::code, bfloat16> ||
    (sizeof(typename Format::code) == 1 && scaled_format<Format> && Format::largest_code <= 65504);

template <tensor_core_format Format>
struct operands {
  using code = typename Format::code;
  using type = std::conditional_t<std::is_same_v<code, bfloat16>, bfloat16, half>;

  /// The codes in each 16-bit element of a matrix.
  static constexpr int packing = 2 / sizeof(code);

  /// A product takes 16 channels a *slice*, in two halves of 8. Packed codes come out of order, so the
  /// queries and the output are put in the same order instead.
  [[nodiscard]] __device__ static int channel(int slice, int upper, int column) noexcept {
    return ((slice / packing * 2 + upper) * 8 + column) * packing + slice % packing;
  }

  /// Code number `index` of each half of the word, as two operands.
  [[nodiscard]] __device__ static std::uint32_t pair(std::uint32_t word, [[maybe_unused]] int index) noexcept {
    if constexpr (packing == 1) {
      return word;
    } else if constexpr (std::is_same_v<code, std::int8_t>) {
      // From 1,024 up, halves count in ones: this is (1,024 + 128 + code) − 1,152.
      constexpr std::uint32_t bias = 0x6480'6480U;
      return subtract_halves(((word >> (8 * index)) & 0x00FF'00FFU) ^ bias, bias);
    } else {
      const auto decode = [&](int shift) {
        return static_cast<float>(bit_cast<code>(static_cast<std::uint8_t>(word >> (8 * index + shift))));
      };
      return pack<type>(decode(0), decode(16));
    }
  }
};

}  // namespace kvcache::detail::cuda
