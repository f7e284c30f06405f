#pragma once

#include "kvcache/cuda/hardware.cuh"
#include "kvcache/cuda/kernel/work_list.cuh"

namespace kvcache::detail::cuda {

/// Joins the pieces of the tiles that were split. The grid has a column for each thread block of the
/// attention kernel, and a warp in it for each query of a tile.
template <class Job>
__global__ void __launch_bounds__(block_threads) merge_pieces(Job job) {
  const split_tile split = job.work.splits[blockIdx.x];
  if (split.pieces == 0) return;
  const query_tile& tile = job.work.tiles[split.tile];
  const int query = static_cast<int>(blockIdx.y) * block_warps + warp_index();
  if (query >= tile.queries) return;
  const auto partial = [&](int piece) { return job.partial(static_cast<int>(blockIdx.x) + piece, piece == 0, query); };

  float maximum = initial_maximum;
  for (int piece = lane_index(); piece < split.pieces; piece += warp_threads)
    maximum = greater(maximum, partial(piece).maximum());
  maximum = reduce_lanes(maximum, take_greater());
  float sum = 0;
  for (int piece = lane_index(); piece < split.pieces; piece += warp_threads)
    sum += partial(piece).sum() * fast_exp2(partial(piece).maximum() - maximum);
  const query_place place = job.place_of(tile, split.kv_head, query);
  const float factor = job.finish(tile.row, place, maximum, reduce_lanes(sum, add()));

  for (int first = 4 * lane_index(); first < job.value_size; first += 4 * warp_threads) {
    float values[4]{};
#pragma unroll 8
    for (int piece = 0; piece < split.pieces; ++piece) {
      const float weight = fast_exp2(partial(piece).maximum() - maximum);
      const float4 part = *reinterpret_cast<const float4*>(partial(piece).values() + first);
      values[0] += weight * part.x;
      values[1] += weight * part.y;
      values[2] += weight * part.z;
      values[3] += weight * part.w;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < job.value_size) job.arguments.output.set(place.token, place.head, first + i, values[i] * factor);
    }
  }
}

}  // namespace kvcache::detail::cuda
