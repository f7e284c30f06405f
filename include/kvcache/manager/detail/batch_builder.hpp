#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kvcache/core/error.hpp"
#include "kvcache/core/step_plan.hpp"
#include "kvcache/manager/detail/retention.hpp"
#include "kvcache/manager/detail/sequence_slots.hpp"
#include "kvcache/table/table_view.hpp"

namespace kvcache::detail {

/// Fills a plan's rows and positions from the sequences that have reserved tokens since the last batch.
inline void list_tokens(step_plan& plan, const sequence_slots& sequences,
                        const fixed_array<sequence_retention>& retention) {
  sequences.list_waiting(plan.sequences);
  plan.rows.clear();
  std::int64_t tokens = 0;
  for (const sequence_id id : plan.sequences) {
    const sequence_progress& progress = sequences.at(id);
    plan.rows.push_back({.table_row = id.index,
                         .first_token = static_cast<std::int32_t>(tokens),
                         .tokens = progress.reserved - progress.prepared,
                         .length = progress.reserved,
                         .retention = retention[id.index].mask,
                         .has_holes = retention[id.index].has_holes,
                         .selective_from = retention[id.index].selective_from});
    tokens += plan.rows.back().tokens;
  }
  require(tokens <= INT32_MAX, "a batch of ", tokens, " tokens is over the limit of ", INT32_MAX);

  plan.positions.clear();
  plan.sink_positions.clear();
  for (const batch_row& row : plan.rows) {
    for (std::int32_t token = 0; token < row.tokens; ++token) {
      plan.positions.push_back(row.cache_position(token));
      plan.sink_positions.push_back(row.retention.sink_position(row.cache_position(token)));
    }
  }
}

/// If any row has tokens in a bidirectional span, fills the mask positions of all. `media_of(sequence)` gives ranges.
void list_mask_positions(step_plan& plan, const auto& media_of) {
  plan.mask_positions.clear();
  for (const batch_row& row : plan.rows) {
    for (const media_range& range : media_of(row.table_row)) {
      const position_range inside = intersect({range.begin, range.end}, {row.cache_position(0), row.length});
      if (!range.is_bidirectional || inside.empty()) continue;
      if (plan.mask_positions.empty()) plan.mask_positions = plan.positions;
      std::fill_n(plan.mask_positions.begin() + (row.first_token + inside.begin - row.cache_position(0)),
                  inside.end - inside.begin, inside.end - 1);
    }
  }
}

/// Fills the slots of the tokens that `list_tokens` listed.
template <class Locator>
void list_slots(step_plan& plan, const group_table<Locator>& tables, int groups, std::int32_t block_size) {
  plan.slots.resize(plan.positions.size() * static_cast<std::size_t>(groups));
  for (int group = 0; group < groups; ++group) {
    const auto table = tables.of_group(group);
    auto slot = static_cast<std::size_t>(group);
    for (const batch_row& row : plan.rows) {
      std::int32_t position = row.cache_position(0);
      for (std::int32_t index = find_entry(table, row.table_row, position, block_size); position < row.length;
           ++index) {
        const table_entry entry = table.entry(row.table_row, index);
        const std::int64_t shift = std::int64_t{index_of(entry.block)} * block_size - entry.first_position;
        for (; position < lesser(row.length, entry.first_position + block_size); ++position) {
          plan.slots[slot] = shift + position;
          slot += static_cast<std::size_t>(groups);
        }
      }
    }
  }
}

}  // namespace kvcache::detail
