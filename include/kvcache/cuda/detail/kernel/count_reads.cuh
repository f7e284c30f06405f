#pragma once

#include <cstdint>

#include "kvcache/cuda/detail/kernel/attention_job.cuh"

namespace kvcache::detail::cuda {

/// Adds the keys that each list names to `batch_view::block_reads`. `blockIdx.x` is token × lists + list, with tokens
/// counted from the wave's first. The sums are of whole numbers, so their order does not matter.
template <class Table>
__global__ void __launch_bounds__(block_threads)
    count_reads(const __grid_constant__ Table table, const __grid_constant__ attention_job job, int block_size,
                array_ref<float> reads) {
  const key_lists& lists = job.arguments.chosen;
  const std::int64_t token = std::int64_t{job.wave.begin} + blockIdx.x / lists.heads;
  const batch_row* row = row_of(job, token);
  if (row == nullptr) return;
  const std::int32_t* list = job.list_of(token, static_cast<int>(blockIdx.x % lists.heads));
  const std::int32_t end = job.arguments.causality.mask_position(*row, static_cast<int>(token - row->first_token)) + 1;
  const int entries = table.size(row->table_row);
  const int readers = job.kv_heads / lists.heads;
  for (int i = thread_index(); i < job.list_size(token); i += block_threads) {
    const position_range run = lists.positions(list[i], end);
    if (run.empty()) continue;
    for (int index = find_entry(table, row->table_row, run.begin, block_size); index < entries; ++index) {
      const auto [block, first] = table.entry(row->table_row, index);
      const position_range held = intersect(run, {first, first + block_size});
      if (held.empty()) break;
      if (0 <= index_of(block) && index_of(block) < reads.size())
        atomicAdd(&reads[index_of(block)], static_cast<float>((held.end - held.begin) * readers));
    }
  }
}

}  // namespace kvcache::detail::cuda
