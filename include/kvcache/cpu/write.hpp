#pragma once

#include <algorithm>
#include <cstdint>

#include "kvcache/cpu/checks.hpp"
#include "kvcache/cpu/for_each_head.hpp"
#include "kvcache/view/store.hpp"
#include "kvcache/view/tensor.hpp"

namespace kvcache {
namespace detail::cpu {

template <class Format, class T>
void write_row(const plane_view<Format>& plane, token_place place, int head, const T* values) noexcept {
  float scale = 1;
  if constexpr (scaled_format<Format>) {
    std::uint32_t largest = 0;
    for (int i = 0; i < plane.width; ++i) largest = std::max(largest, magnitude_rank(static_cast<float>(values[i])));
    scale = static_cast<float>(plane.scales[plane.scale_strides.at(place.block, head, place.offset)] =
                                   scale_for<Format>(largest));
  }
  for (int unit = 0, units = plane.units(); unit < units; ++unit) store_unit(plane, place, head, unit, values, scale);
}

}  // namespace detail::cpu

/// Stores the batch's tokens in their slots, in the layer's formats. `first` and `second` are
/// [token][KV head][plane width]: keys, already rotated, and values; or latent and rotary parts.
template <class Storage, class Table>
void write(cpu_context& context, const layer_view<Storage, Table>& layer, const batch_view& batch, input_tensor first,
           input_tensor second) {
  detail::validate(layer, memory_space::host);
  detail::cpu::check_slots(layer, batch);
  const auto planes = detail::check_planes(layer, batch.tokens(), first, second);

  detail::cpu::for_each_head(context, batch.tokens(), layer.kv_heads, [&](std::int64_t token, int head) {
    if (batch.slot(token, layer.group) < 0) return;
    detail::for_each_plane(layer, batch, planes, token, [&](const auto& plane, token_place place, const auto& tensor) {
      tensor.visit(token, head, [&](const auto* values) { detail::cpu::write_row(plane, place, head, values); });
    });
  });

  if constexpr (detail::staged_storage<Storage>) {
    detail::cpu::for_each_head(context, batch.tokens(), layer.kv_heads, [&](std::int64_t token, int head) {
      if (!detail::fills_block(layer, batch, token)) return;
      for (int unit = 0; unit < layer.key_plane().units(); ++unit) detail::seal_unit(layer, batch, token, head, unit);
    });
  }
}

}  // namespace kvcache
