#pragma once

// Selective reading: one kernel scores the summaries, and another turns the scores into lists of chosen keys, by the
// rule of view/detail/selection.hpp. Both take a wave of the batch's tokens, and see no storage format.

#include <cstdint>

#include "kvcache/cuda/detail/kernel/attention_job.cuh"
#include "kvcache/view/summary_view.hpp"

namespace kvcache::detail::cuda {

/// `blockIdx.x` is token × KV heads + KV head in both kernels, with tokens counted from the wave's first.
struct selection_job {
  attention_job attention;
  summary_view summaries;
  int blocks;
  int key_size;

  float* scores = nullptr;         ///< [token][query head][run]
  std::int32_t* lists = nullptr;   ///< [token][KV head][run]
  std::int32_t* counts = nullptr;  ///< [token]

  // What a thread block of `score_runs` has in shared memory at once. Strides are odd in their units, to spread them
  // over the banks.
  int tile_runs = 0;
  int tile_heads = 0;
  int summary_stride = 0;  ///< In chunks.
  int query_stride = 0;    ///< In floats.

  [[nodiscard]] KVCACHE_HOST_DEVICE int group_size() const noexcept {
    return attention.query_heads / attention.kv_heads;
  }
  [[nodiscard]] __device__ float* scores_of(int head_in_group) const noexcept {
    return scores + (std::int64_t{blockIdx.x} * group_size() + head_in_group) * attention.max_runs;
  }
};

/// The token and the KV head of the calling thread block.
struct selecting_group {
  const batch_row* row;  ///< Null if the token is padding, or reads in full.
  std::int64_t token;    ///< In the batch.
  int kv_head;
  std::int32_t position = 0;  ///< The token's depth position.
  run_selection selection{};

  /// All the block's threads must call this.
  __device__ explicit selecting_group(const selection_job& job) noexcept
      : token(std::int64_t{job.attention.wave.begin} + blockIdx.x / job.attention.kv_heads),
        kv_head(static_cast<int>(blockIdx.x % job.attention.kv_heads)) {
    row = row_of(job.attention, token);
    if (row == nullptr) return;
    const auto in_row = static_cast<int>(token - row->first_token);
    position = job.attention.arguments.causality.path(*row, in_row).position;
    selection = selection_for(*row, in_row, job.attention.arguments.causality, job.summaries.reading,
                              job.attention.staged_block);
  }
};

}  // namespace kvcache::detail::cuda
