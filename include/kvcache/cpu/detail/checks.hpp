#pragma once

#include <cstdint>

#include "kvcache/cpu/detail/kernel/key_tile.hpp"
#include "kvcache/view/attend_options.hpp"
#include "kvcache/view/batch_view.hpp"
#include "kvcache/view/detail/store.hpp"
#include "kvcache/view/layer_view.hpp"

// A CPU kernel can read its batch and its table, so it checks them before it touches any data.

namespace kvcache::detail::cpu {

/// The largest of the values and −1. This runs before every layer's attention, so the inner loop has a fixed length,
/// which compilers vectorize.
[[nodiscard]] inline std::int32_t largest_of(const std::int32_t* values, std::int32_t count) noexcept {
  constexpr int run = 64;
  std::int32_t largest = -1;
  for (; count >= run; count -= run, values += run) {
    for (int i = 0; i < run; ++i) largest = greater(largest, values[i]);
  }
  for (int i = 0; i < count; ++i) largest = greater(largest, values[i]);
  return largest;
}

/// Checks that a table row has a valid block for every position in `range`. A row that `has_holes` may lack some.
template <class Layer>
void check_held(const Layer& layer, std::int32_t row, position_range range, bool has_holes = false) {
  require_between("table_row", row, 0, layer.table.rows() - 1);
  if (range.empty()) return;
  std::int32_t held = 0;
  const std::int32_t size = layer.table.size(row);
  for (std::int32_t index = find_entry(layer.table, row, range.begin, layer.block_size); index < size; ++index) {
    const table_entry entry = layer.table.entry(row, index);
    const position_range overlap = intersect(range, {entry.first_position, entry.first_position + layer.block_size});
    if (overlap.empty()) break;
    require(layer.has(entry.block), "table row ", row, " has block ", index_of(entry.block), " at position ",
            entry.first_position, ", but the layer has ", layer.blocks, " blocks");
    held += overlap.end - overlap.begin;
  }
  require(has_holes || held == range.end - range.begin, "table row ", row, " holds only ", held,
          " of the positions from ", range.begin, " up to ", range.end);
}

/// Checks the blocks or cells that `attend` will read. A negative cell is padding, and is allowed.
template <class Layer>
void check_seen(const Layer& layer, const batch_row& row, position_range range) {
  if constexpr (lists_cells<decltype(layer.table)>) {
    require_between("table_row", row.table_row, 0, layer.table.rows() - 1);
    require(row.length <= layer.table.row_size, "a row's length (", row.length,
            ") must be at most the table's row_size (", layer.table.row_size, ")");
    const std::int32_t* const cells = layer.table.cells_of(row.table_row);
    const std::int32_t cell = largest_of(cells + range.begin, greater(range.end - range.begin, 0));
    require(cell < layer.blocks, "table row ", row.table_row, " has cell ", cell, ", but the layer has ", layer.blocks);
  } else {
    check_held(layer, row.table_row, range, row.has_holes);
  }
}

/// The same for only those positions of `range` that the row's lists name, if they are much fewer.
template <class Layer>
void check_seen(const Layer& layer, const batch_row& row, position_range range, const key_lists& chosen) {
  constexpr std::int64_t entries_for_index = 8;  // in time
  const std::int64_t indices = std::int64_t{chosen.heads} * chosen.count;
  const std::int64_t entries = greater(range.end - range.begin, 0) / layer.block_size / entries_for_index;
  if (chosen.empty() || chosen.run_tokens > segment_tokens || indices >= entries / row.tokens)
    return check_seen(layer, row, range);
  check_seen(layer, row, {});
  for (const std::int32_t index : array_ref(chosen.of(row.first_token, 0), indices * row.tokens)) {
    if (const position_range named = intersect(range, chosen.positions(index, row.length)); !named.empty())
      check_seen(layer, row, named);
  }
}

inline void check_mask_positions(const batch_row& row, std::span<const std::int32_t> positions) {
  if (positions.empty()) return;
  require(row.first_token + row.tokens <= std::ssize(positions), "mask_positions has ", positions.size(),
          " elements, too few for ", row.first_token + row.tokens, " tokens");
  std::int32_t previous = INT32_MIN;
  for (std::int32_t token = 0; token < row.tokens; ++token) {
    const std::int32_t position =
        positions[static_cast<std::size_t>(row.first_token) + static_cast<std::size_t>(token)];
    require_between("a mask position", position, greater(previous, row.cache_position(token)), row.length - 1);
    previous = position;
  }
}

/// Checks the batch's rows for `attend`, and returns the number of tokens that its tensors must have.
template <class Layer>
std::int64_t check_rows(const Layer& layer, const batch_view& batch, const attend_options& options) {
  const std::int64_t masses = block_mass_of(batch, layer.group).size;
  require(masses == 0 || !lists_cells<decltype(layer.table)>,
          "block_mass takes a table of blocks, and not one of cells");
  std::int64_t tokens = 0;
  for (const batch_row& row : batch.rows) {
    require_between("a row's tokens", row.tokens, 0, longest_sequence);
    if (row.tokens == 0) continue;
    require_between("a row's length", row.length, 0, longest_sequence);
    require_between("a row's first_token", std::int64_t{row.first_token}, tokens, INT32_MAX - row.tokens);
    require_between("retention.window", row.retention.window, 0, longest_sequence);
    require_between("retention.sinks", row.retention.sinks, 0,
                    row.retention.window != 0 ? longest_sequence - row.retention.window : 0);
    tokens = row.first_token + row.tokens;
    require(masses == 0 || mass_fits(row, masses), "the mass of table row ", row.table_row, " (", row.mass.tokens,
            " tokens of ", row.mass.entries, " entries, from ", row.mass.first, ") does not fit its ", row.tokens,
            " tokens and a block_mass of ", masses);

    require(options.mask.keys <= 0 || row.length <= options.mask.keys, "a row's length (", row.length,
            ") must be at most mask.keys (", options.mask.keys, ")");

    check_mask_positions(row, options.mask_positions);
    const causal_rule causality = causality_of(batch, options);
    require(causality.tree_fits(row), "the tree of table row ", row.table_row, " (", row.tree.count, " drafts, from ",
            row.tree.first, ") does not fit its ", row.tokens, " tokens, the batch's ", batch.ancestors.size(),
            " ancestors and the limit of ", max_tree_drafts);
    const std::int32_t first = causality.origin(row, 0);
    const std::int32_t last = row.length - 1;
    const visible_keys oldest = visible_from(first, layer.span(), row.retention);
    const visible_keys newest = visible_from(last, layer.span(), row.retention);
    check_seen(layer, row, {oldest.sinks.begin, newest.sinks.end});
    check_seen(layer, row, {oldest.recent.begin, newest.recent.end},
               check_chosen(options.chosen, tokens, layer.kv_heads));
    if constexpr (staged_storage<typename Layer::storage>) {
      require(first >= 0 && layer.staged_block(row.table_row, first) != no_block, "table row ", row.table_row,
              " no longer stages the keys at position ", first);
    }
    require(!options.sink_queries.empty() || newest.sinks.empty() || row.retention.sink_position(last) == last,
            "table row ", row.table_row,
            " has outgrown its sinks and window, so attend needs sink_queries: the queries rotated to the batch's "
            "sink_positions");
  }
  return tokens;
}

template <class Layer>
void check_slots(const Layer& layer, const batch_view& batch) {
  validate(batch, last_group(layer));
  for (std::int64_t token = 0; token < batch.tokens(); ++token) {
    require_between("a slot", batch.slot(token, layer.group), -1, std::int64_t{layer.blocks} * layer.block_size - 1);
    require(batch.slot(token, layer.group) == -1 || has_slots(layer, batch, token),
            "a slot for the staged key of token ", token, " is outside the layer's blocks");
  }
}

}  // namespace kvcache::detail::cpu
