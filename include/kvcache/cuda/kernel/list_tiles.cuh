#pragma once

#include <cstdint>
#include <cub/block/block_scan.cuh>

#include "kvcache/core/array_ref.hpp"
#include "kvcache/cuda/kernel/work_list.cuh"

namespace kvcache::detail::cuda {

/// The rows that one kernel takes, by their queries for each KV head.
struct row_choice {
  array_ref<const batch_row> rows;
  std::int64_t tokens;  ///< That the tensors have.
  bool has_sink_queries;
  std::int64_t masses;  ///< 0 if the layer reports none.
  std::int64_t least_queries = 1;
  std::int64_t most_queries = INT64_MAX;
};

/// Sets `ends[i]` to the sum of `term(0)` to `term(i)`, with the whole thread block.
template <class Term>
__device__ void running_sums(std::int64_t* ends, int count, Term term) {
  using scan = cub::BlockScan<std::int64_t, block_threads>;
  __shared__ typename scan::TempStorage storage;
  std::int64_t before = 0;
  for (int first = 0; first < count; first += block_threads) {
    const int index = first + thread_index();
    std::int64_t sum = index < count ? term(index) : 0;
    std::int64_t total = 0;
    scan(storage).InclusiveSum(sum, sum, total);
    if (index < count) ends[index] = before + sum;
    before += total;
    __syncthreads();
  }
}

[[nodiscard]] __device__ inline fault fault_in(const batch_row& row, const row_choice& choice,
                                               int table_rows) noexcept {
  const auto within = [](std::int64_t value, std::int64_t most) { return 0 <= value && value <= most; };
  const auto [sinks, window] = row.retention;
  if (!within(row.tokens, longest_sequence) || !within(row.length, longest_sequence) ||
      !within(row.first_token, choice.tokens - row.tokens) || !within(row.table_row, table_rows - 1) ||
      !within(window, longest_sequence) || !within(sinks, window != 0 ? longest_sequence - window : 0))
    return fault::bad_row;
  if (choice.masses != 0 && !mass_fits(row, choice.masses)) return fault::bad_mass;
  return sinks > 0 && row.length > sinks + window && !choice.has_sink_queries ? fault::no_sink_queries : fault::none;
}

/// One thread block lists a round of the chosen rows' tiles, from `first_tile` on, with their costs.
template <class Table>
__global__ void __launch_bounds__(block_threads)
    list_tiles(Table table, int block_size, attention_job job, row_choice choice, std::int64_t first_tile) {
  const workspace& work = job.work;
  const auto rows = static_cast<int>(choice.rows.size());
  running_sums(work.row_ends, rows, [&](int index) -> std::int64_t {
    const batch_row row = choice.rows[index];
    if (row.tokens == 0) return 0;
    if (const fault found = fault_in(row, choice, table.rows()); found != fault::none) {
      *work.found = found;
      return 0;
    }
    const std::int64_t queries = std::int64_t{row.tokens} * job.group_size;
    return choice.least_queries <= queries && queries <= choice.most_queries ? ceil_div(queries, job.tile_queries) : 0;
  });

  const auto tiles = static_cast<int>(lesser(greater(work.row_ends[rows - 1] - first_tile, 0), work.most_tiles()));
  if (thread_index() == 0) *work.tile_count = tiles;
  running_sums(work.cost_ends, tiles, [&](int index) -> std::int64_t {
    const int row = first_above(work.row_ends, rows, first_tile + index);
    query_tile tile{};
    tile.row = choice.rows[row];
    const std::int64_t first = (first_tile + index - (row == 0 ? 0 : work.row_ends[row - 1])) * job.tile_queries;
    tile.first_token = static_cast<int>(first / job.group_size);
    tile.first_query = static_cast<int>(first % job.group_size);
    tile.queries = static_cast<int>(lesser(std::int64_t{tile.row.tokens} * job.group_size - first, job.tile_queries));
    tile.reports_mass = job.first_cell(tile, 0, tile.queries - 1) >= 0;
#pragma unroll 1
    for (int number = 0; number < (job.staged_block != 0 ? 4 : 2); ++number) {
      const auto part = static_cast<key_part>(number);
      const position_range positions{job.visible_to(tile, 0, part).begin,
                                     job.visible_to(tile, tile.queries - 1, part).end};
      if (positions.empty()) continue;
      const position_range keys = tile.keys[number] = key_numbers(table, tile.row.table_row, positions, block_size);
      if (!tile.row.has_holes && keys.end - keys.begin != positions.end - positions.begin)
        *work.found = fault::missing_key;
    }
    work.tiles[index] = tile;
    return job.cost_of(tile);
  });
}

}  // namespace kvcache::detail::cuda
