#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kvcache/cuda/detail/hardware.cuh"
#include "kvcache/cuda/detail/kernel/warp_matrix.cuh"
#include "kvcache/storage/two_centroids.hpp"
#include "kvcache/view/detail/summary_runs.hpp"

namespace kvcache::detail::cuda {

/// A run is decoded into shared memory, of which a kernel gets 48 KiB without asking.
inline constexpr int widest_summarized_key = 768;

/// Names `count` tokens, of which those that make keys final get them summarized. They are the batch's, if it has
/// slots, or else those from `first` on: positions of `table_row`, or slots if that is negative.
struct summary_job {
  batch_view batch{};
  std::int32_t table_row = -1;
  std::int64_t first = 0;
  std::int64_t count = 0;
};

/// Not held unless the job's token makes keys final.
template <class Layer>
[[nodiscard]] __device__ token_place final_place(const Layer& layer, const summary_job& job,
                                                 std::int64_t token) noexcept {
  if (!job.batch.slots.empty())
    return makes_final(layer, job.batch, token) ? place_of_slot(layer, job.batch.slot(token, layer.group))
                                                : token_place{};
  const std::int64_t at = job.first + token;
  if (((at + 1) & (final_tokens(layer) - 1)) != 0) return {};
  return job.table_row < 0 ? place_of_slot(layer, at) : layer.find(job.table_row, static_cast<std::int32_t>(at));
}

/// As `one_thread`.
struct whole_warp {
  static constexpr int size = warp_threads;
  [[nodiscard]] __device__ static int rank() noexcept { return lane_index(); }
  [[nodiscard]] __device__ static float sum(float value) noexcept { return reduce_across<1, 16>(value, add()); }
  [[nodiscard]] __device__ static float maximum(float value) noexcept {
    return reduce_across<1, 16>(value, take_greater());
  }
};

/// The whole warp calls this, but a user's summary is made by one thread. Never inlined, so that it is compiled once
/// for all formats.
template <class Summary>
__device__ __noinline__ void summarize_floats(const float* keys, int key_size, std::byte* summary) noexcept {
  if constexpr (std::is_same_v<Summary, two_centroids>) {
    Summary::summarize(decoded_run{keys}, key_size, summary, whole_warp());
  } else if (lane_index() == 0) {
    Summary::summarize(decoded_run{keys}, key_size, summary);
  }
}

/// The grid has a thread block, of one warp, for each `span` tokens, KV head, and run of the keys that become final
/// together.
template <class Layer>
__global__ void summarize_runs(const __grid_constant__ Layer layer, const __grid_constant__ summary_job job, int span) {
  auto* const run_keys = static_cast<float*>(shared_memory());
  const auto head = static_cast<int>(blockIdx.y);
  const std::int64_t first = std::int64_t{blockIdx.x} * span;
  for (std::int64_t token = first; token < lesser(first + span, job.count); ++token) {
    const token_place last = final_place(layer, job, token);
    if (!last.is_held()) continue;
    const int run = last.offset / summary_tokens - static_cast<int>(blockIdx.z);
    decode_run(layer, last.block, head, run, run_keys, {lane_index(), warp_threads});
    __syncthreads();
    summarize_floats<summary_of<typename Layer::storage>>(run_keys, layer.key_size(),
                                                          layer.summaries.at(last.block, head, run));
    __syncthreads();
  }
}

/// Does nothing for a layer without summaries.
template <class Layer>
void launch_summaries(const Layer& layer, const summary_job& job, cudaStream_t stream) {
  if (layer.summaries.empty() || job.count == 0) return;
  const int span = job.count <= 64 ? 1 : summary_tokens;  // in a decode step, neighbours may both end a run
  launch(summarize_runs<Layer>,
         {.blocks = dim3(static_cast<unsigned>(ceil_div(job.count, span)), static_cast<unsigned>(layer.kv_heads),
                         static_cast<unsigned>(final_tokens(layer) / summary_tokens)),
          .threads = warp_threads,
          .shared_bytes = sizeof(float) * static_cast<std::size_t>(summary_tokens * layer.key_size())},
         stream, layer, job, span);
}

}  // namespace kvcache::detail::cuda
