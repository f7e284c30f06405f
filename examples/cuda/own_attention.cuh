#pragma once

#include <kvcache/cuda.cuh>

/// An engine's own decode attention, for any storage format, table and layout, and heads of up to 256.
/// Launch a warp for each row and query head: <<<dim3(rows, query_heads), 32>>>.
template <class View>
__global__ void own_attention(View cache, int layer_index, kvcache::batch_view batch, const float* queries,
                              float* output) {
  const auto layer = cache.layer(layer_index);
  const kvcache::batch_row row = batch.rows[blockIdx.x];
  if (row.tokens == 0) return;  // padding
  const auto lane = static_cast<int>(threadIdx.x);
  const auto head = static_cast<int>(blockIdx.y);
  const int kv_head = head / layer.queries_per_kv_head();
  const std::int64_t query = std::int64_t{row.first_token} * layer.query_heads + head;

  float largest = -INFINITY;
  float total = 0;
  float sums[8] = {};  // of channels lane, lane + 32, ...
  const kvcache::position_range visible = kvcache::visible_from(row.cache_position(0), layer.span()).recent;
  for (int position = visible.begin; position < visible.end; ++position) {
    const kvcache::token_place place = layer.find(row.table_row, position);
    if (!place.is_held()) continue;

    float logit = 0;
    for (int i = lane; i < layer.key_size(); i += 32)
      logit += queries[query * layer.key_size() + i] * layer.key(place, kv_head, i);
    for (int distance = 16; distance > 0; distance /= 2) logit += __shfl_xor_sync(~0U, logit, distance);
    logit /= sqrtf(static_cast<float>(layer.key_size()));

    const float shrink = expf(fminf(largest - logit, 0));
    largest = fmaxf(largest, logit);
    const float weight = expf(logit - largest);
    total = total * shrink + weight;
    for (int i = lane; i < layer.value_size(); i += 32)
      sums[i / 32] = sums[i / 32] * shrink + weight * layer.value(place, kv_head, i);
  }
  for (int i = lane; i < layer.value_size(); i += 32) output[query * layer.value_size() + i] = sums[i / 32] / total;
}
