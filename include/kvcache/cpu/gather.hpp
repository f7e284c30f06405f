#pragma once

#include <cstdint>

#include "kvcache/cpu/detail/checks.hpp"
#include "kvcache/cpu/detail/for_each_head.hpp"
#include "kvcache/view/tensor.hpp"

namespace kvcache {

/// The inverse of `write`: decodes a range of one sequence's positions into `first` and `second`, each
/// [token][KV head][plane width]. `table_row` is the sequence's `index`, and it must hold them all.
template <class Storage, class Table>
void gather(cpu_context& context, const layer_view<Storage, Table>& layer, std::int32_t table_row,
            position_range positions, output_tensor first, output_tensor second) {
  detail::validate(layer, memory_space::host);
  detail::validate(positions);
  detail::cpu::check_held(layer, table_row, positions);
  const std::int32_t tokens = positions.end - positions.begin;
  const auto planes = detail::check_planes(layer, tokens, first, second);

  detail::cpu::for_each_head(context, tokens, layer.kv_heads, [&](std::int64_t token, int head) {
    const token_place place = layer.find(table_row, positions.begin + static_cast<std::int32_t>(token));
    for (int i = 0; i < layer.first.width; ++i)
      planes.first.set(token, head, i, detail::read_plane(layer, false, place, head, i));
    for (int i = 0; i < layer.second.width; ++i)
      planes.second.set(token, head, i, detail::read_plane(layer, true, place, head, i));
  });
}

}  // namespace kvcache
