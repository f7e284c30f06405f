#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kvcache/cuda/kernel/general_attention.cuh"
#include "kvcache/cuda/kernel/list_tiles.cuh"
#include "kvcache/cuda/kernel/merge.cuh"
#include "kvcache/cuda/kernel/tuned_attention.cuh"

namespace kvcache::detail::cuda {

/// Lists, attends and merges the chosen rows. The launches depend on the batch's size and not on its
/// contents, so a graph can replay them.
template <class Attention, class Layer>
void launch_attention(void (*kernel)(Layer, attention_job), const Layer& layer, attention_job job,
                      const row_choice& choice, cudaStream_t stream) {
  job.tile_queries = Attention::tile_queries(layer);
  job.step_keys = Attention::step_keys;

  const std::size_t shared_bytes = Attention::shared_bytes(layer);
  constexpr std::size_t granted_unasked = 47 << 10;
  if (shared_bytes > granted_unasked) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(shared_bytes)),
          "the GPU has too little shared memory for attend");
  }
  int resident = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, Attention::threads, shared_bytes),
        "could not size a launch of attend");
  const auto blocks = static_cast<unsigned>(std::min<std::int64_t>(
      {std::int64_t{resident} * job.work.multiprocessors, job.work.most_blocks(),
       job.work.partial_floats() / (std::int64_t{2} * job.tile_queries * job.partial_floats())}));

  const std::int64_t most_tiles = choice.rows.size() + choice.tokens * job.group_size / job.tile_queries;
  for (std::int64_t first_tile = 0; first_tile < most_tiles; first_tile += job.work.most_tiles()) {
    launch(list_tiles<decltype(layer.table)>, {.blocks = dim3(1), .threads = block_threads}, stream, layer.table,
           layer.block_size, job, choice, first_tile);
    launch(kernel, {.blocks = dim3(blocks), .threads = Attention::threads, .shared_bytes = shared_bytes}, stream, layer,
           job);
    launch(merge_pieces<attention_job>,
           {.blocks = dim3(blocks, static_cast<unsigned>(ceil_div(job.tile_queries, block_warps))),
            .threads = block_threads},
           stream, job);
  }
}

template <class Storage, int Width>
inline constexpr int token_bytes = 2 * Width / operands<typename Storage::first_format>::packing +
                                   2 * Width / operands<typename Storage::second_format>::packing;

/// For decoding, which waits on memory: lone warps that never wait for each other, 8 KiB a step.
template <class Storage, int Width>
inline constexpr tuning narrow{
    .width = Width,
    .warps = 1,
    .tiles = 1,
    .step_keys = lesser(greater(8192 / token_bytes<Storage, Width> / strip_keys, 1), 4) * strip_keys,
    .stages = 3};

/// For prefill, which waits on arithmetic: as many queries for each key as registers allow.
template <int Width>
inline constexpr tuning wide{
    .width = Width, .warps = 4, .tiles = Width <= 128 ? 2 : 1, .step_keys = Width <= 64 ? 64 : 32, .stages = 2};

/// Whether `data` is a run of whole 16-byte chunks in every head of every block.
template <class T>
[[nodiscard]] bool is_aligned(const T* data, const plane_strides& strides) noexcept {
  constexpr std::int64_t chunk = sizeof(uint4) / sizeof(T);
  return reinterpret_cast<std::uintptr_t>(data) % sizeof(uint4) == 0 && strides.head % chunk == 0 &&
         strides.block % chunk == 0;
}

template <class Format>
[[nodiscard]] bool has_aligned_rows(const plane_view<Format>& plane) noexcept {
  return plane.strides.channel == 1 && plane.strides.token * std::int64_t{sizeof(*plane.codes)} % 16 == 0 &&
         is_aligned(plane.codes, plane.strides) && is_aligned(plane.scales, plane.scale_strides) &&
         (!scaled_format<Format> || plane.scale_strides.token == 1);
}

/// False, having launched nothing, unless the tuned kernels of this width suit the layer and the GPU.
template <int Width, class Layer>
[[nodiscard]] bool launch_tuned(const Layer& layer, const attention_job& job, row_choice choice, cudaStream_t stream) {
  using few = tuned_attention<Layer, narrow<typename Layer::storage, Width>>;
  using many = tuned_attention<Layer, wide<Width>>;
  if (layer.first.width != Width || layer.second.width != Width) return false;
  cudaFuncAttributes compiled{};
  check(cudaFuncGetAttributes(&compiled, attend_on_tensor_cores<few>), "attend was not compiled for this GPU");
  if (compiled.ptxVersion < 80) return false;

  // With a token a row this is a decode step, and one kernel will do.
  constexpr std::int64_t most_narrow_queries = 32;
  const bool is_decode = choice.tokens <= choice.rows.size();
  if (!is_decode || job.group_size > most_narrow_queries) {
    row_choice longer = choice;
    longer.least_queries = most_narrow_queries + 1;
    launch_attention<many>(attend_on_tensor_cores<many>, layer, job, longer, stream);
    choice.most_queries = most_narrow_queries;
  }
  launch_attention<few>(attend_on_tensor_cores<few>, layer, job, choice, stream);
  return true;
}

template <class Layer>
void launch_best(const Layer& layer, const attention_job& job, const row_choice& choice, cudaStream_t stream) {
  using storage = typename Layer::storage;
  if constexpr (!storage::is_latent && tensor_core_format<typename storage::first_format> &&
                tensor_core_format<typename storage::second_format>) {
    // Float queries ask for float accuracy, which tensor cores do not have.
    const bool suits = job.arguments.queries.type != element_type::f32 && layer.block_size >= strip_keys &&
                       (layer.block_size & (layer.block_size - 1)) == 0 && has_aligned_rows(layer.first) &&
                       has_aligned_rows(layer.second) && layer.staging.part_tokens % strip_keys == 0;
    if (suits && (launch_tuned<64>(layer, job, choice, stream) || launch_tuned<128>(layer, job, choice, stream) ||
                  launch_tuned<256>(layer, job, choice, stream)))
      return;
  }
  launch_attention<general_attention<Layer>>(attend_in_general<Layer>, layer, job, choice, stream);
}

}  // namespace kvcache::detail::cuda
