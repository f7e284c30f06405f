#pragma once

#include <algorithm>
#include <cstdint>

#include "kvcache/cpu/checks.hpp"
#include "kvcache/cpu/for_each_head.hpp"
#include "kvcache/storage/quantize.hpp"
#include "kvcache/view/tensor.hpp"

namespace kvcache {
namespace detail::cpu {

template <class Format, class T>
void write_row(const plane_view<Format>& plane, block_id block, int head, int offset, const T* values) noexcept {
  float scale = 1;
  if constexpr (scaled_format<Format>) {
    std::uint32_t largest = 0;
    for (int i = 0; i < plane.width; ++i) largest = std::max(largest, magnitude_bits(static_cast<float>(values[i])));
    scale = plane.scales[plane.scale_strides.at(block, head, offset)] = scale_for<Format>(largest);
  }
  auto* codes = plane.row(block, head, offset);
  for (int i = 0; i < plane.width; ++i)
    codes[i * plane.strides.channel] = quantize<Format>(static_cast<float>(values[i]), scale);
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
    const std::int64_t slot = batch.slot(token, layer.group);
    if (slot < 0) return;
    const auto block = static_cast<block_id>(slot / layer.block_size);
    const auto offset = static_cast<int>(slot % layer.block_size);
    planes.first.visit(token, head,
                       [&](const auto* values) { detail::cpu::write_row(layer.first, block, head, offset, values); });
    planes.second.visit(token, head,
                        [&](const auto* values) { detail::cpu::write_row(layer.second, block, head, offset, values); });
  });
}

}  // namespace kvcache
