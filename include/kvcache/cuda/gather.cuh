#pragma once

#include <cstdint>

#include "kvcache/cuda/cuda_context.cuh"
#include "kvcache/cuda/detail/kernel/threads.cuh"

namespace kvcache {
namespace detail::cuda {

/// A warp for each token and head.
template <class Layer>
__global__ void gather_rows(Layer layer, std::int32_t table_row, position_range positions, plane_tensors<void> planes,
                            volatile fault* found) {
  const std::int64_t token = job_of_warp() / layer.kv_heads;
  const auto head = static_cast<int>(job_of_warp() % layer.kv_heads);
  if (token >= positions.end - positions.begin) return;
  const token_place place = layer.find(table_row, positions.begin + static_cast<std::int32_t>(token));
  if (!place.is_held()) {
    *found = fault::missing_key;
    return;
  }
  for (int i = lane_index(); i < layer.first.width; i += warp_threads)
    planes.first.set(token, head, i, read_plane(layer, false, place, head, i));
  for (int i = lane_index(); i < layer.second.width; i += warp_threads)
    planes.second.set(token, head, i, read_plane(layer, true, place, head, i));
}

}  // namespace detail::cuda

/// `gather` on the context's stream, into tensors in device memory.
template <class Storage, class Table>
void gather(cuda_context& context, const layer_view<Storage, Table>& layer, std::int32_t table_row,
            position_range positions, output_tensor first, output_tensor second) {
  using namespace detail::cuda;
  const workspace& work = workspace_of(context);
  check_layer(layer);
  detail::validate(positions);
  detail::require_between("table_row", table_row, 0, layer.table.rows() - 1);
  const std::int64_t tokens = positions.end - positions.begin;
  const auto planes = detail::check_planes(layer, tokens, first, second);
  if (tokens == 0) return;
  require_reachable(planes.first.data, "the first tensor");
  require_reachable(planes.second.data, "the second tensor");
  launch(gather_rows<layer_view<Storage, Table>>, warp_for_each(tokens * layer.kv_heads), context.stream(), layer,
         table_row, positions, planes, work.found);
}

}  // namespace kvcache
