#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/storage/floats.hpp"
#include "kvcache/storage/fp8.hpp"
#include "kvcache/storage/int4.hpp"
#include "kvcache/storage/int8.hpp"
#include "kvcache/view/detail/store.hpp"

// `write`, a value at a time: for any format, and for the rare rows that write.inl leaves out. The entry points are
// never inlined, because inside a target region the compiler could fuse their arithmetic and change the stored bytes.

namespace kvcache::detail::cpu {

template <class T, class... Choices>
concept one_of = (std::same_as<T, Choices> || ...);

/// A format whose `encode` is ordinary rounding to its code, which a vector instruction can do.
template <class Format>
concept plain_format = one_of<Format, f32, f16, bf16, fp8_e4m3, fp8_e5m2, unscaled<fp8_e4m3>, unscaled<fp8_e5m2>, int8,
                              int8::key_format, int4, int4::key_format, saturating_f16>;

/// Up to 16 adjacent tokens of a batch that go to adjacent slots of one block.
struct token_run {
  std::int64_t first_token;
  int tokens;
  token_place place;
};

/// Stores the scale of a row whose largest `magnitude_rank` is given, and returns it.
template <class Format>
float store_scale(const plane_view<Format>& plane, token_place place, int head, std::uint32_t rank) noexcept {
  return static_cast<float>(plane.scales[plane.scale_strides.at(place.block, head, place.offset)] =
                                scale_for<Format>(rank));
}

template <class Format>
[[KVCACHE_NOINLINE]] void write_row(const plane_view<Format>& plane, token_place place, int head,
                                    const float* values) noexcept {
  float scale = 1;
  if constexpr (scaled_format<Format>) {
    std::uint32_t largest = 0;
    for (int i = 0; i < plane.width; ++i) largest = greater(largest, magnitude_rank(values[i]));
    scale = store_scale(plane, place, head, largest);
  }
  for (int pack = 0, packs = plane.packs(); pack < packs; ++pack) store_pack(plane, place, head, pack, values, scale);
}

template <class Layer>
[[KVCACHE_NOINLINE]] void seal_packs(const Layer& layer, const batch_view& batch, std::int64_t token,
                                     int head) noexcept {
  for (int pack = 0; pack < layer.key_plane().packs(); ++pack) seal_pack(layer, batch, token, head, pack);
}

}  // namespace kvcache::detail::cpu
