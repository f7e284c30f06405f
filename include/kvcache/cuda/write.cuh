#pragma once

#include <cstdint>

#include "kvcache/cuda/cuda_context.cuh"
#include "kvcache/cuda/kernel/threads.cuh"
#include "kvcache/view/store.hpp"

namespace kvcache {
namespace detail::cuda {

template <class Format, class T>
__device__ void write_row(const plane_view<Format>& plane, token_place place, int head, const T* values) {
  float scale = 1;
  if constexpr (scaled_format<Format>) {
    std::uint32_t largest = 0;
    for (int i = lane_index(); i < plane.width; i += warp_threads)
      largest = greater(largest, magnitude_rank(static_cast<float>(values[i])));
    const auto stored = scale_for<Format>(reduce_lanes(largest, take_greater()));
    if (lane_index() == 0) plane.scales[plane.scale_strides.at(place.block, head, place.offset)] = stored;
    scale = static_cast<float>(stored);
  }
  for (int unit = lane_index(); unit < plane.units(); unit += warp_threads)
    store_unit(plane, place, head, unit, values, scale);
}

/// A warp for each token and head.
template <class Layer>
__global__ void write_rows(Layer layer, batch_view batch, plane_tensors<const void> planes, volatile fault* found) {
  const std::int64_t token = job_of_warp() / layer.kv_heads;
  const auto head = static_cast<int>(job_of_warp() % layer.kv_heads);
  if (token >= batch.tokens()) return;
  if (!has_slots(layer, batch, token)) {
    if (batch.slot(token, layer.group) != -1) *found = fault::bad_slot;
    return;
  }
  for_each_plane(layer, batch, planes, token, [&](const auto& plane, token_place place, const auto& tensor) {
    tensor.visit(token, head, [&](const auto* values) { write_row(plane, place, head, values); });
  });
}

/// A warp for each token and head, which has work only if the token fills its block.
template <class Layer>
__global__ void seal_blocks(Layer layer, batch_view batch) {
  const std::int64_t token = job_of_warp() / layer.kv_heads;
  if (token >= batch.tokens() || !fills_block(layer, batch, token)) return;
  for (int unit = lane_index(); unit < layer.key_plane().units(); unit += warp_threads)
    seal_unit(layer, batch, token, static_cast<int>(job_of_warp() % layer.kv_heads), unit);
}

}  // namespace detail::cuda

/// `write` on the context's stream, for tensors in device memory. It stores the bytes that the CPU would.
template <class Storage, class Table>
void write(cuda_context& context, const layer_view<Storage, Table>& layer, const batch_view& batch, input_tensor first,
           input_tensor second) {
  using namespace detail::cuda;
  check_layer(layer);
  detail::validate(batch, detail::last_group(layer));
  const auto planes = detail::check_planes(layer, batch.tokens(), first, second);
  if (batch.tokens() == 0) return;
  require_reachable(batch.slots.data(), "the batch");
  require_reachable(planes.first.data, "the first tensor");
  require_reachable(planes.second.data, "the second tensor");
  launch(write_rows<layer_view<Storage, Table>>, warp_for_each(batch.tokens() * layer.kv_heads), context.stream(),
         layer, batch, planes, workspace_of(context).found);
  if constexpr (detail::staged_storage<Storage>)
    launch(seal_blocks<layer_view<Storage, Table>>, warp_for_each(batch.tokens() * layer.kv_heads), context.stream(),
           layer, batch);
}

}  // namespace kvcache
