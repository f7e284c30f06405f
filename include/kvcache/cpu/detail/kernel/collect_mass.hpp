#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/cpu/detail/kernel/schedule.hpp"
#include "kvcache/view/batch_view.hpp"

namespace kvcache::detail::cpu {

/// Adds the shares of one token's query group, times `weight`, to the masses of its table entries.
template <class Table>
void add_shares(const Table& table, const attention_shape& shape, const work_item& unit, const float* shares,
                float weight, layer_mass masses) noexcept {
  const int cell_size = shape.cell_size();
  const int block_cells = shape.block_size / cell_size;
  for (std::size_t part = 0; part < unit.keys.size(); ++part) {
    const position_range keys = unit.keys[part];
    if (keys.empty()) continue;
    const int shift = shape.cell_shift(unit.keys, static_cast<key_part>(part));
    const int end = ceil_div(keys.end, cell_size);
    int cell = keys.begin / cell_size;
    int block_end = cell - cell % block_cells + block_cells;
    int entry = entry_of(table, unit.row, keys.begin, shape.block_size);
    if (block_cells == 1) {
      for (const int last = lesser(end, cell + static_cast<int>(masses.size) - entry); cell < last; ++cell)
        masses[entry++] += weight * shares[shift + cell];
    }
    for (; cell < end && entry < masses.size; ++cell) {
      masses[entry] += weight * shares[shift + cell];
      if (cell + 1 != block_end) continue;
      block_end += block_cells;
      ++entry;
    }
  }
}

/// Adds what the kernel left in the cells to `block_mass`. A row's units are adjacent, and one thread takes
/// them in order, so a sum does not depend on the threads.
template <class Table>
void collect_mass(const Table& table, const schedule& work, layer_mass block_mass, int worker, int workers) noexcept {
  const attention_shape& shape = work.shape();
  const float weight = 1 / static_cast<float>(shape.kv_heads * shape.group_size);
  int row = -1;
  std::int32_t first_token = -1;
  for (const work_item& unit : work.units()) {
    if (std::exchange(first_token, unit.row.first_token) != unit.row.first_token) ++row;
    if (row % workers != worker) continue;
    const mass_span span = unit.row.mass;
    for (int index = 0; index < unit.heads; ++index) {
      for (int observed = 0; observed < unit.observed; ++observed) {
        const std::int64_t query = unit.first_query + unit.queries - unit.observed + observed;
        if ((query + 1) % shape.group_size != 0 && observed + 1 < unit.observed) continue;
        const std::int64_t token = query / shape.group_size;
        add_shares(table, shape, unit, work.cells(unit, index, observed), weight,
                   {&block_mass[span.first + (token - unit.row.tokens + span.tokens) * span.entries], span.entries,
                    block_mass.stride});
      }
    }
  }
}

}  // namespace kvcache::detail::cpu
