#pragma once

// How the attention kernels walk lists of chosen keys. A tile is then the query heads of one token, and its key numbers
// count along the token's list instead of along the table. Each index of the list has `piece::run_keys` numbers.

#include <cstdint>

#include "kvcache/cuda/detail/kernel/schedule.cuh"

namespace kvcache::detail::cuda {

/// What a key number stands for in a list.
struct listed_key {
  std::int32_t position;
  position_range run;  ///< The positions that its index names. Unless they include `position`, the number is unused.
};

[[nodiscard]] __device__ inline listed_key listed(const attention_job& job, const piece& part, int key) noexcept {
  const int entry = key / part.run_keys;
  const position_range run = job.arguments.chosen.positions(part.list[entry], part.tile.row.length);
  return {(part.is_scattered ? run.begin : run.begin & -subtile_keys) + (key - entry * part.run_keys), run};
}

/// The number in the table of the key at `position`, or −1 if the row has no block for it.
template <class Layer>
[[nodiscard]] __device__ int key_in_table(const Layer& layer, std::int32_t table_row, std::int32_t position) noexcept {
  const std::int32_t index = find_entry(layer.table, table_row, position, layer.block_size);
  if (index == layer.table.size(table_row)) return -1;
  const int offset = position - layer.table.entry(table_row, index).first_position;
  return offset < 0 ? -1 : index * layer.block_size + offset;
}

/// The position of a step's listed key, or −1 if the tile's token does not see it.
[[nodiscard]] __device__ inline std::int32_t listed_position(const attention_job& job, const piece& part,
                                                             const key_step& step, int key) noexcept {
  if (!step.keys.contains(key)) return -1;
  const auto [position, run] = listed(job, part, key);
  return intersect(run, part.visible[static_cast<int>(step.part)]).contains(position) ? position : -1;
}

}  // namespace kvcache::detail::cuda
