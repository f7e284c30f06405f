#pragma once

// A CPU's dot product sums adjacent bytes. So `block_layout::interleaved` stores together the codes that attention
// sums: a few channels of one key, or one channel of a few values.

#include "kvcache/storage/int4.hpp"
#include "kvcache/storage/int8.hpp"

namespace kvcache::detail {

/// How many codes lie together. 1 for a format that is never interleaved.
template <class Format>
inline constexpr int interleave_depth = 1;
template <>
inline constexpr int interleave_depth<int8> = 2;
template <>
inline constexpr int interleave_depth<int8::key_format> = 2;
template <>
inline constexpr int interleave_depth<int4> = 4;
template <>
inline constexpr int interleave_depth<int4::key_format> = 4;

/// Whether dot products take a plane with `width` channels in a head. Keys are taken 32 tokens at a time, and more
/// than 512 of their channels could overflow a sum. Values are taken 32 packs at a time.
[[nodiscard]] KVCACHE_HOST_DEVICE constexpr bool suits_dot_products(bool is_of_keys, int width, int pack_channels) noexcept {
  return width % (16 * pack_channels) == 0 && (is_of_keys ? width <= 512 : width >= 32 * pack_channels);
}

}  // namespace kvcache::detail
