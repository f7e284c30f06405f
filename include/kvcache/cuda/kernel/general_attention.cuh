#pragma once

#include <cstddef>

#include "kvcache/cuda/hardware.cuh"
#include "kvcache/cuda/kernel/work_list.cuh"

namespace kvcache::detail::cuda {

/// Attention in float through the view's accessors, for any format, layout and size.
template <class Layer>
class general_attention {
  static constexpr int most_queries = 8;

  struct shared_state {
    key_run keys[warp_threads];
    position_range visible[most_queries];
    float weights[most_queries][warp_threads];  // logits at first
    float maximum[most_queries];
    float sum[most_queries];
    float correction[most_queries];
    // Followed by the queries, [query][key size], and the weighted values, [query][value size].
  };

 public:
  static constexpr int threads = block_threads;
  static constexpr int step_keys = warp_threads;

  [[nodiscard]] static int tile_queries(const Layer& layer) noexcept {
    constexpr int most_floats = 10 << 10;
    return lesser(most_floats / (layer.key_size() + layer.value_size()), most_queries);
  }
  [[nodiscard]] static std::size_t shared_bytes(const Layer& layer) noexcept {
    return sizeof(shared_state) +
           sizeof(float) * static_cast<std::size_t>(tile_queries(layer) * (layer.key_size() + layer.value_size()));
  }

  __device__ general_attention(const Layer& layer, const attention_job& job, const piece& part) noexcept
      : layer_(layer),
        job_(job),
        piece_(part),
        queries_(part.tile.queries),
        shared_(*static_cast<shared_state*>(shared_memory())),
        query_values_(reinterpret_cast<float*>(&shared_ + 1)),
        sums_(query_values_ + queries_ * layer.key_size()) {}

  __device__ void run() {
    for (int i = thread_index(); i < queries_ * job_.value_size; i += threads) sums_[i] = 0;
    if (thread_index() < queries_) {
      shared_.maximum[thread_index()] = initial_maximum;
      shared_.sum[thread_index()] = 0;
    }
#pragma unroll 1
    for (int part = 0; part < (staged_storage<typename Layer::storage> ? 4 : 2); ++part)
      attend_keys(static_cast<key_part>(part));
    __syncthreads();
    for (int query = warp_index(); query < queries_; query += block_warps)
      piece_.hand_in(job_, query, shared_.maximum[query], shared_.sum[query], &sums_[query * job_.value_size]);
  }

 private:
  __device__ void attend_keys(key_part part) {
    const position_range keys = piece_.keys(job_, part);
    if (keys.empty()) return;
    read_queries(part);
    for (int first = first_strip_key(keys); first < keys.end; first += step_keys) {
      __syncthreads();
      if (const int key = first + thread_index(); thread_index() < step_keys) {
        shared_.keys[thread_index()] = keys.contains(key)
                                           ? locate(layer_, job_, piece_.tile.row.table_row, key / layer_.block_size,
                                                    key % layer_.block_size, is_staged(part))
                                           : key_run{};
      }
      __syncthreads();
      score();
      __syncthreads();
      update_softmax(part, first);
      __syncthreads();
      accumulate();
    }
  }

  __device__ void read_queries(key_part part) {
    const auto& tensor = is_sinks(part) ? job_.arguments.sink_queries : job_.arguments.queries;
    for (int query = warp_index(); query < queries_; query += block_warps) {
      const query_place place = job_.place_of(piece_.tile, piece_.kv_head, query);
      for (int i = lane_index(); i < layer_.key_size(); i += warp_threads)
        query_values_[query * layer_.key_size() + i] = tensor.get(place.token, place.head, i) * job_.arguments.scale;
      if (lane_index() == 0) shared_.visible[query] = job_.visible_to(piece_.tile, query, part);
    }
  }

  /// A warp for each key.
  __device__ void score() {
    for (int key = warp_index(); key < step_keys; key += block_warps) {
      const token_place place = shared_.keys[key].place;
      if (!place.is_held()) continue;
      float products[most_queries]{};
      for (int i = lane_index(); i < layer_.key_size(); i += warp_threads) {
        const float value = layer_.key(place, piece_.kv_head, i);
#pragma unroll
        for (int query = 0; query < most_queries; ++query) {
          if (query < queries_) products[query] += value * query_values_[query * layer_.key_size() + i];
        }
      }
#pragma unroll
      for (int query = 0; query < most_queries; ++query) {
        if (query >= queries_) break;
        const float logit = reduce_lanes(products[query], add());
        if (lane_index() == 0) shared_.weights[query][key] = logit;
      }
    }
  }

  /// A warp for each query, and a lane for each key.
  __device__ void update_softmax(key_part part, int first_key) {
    const key_run key = shared_.keys[lane_index()];
    const float cap = job_.arguments.soft_cap;
    for (int query = warp_index(); query < queries_; query += block_warps) {
      float& weight = shared_.weights[query][lane_index()];
      float logit = masked_logit;
      if (key.place.is_held() && shared_.visible[query].contains(key.position))
        logit = cap != 0 ? cap * ::tanhf(weight / cap) : weight;
      const float old_maximum = shared_.maximum[query];
      const float maximum = reduce_lanes(greater(old_maximum, logit), take_greater());
      weight = fast_exp2(logit - maximum);
      if (piece_.tile.reports_mass) report_mass(query, part, first_key + lane_index(), maximum, weight);
      const float sum = reduce_lanes(weight, add());
      if (lane_index() != 0) continue;
      shared_.maximum[query] = maximum;
      shared_.correction[query] = fast_exp2(old_maximum - maximum);
      shared_.sum[query] = shared_.sum[query] * shared_.correction[query] + sum;
    }
  }

  __device__ void report_mass(int query, key_part part, int key, float maximum, float weight) const noexcept {
    const mass_cells& cells = job_.cells;
    for (int distance = 1; distance < cells.keys; distance *= 2) weight += __shfl_xor_sync(all_lanes, weight, distance);
    if (key % cells.keys == 0)
      cells.note(piece_.tile.row, job_.first_cell(piece_.tile, piece_.kv_head, query), part, key, maximum, weight);
  }

  /// A thread for each channel.
  __device__ void accumulate() {
    for (int i = thread_index(); i < job_.value_size; i += threads) {
      float added[most_queries]{};
      for (int key = 0; key < step_keys; ++key) {
        if (!shared_.keys[key].place.is_held()) continue;
        const float value = layer_.value(shared_.keys[key].place, piece_.kv_head, i);
#pragma unroll
        for (int query = 0; query < most_queries; ++query) {
          if (query < queries_) added[query] += shared_.weights[query][key] * value;
        }
      }
#pragma unroll
      for (int query = 0; query < most_queries; ++query) {
        if (query >= queries_) break;
        float& sum = sums_[query * job_.value_size + i];
        sum = sum * shared_.correction[query] + added[query];
      }
    }
  }

  const Layer& layer_;
  const attention_job& job_;
  const piece& piece_;
  int queries_;
  shared_state& shared_;
  float* query_values_;
  float* sums_;
};

template <class Layer>
__global__ void __launch_bounds__(block_threads, 4) attend_in_general(Layer layer, attention_job job) {
  attend_stretch<general_attention<Layer>>(layer, job);
}

}  // namespace kvcache::detail::cuda
