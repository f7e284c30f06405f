#pragma once

#include <cstdint>

#include "kvcache/cpu/detail/checks.hpp"
#include "kvcache/cpu/detail/for_each_head.hpp"
#include "kvcache/view/detail/index_rows.hpp"

namespace kvcache {
namespace detail::cpu {

template <class Table>
void write_entries(cpu_context& context, const index_layer<Table>& layer, const batch_view& batch, input_tensor given) {
  const auto rows = check_index_rows(layer, batch, given);
  check_slots(layer, batch);
  for_each_head(context, batch.tokens(), 1, [&](std::int64_t token, int /*head*/) {
    const std::int64_t slot = batch.slot(token, layer.group);
    if (slot < 0 || !ends_entry(layer.index, batch, token)) return;
    store_entry(layer.index, place_of_slot(layer, slot), rows, token, entry_rank(layer.index, rows, token, {}), {});
  });
}

template <class Table>
void gather_entries(cpu_context& context, const index_layer<Table>& layer, std::int32_t table_row,
                    position_range entries, output_tensor given) {
  const auto rows = check_entries(layer, table_row, entries, given);
  if (entries.empty()) return;
  const index_view& index = layer.index;
  check_held(layer, table_row, {index.last_position(entries.begin), index.last_position(entries.end - 1) + 1});
  for_each_head(context, entries.end - entries.begin, 1, [&](std::int64_t row, int /*head*/) {
    const std::int32_t position = index.last_position(entries.begin + static_cast<std::int32_t>(row));
    load_entry(index, layer.find(table_row, position), rows, row, {});
  });
}

}  // namespace detail::cpu

/// Stores entries in the layer's index plane. `rows` is [token][index width], and only the rows of tokens that end an
/// entry are read.
template <class Storage, class Table>
void write_index(cpu_context& context, const layer_view<Storage, Table>& layer, const batch_view& batch,
                 input_tensor rows) {
  detail::cpu::write_entries(context, detail::checked_index(layer, memory_space::host), batch, rows);
}

/// The inverse of `write_index`: decodes a range of one sequence's entries into `rows`, which is [entry][index width].
/// `table_row` is the sequence's `index`, and it must hold them all.
template <class Storage, class Table>
void gather_index(cpu_context& context, const layer_view<Storage, Table>& layer, std::int32_t table_row,
                  position_range entries, output_tensor rows) {
  detail::cpu::gather_entries(context, detail::checked_index(layer, memory_space::host), table_row, entries, rows);
}

}  // namespace kvcache
