#pragma once

#include <cstdint>

#include "kvcache/cuda/cuda_context.cuh"
#include "kvcache/cuda/detail/kernel/threads.cuh"
#include "kvcache/view/detail/index_rows.hpp"

namespace kvcache {
namespace detail::cuda {

/// A warp for each token.
template <class Table>
__global__ void write_entries(index_layer<Table> layer, batch_view batch, shaped_tensor<const void> rows,
                              volatile fault* found) {
  const std::int64_t token = job_of_warp();
  if (token >= batch.tokens()) return;
  const std::int64_t slot = batch.slot(token, layer.group);
  if (!has_slots(layer, batch, token)) {
    if (slot != -1) *found = fault::bad_slot;
    return;
  }
  if (!ends_entry(layer.index, batch, token)) return;
  const work_share share{lane_index(), warp_threads};
  const std::uint32_t rank = reduce_lanes(entry_rank(layer.index, rows, token, share), take_greater());
  store_entry(layer.index, place_of_slot(layer, slot), rows, token, rank, share);
}

/// A warp for each entry.
template <class Table>
__global__ void gather_entries(index_layer<Table> layer, std::int32_t table_row, position_range entries,
                               shaped_tensor<void> rows, volatile fault* found) {
  const std::int64_t row = job_of_warp();
  if (row >= entries.end - entries.begin) return;
  const token_place place =
      layer.find(table_row, layer.index.last_position(entries.begin + static_cast<std::int32_t>(row)));
  if (!place.is_held()) {
    *found = fault::missing_key;
    return;
  }
  load_entry(layer.index, place, rows, row, {lane_index(), warp_threads});
}

}  // namespace detail::cuda

/// `write_index` on the context's stream, for a tensor in device memory. It stores the bytes that the CPU would.
template <class Storage, class Table>
void write_index(cuda_context& context, const layer_view<Storage, Table>& layer, const batch_view& batch,
                 input_tensor rows) {
  using namespace detail::cuda;
  const workspace& work = workspace_of(context);
  const auto index = detail::checked_index(layer, memory_space::device);
  const auto tensor = detail::check_index_rows(index, batch, rows);
  if (batch.tokens() == 0) return;
  require_reachable(layer.index.codes, "the layer");
  require_reachable(batch.slots.data(), "the batch");
  require_reachable(tensor.data, "the index tensor");
  launch(write_entries<Table>, warp_for_each(batch.tokens()), context.stream(), index, batch, tensor, work.found);
}

/// `gather_index` on the context's stream, into a tensor in device memory.
template <class Storage, class Table>
void gather_index(cuda_context& context, const layer_view<Storage, Table>& layer, std::int32_t table_row,
                  position_range entries, output_tensor rows) {
  using namespace detail::cuda;
  const workspace& work = workspace_of(context);
  const auto index = detail::checked_index(layer, memory_space::device);
  const auto tensor = detail::check_entries(index, table_row, entries, rows);
  if (entries.empty()) return;
  require_reachable(layer.index.codes, "the layer");
  require_reachable(tensor.data, "the index tensor");
  launch(gather_entries<Table>, warp_for_each(entries.end - entries.begin), context.stream(), index, table_row, entries,
         tensor, work.found);
}

}  // namespace kvcache
