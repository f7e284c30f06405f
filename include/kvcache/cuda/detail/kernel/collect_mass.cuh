#pragma once

#include <cstdint>

#include "kvcache/cuda/detail/hardware.cuh"
#include "kvcache/cuda/detail/kernel/attention_job.cuh"

namespace kvcache::detail::cuda {

/// Adds the shares that the cells hold to `block_mass`. The grid has a column for each row of the batch, whose
/// threads take a token and an entry at a time, so every sum has a fixed order.
template <class Job>
__global__ void __launch_bounds__(block_threads, 4) collect_mass(Job job) {
  const mass_cells& cells = job.cells;
  const batch_row row = job.rows[blockIdx.x];
  if (row.tokens == 0 || job.fault_in(row) != fault::none) return;
  const std::int64_t masses = std::int64_t{row.mass.tokens} * row.mass.entries;
  for (std::int64_t index = std::int64_t{blockIdx.y} * block_threads + thread_index(); index < masses;
       index += std::int64_t{gridDim.y} * block_threads) {
    const auto token = static_cast<int>(row.tokens - row.mass.tokens + index / row.mass.entries);
    const auto entry = static_cast<int>(index % row.mass.entries);
    const bool may_hold_sinks = std::int64_t{entry} * cells.block_size < row.retention.sinks;
    float share = 0;
    for (int plane = 0; plane < (may_hold_sinks ? 2 : 1) * cells.block_cells(); ++plane) {
#pragma unroll 8
      for (int head = 0; head < cells.query_heads; ++head) {
        const std::int64_t first = cells.first_of(row, token, head);
        const float weights = cells.at(first, entry, plane);
        const float part = fast_exp2(weights - cells.denominator(first));
        share += weights > initial_maximum ? part : 0;
      }
    }
    cells.mass[row.mass.first + index] += share / static_cast<float>(cells.query_heads);
  }
}

}  // namespace kvcache::detail::cuda
