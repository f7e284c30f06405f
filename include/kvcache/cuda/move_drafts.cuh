#pragma once

#include "kvcache/cuda/cuda_context.cuh"
#include "kvcache/cuda/detail/kernel/summarize.cuh"
#include "kvcache/view/detail/draft_moves.hpp"

namespace kvcache {
namespace detail::cuda {

/// A thread block for each KV head, and then one for the index plane if there is one.
template <class Layer>
__global__ void move_path(const __grid_constant__ Layer layer, const __grid_constant__ draft_path path,
                          volatile fault* found) {
  if (!holds_drafts(layer, path)) {
    *found = fault::missing_draft;
    return;
  }
  const auto head = static_cast<int>(blockIdx.x);
  const work_share share{thread_index(), block_threads};
  move_head(layer, path, head, share);
  if (head == layer.kv_heads) return;
  __syncthreads();
  reseal_head(layer, path, head, share);
}

}  // namespace detail::cuda

/// `move_drafts` on the context's stream. The path is an argument of the launch, so keep it out of a graph.
template <class Storage, class Table>
void move_drafts(cuda_context& context, const layer_view<Storage, Table>& layer, const draft_path& path) {
  using namespace detail::cuda;
  const workspace& work = workspace_of(context);
  if (!detail::check_path(layer, memory_space::device, path)) return;
  require_reachable(layer.first.codes, "the layer");
  require_reachable(layer.index.codes, "the layer");
  launch(
      move_path<layer_view<Storage, Table>>,
      {.blocks = dim3(static_cast<unsigned>(layer.kv_heads + (layer.index.empty() ? 0 : 1))), .threads = block_threads},
      context.stream(), layer, path, work.found);
  const int in_place = detail::drafts_in_place(path);
  launch_summaries(layer, {.table_row = path.table_row, .first = path.first + in_place, .count = path.count - in_place},
                   context.stream());
}

}  // namespace kvcache
