#pragma once

#include <cstdint>

#include "kvcache/cuda/detail/hardware.cuh"
#include "kvcache/cuda/detail/kernel/attention_job.cuh"

namespace kvcache::detail::cuda {

/// Normalizes the bins and adds them to `block_mass`. `blockIdx.x` is the batch's row. One thread sums all the heads of
/// a token and table entry, so every sum has a fixed order.
template <class Job>
__global__ void __launch_bounds__(block_threads, 4) collect_mass(Job job) {
  const mass_bins& bins = job.bins;
  const batch_row row = job.rows[blockIdx.x];
  if (row.tokens == 0 || job.fault_in(row) != fault::none) return;
  const std::int64_t masses = std::int64_t{row.mass.tokens} * row.mass.entries;
  for (std::int64_t index = std::int64_t{blockIdx.y} * block_threads + thread_index(); index < masses;
       index += std::int64_t{gridDim.y} * block_threads) {
    const auto token = static_cast<int>(row.tokens - row.mass.tokens + index / row.mass.entries);
    const auto entry = static_cast<int>(index % row.mass.entries);
    const bool may_hold_sinks = std::int64_t{entry} * bins.block_size < row.retention.sinks;
    float share = 0;
    for (int plane = 0; plane < (may_hold_sinks ? 2 : 1) * bins.block_bins(); ++plane) {
#pragma unroll 8
      for (int head = 0; head < bins.query_heads; ++head) {
        const std::int64_t first = bins.first_of(row, token, head);
        const float weights = bins.at(first, entry, plane);
        const float part = fast_exp2(weights - bins.denominator(first));
        share += weights > initial_maximum ? part : 0;
      }
    }
    bins.mass[row.mass.first + index] += share / static_cast<float>(bins.query_heads);
  }
}

}  // namespace kvcache::detail::cuda
