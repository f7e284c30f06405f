#pragma once

// A CPU's integer dot-product instruction sums adjacent bytes. `block_layout::interleaved` therefore puts side by side
// the codes that attention sums together: a few channels of one key, or the same channel of a few tokens' values.

#include "kvcache/storage/int4.hpp"
#include "kvcache/storage/int8.hpp"

namespace kvcache::detail {

/// The number of stored bytes that are placed side by side, or 1 for a format that is never interleaved.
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

/// Whether the integer dot-product kernels support a plane with `width` channels in a head. A head must be a multiple
/// of 16 packs. Keys may have at most 512 channels, since more could overflow a sum. Values need at least 32 packs,
/// because the kernels read that many at a time.
[[nodiscard]] KVCACHE_HOST_DEVICE constexpr bool suits_dot_products(bool is_of_keys, int width,
                                                                    int pack_channels) noexcept {
  return width % (16 * pack_channels) == 0 && (is_of_keys ? width <= 512 : width >= 32 * pack_channels);
}

}  // namespace kvcache::detail
