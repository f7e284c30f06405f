#pragma once

// How a head's channels lie in memory. A *pack* is the smallest part of a head that can be written alone: one code, a
// byte of two 4-bit codes, or one group of a `grouped_format`. Strides count `stored` elements, which for a grouped
// format are bytes.

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/float16.hpp"
#include "kvcache/storage/storage_format.hpp"

namespace kvcache::detail {

/// Reads the low (`Field` 0) or high (`Field` 1) four bits of a byte as a signed code. A head's first half of channels
/// is in the low nibbles and its second half in the high nibbles, so that a vector load yields adjacent channels.
template <int Field>
struct nibble {
  std::int8_t byte;

  KVCACHE_HOST_DEVICE explicit operator float() const noexcept {
    return static_cast<float>(Field == 0 ? ((byte & 0xF) ^ 8) - 8 : byte >> 4);
  }
};

[[nodiscard]] KVCACHE_HOST_DEVICE inline std::int8_t join_nibbles(std::int8_t low, std::int8_t high) noexcept {
  return static_cast<std::int8_t>((low & 0xF) | high * 16);
}

template <storage_format Format>
struct packing {
  using stored = std::conditional_t<grouped_format<Format>, std::byte, typename Format::code>;

  static constexpr int pack_channels = [] {
    if constexpr (grouped_format<Format>) {
      return int{Format::channels};
    } else {
      return nibble_format<Format> ? 2 : 1;
    }
  }();
  static constexpr int pack_size = grouped_format<Format> ? sizeof(typename Format::code) : 1;

  [[nodiscard]] KVCACHE_HOST_DEVICE static constexpr int packs(int width) noexcept {
    return ceil_div(width, pack_channels);
  }
};

/// The types of a format's scales and centres, whether or not it has any.
template <class Format>
struct scale_of {
  using type = bfloat16;
  using centre = half;
};
template <staged_format Format>
struct scale_of<Format> {
  using type = typename Format::step;
  using centre = typename Format::centre;
};
template <scaled_format Format>
  requires requires { typename Format::scale; }
struct scale_of<Format> {
  using type = typename Format::scale;
  using centre = half;
};

}  // namespace kvcache::detail
