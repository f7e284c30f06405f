#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cub/util_type.cuh>

#include "kvcache/cuda/cuda_context.cuh"
#include "kvcache/cuda/detail/kernel/seal_block.cuh"
#include "kvcache/cuda/detail/kernel/summarize.cuh"

namespace kvcache {
namespace detail::cuda {

struct write_job {
  batch_view batch;
  std::int64_t tokens;
  int run;                         ///< The tokens of a thread block: at most a warp's threads.
  shaped_tensor<const void> keys;  ///< The keys, or the rotary parts in latent attention.
  shaped_tensor<const void> values;
  row_shape key_rows;
  row_shape value_rows;
  bool seals_in_chunks;
  volatile fault* found;
};

/// Whether the token that fills `token`'s block follows it in the batch, as the tokens of a sequence do.
template <class Layer>
[[nodiscard]] __device__ bool is_sealed_in_order(const Layer& layer, const write_job& job,
                                                 std::int64_t token) noexcept {
  const std::int64_t slot = job.batch.slot(token, layer.group);
  const std::int64_t last_slot = slot | (layer.block_size - 1);
  const std::int64_t last = token + (last_slot - slot);
  return last < job.tokens && job.batch.slot(last, layer.group) == last_slot && has_slots(layer, job.batch, last);
}

/// Seals the cache block that token `filling` fills. No thread block can wait for another, so this thread block first
/// stages all the batch's keys for that cache block itself.
template <class Layer>
__device__ void stage_and_seal(const Layer& layer, const write_job& job, std::int64_t filling, int head) noexcept {
  const std::int64_t last_slot = job.batch.slot(filling, layer.group);
  const auto is_in_block = [&](std::int64_t token) {
    return (job.batch.slot(token, layer.group) | (layer.block_size - 1)) == last_slot;
  };
  std::int64_t first = filling + 1 - layer.block_size;
  std::int64_t end = filling + 1;

  // A block's tokens normally come just before `filling`. In a batch that the engine built, they may be anywhere.
  bool lacks_some = first < 0;
  for (std::int64_t token = greater(first, 0) + thread_index(); token < end; token += block_threads)
    lacks_some |= job.batch.slot(token, layer.group) != last_slot - (filling - token);
  if (__syncthreads_or(lacks_some ? 1 : 0) != 0) {
    bool has_strays = false;
#pragma unroll 8
    for (std::int64_t token = thread_index(); token < job.tokens; token += block_threads)
      has_strays |= is_in_block(token) && (token < first || token >= end);
    if (__syncthreads_or(has_strays ? 1 : 0) != 0) {
      first = 0;
      end = job.tokens;
    }
  }

  write_rows(written_key_plane(layer), job.key_rows, job.keys, greater(first, 0), end, head, [&](std::int64_t token) {
    if (!is_in_block(token) || !has_slots(layer, job.batch, token)) return token_place{};
    return staged_place(layer, job.batch, token, place_of_slot(layer, job.batch.slot(token, layer.group)).offset);
  });
  __syncthreads();
  block_sealer<Layer>(layer, job.batch, filling, head).run(job.seals_in_chunks);
}

/// The grid has a thread block for each run of tokens, head and plane.
template <class Layer>
__global__ void __launch_bounds__(block_threads, 4)
    write_tokens(const __grid_constant__ Layer layer, const __grid_constant__ write_job job) {
  constexpr bool stages = staged_storage<typename Layer::storage>;
  await_earlier_kernels();
  const auto head = static_cast<int>(blockIdx.x % layer.kv_heads);
  const bool takes_keys = blockIdx.y + 1 < gridDim.y;  // a latent layer without a rotary part has only values
  const std::int64_t first = std::int64_t{blockIdx.x / layer.kv_heads} * job.run;
  const std::int64_t end = lesser(first + job.run, job.tokens);

  // A thread finds the place of each token.
  __shared__ cub::Uninitialized<token_place[warp_threads]> storage;
  auto& places = storage.Alias();
  const std::int64_t own = first + lane_index();
  const bool is_written = own < end && has_slots(layer, job.batch, own);
  token_place place = is_written ? place_of_slot(layer, job.batch.slot(own, layer.group)) : token_place{};
  if (own < end && !is_written && job.batch.slot(own, layer.group) != -1) *job.found = fault::bad_slot;
  [[maybe_unused]] unsigned filling =
      __ballot_sync(all_lanes, is_written && place.offset == layer.block_size - 1 ? 1 : 0);
  if (warp_index() == 0) {
    if (stages && takes_keys && is_written)
      place = is_sealed_in_order(layer, job, own) ? token_place{} : staged_place(layer, job.batch, own, place.offset);
    places[lane_index()] = place;
  }
  __syncthreads();

  const auto place_of = [&](std::int64_t token) { return places[token - first]; };
  if (!takes_keys) return write_rows(layer.value_plane(), job.value_rows, job.values, first, end, head, place_of);
  write_rows(written_key_plane(layer), job.key_rows, job.keys, first, end, head, place_of);
  if constexpr (stages) {
    for (; filling != 0; filling &= filling - 1)
      stage_and_seal(layer, job, first + __ffs(static_cast<int>(filling)) - 1, head);
  }
}

}  // namespace detail::cuda

/// `write` on the context's stream, for tensors in device memory. It stores the bytes that the CPU would, but
/// for the rounding of key summaries, which take a second launch.
template <class Storage, class Table>
void write(cuda_context& context, const layer_view<Storage, Table>& layer, const batch_view& batch, input_tensor first,
           input_tensor second) {
  using namespace detail::cuda;
  const workspace& work = workspace_of(context);
  check_layer(layer);
  detail::require_writable(layer);
  detail::validate(batch, detail::last_group(layer));
  const std::int64_t tokens = batch.tokens();
  const auto planes = detail::check_planes(layer, tokens, first, second);
  if (tokens == 0) return;
  require_reachable(batch.slots.data(), "the batch");
  require_reachable(planes.first.data, "the first tensor");
  require_reachable(planes.second.data, "the second tensor");

  const auto& keys = Storage::is_latent ? planes.second : planes.first;
  const auto& values = Storage::is_latent ? planes.first : planes.second;
  const std::int64_t run =
      std::clamp<std::int64_t>(tokens * layer.kv_heads / (4 * work.multiprocessors), 1, warp_threads);
  const write_job job{.batch = batch,
                      .tokens = tokens,
                      .run = static_cast<int>(std::bit_floor(static_cast<unsigned>(run))),
                      .keys = keys,
                      .values = values,
                      .key_rows = row_shape::of(detail::written_key_plane(layer), keys),
                      .value_rows = row_shape::of(layer.value_plane(), values),
                      .seals_in_chunks = has_aligned_rows(layer.key_plane(), chunk_bytes),
                      .found = work.found};
  const auto kernel = write_tokens<layer_view<Storage, Table>>;
  launch(kernel,
         {.blocks = dim3(static_cast<unsigned>(detail::ceil_div(tokens, job.run) * layer.kv_heads),
                         layer.second.width > 0 ? 2 : 1),
          .threads = block_threads,
          .starts_early = fit_of(context, kernel, block_threads, 0).architecture >= 90},
         context.stream(), layer, job);
  launch_summaries(layer, {.batch = batch, .count = tokens}, context.stream());
}

}  // namespace kvcache
