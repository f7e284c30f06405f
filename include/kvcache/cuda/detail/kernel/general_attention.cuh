#pragma once

#include <cstddef>

#include "kvcache/cuda/detail/hardware.cuh"
#include "kvcache/cuda/detail/kernel/bias.cuh"
#include "kvcache/cuda/detail/kernel/listed_keys.cuh"
#include "kvcache/cuda/detail/kernel/merge.cuh"

namespace kvcache::detail::cuda {

/// Attention in float through the view's accessors, for any format, layout and size.
template <class Layer>
class general_attention {
  static constexpr int max_queries = 8;
  static constexpr int max_floats = 10 << 10;

  struct shared_state {
    alignas(chunk_bytes) float floats[max_floats];  // the softmaxes, and then the queries: [query][key size]
    key_run keys[warp_threads];
    position_range visible[max_queries];
    float weights[max_queries][warp_threads];  // logits at first
    float correction[max_queries];
  };

 public:
  static constexpr int architecture = 0;
  static constexpr features takes = features::lists;
  static constexpr int threads = block_threads;
  static constexpr int resident_blocks = 4;
  static constexpr int step_keys = warp_threads;
  static constexpr int overhead_keys = step_keys;
  static constexpr int min_keys = 4 * step_keys;
  static constexpr std::size_t shared_bytes = sizeof(shared_state);

  [[nodiscard]] static int tile_queries(const Layer& layer) noexcept {
    return lesser(max_floats / (layer.key_size() + partial_softmaxes::floats_for(layer.value_size())), max_queries);
  }

  [[nodiscard]] static bool can_scatter(const attention_job& /*job*/) noexcept { return true; }

  __device__ general_attention(const Layer& layer, const attention_job& job, const piece& part) noexcept
      : layer_(layer),
        job_(job),
        piece_(part),
        queries_(part.tile.queries),
        shared_(*static_cast<shared_state*>(shared_memory())),
        softmaxes_{shared_.floats, partial_softmaxes::floats_for(job.value_size)},
        query_values_(softmaxes_.maximum_and_sum(queries_)) {}

  __device__ void run() {
    for (int i = thread_index(); i < queries_ * softmaxes_.query_floats; i += threads)
      shared_.floats[i] = i % softmaxes_.query_floats == 0 ? initial_maximum : 0;
    const position_range steps = piece_.steps;
    key_part part{};
#pragma unroll 1
    for (int number = steps.begin; number < steps.end; ++number) {
      const key_step step = piece_.template step<step_keys>(number);
      __syncthreads();
      if (number == steps.begin || step.part != part) read_queries(step.part);
      part = step.part;
      attend(step);
    }
    merger<threads, 1, 4>(job_, piece_).finish_piece(softmaxes_);
  }

 private:
  __device__ void attend(const key_step& step) {
    key_run key{};
    if (thread_index() < step_keys) shared_.keys[thread_index()] = key = find(step, step.first + thread_index());
    if (__syncthreads_or(key.place.is_held() ? 1 : 0) == 0) return;
    score();
    __syncthreads();
    update_softmax(step.part, step.first);
    __syncthreads();
    accumulate();
  }

  /// Locates a key. The place that it returns is not held if no query sees the key.
  [[nodiscard]] __device__ key_run find(const key_step& step, int key) const noexcept {
    if (!step.keys.contains(key)) return {};
    if (job_.has_lists()) {
      const std::int32_t position = listed_position(job_, piece_, step, key);
      key = position < 0 ? -1 : key_in_table(layer_, piece_.tile.row.table_row, position);
      if (key < 0) return {};
    }
    const key_run run = locate(layer_, job_, piece_.tile.row.table_row, key, is_staged(step.part));
    const bool is_hidden = job_.arguments.bias.has_mask() && run.place.is_held() &&
                           summarize_mask<1>(job_, piece_.tile, step.part, run.position, 1).seen == 0;
    return is_hidden ? key_run{} : run;
  }

  __device__ void read_queries(key_part part) {
    const auto& tensor = job_.queries_for(part);
    for (int query = warp_index(); query < queries_; query += block_warps) {
      const query_place place = job_.place_of(piece_.tile, query);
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
      float products[max_queries]{};
      for (int i = lane_index(); i < layer_.key_size(); i += warp_threads) {
        const float value = layer_.key(place, piece_.tile.kv_head, i);
#pragma unroll
        for (int query = 0; query < max_queries; ++query) {
          if (query < queries_) products[query] += value * query_values_[query * layer_.key_size() + i];
        }
      }
#pragma unroll
      for (int query = 0; query < max_queries; ++query) {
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
      if (key.place.is_held() && sees(query, key.position)) {
        logit = cap != 0 ? cap * ::tanhf(weight / cap) : weight;
        if (!job_.arguments.bias.empty()) logit = biased(logit, query, part, key.position);
      }
      float* const running = softmaxes_.maximum_and_sum(query);
      const float old_maximum = running[0];
      const float maximum = reduce_lanes(greater(old_maximum, logit), take_greater());
      weight = fast_exp2(logit - maximum);
      if (piece_.reports_mass) report_mass(query, part, first_key + lane_index(), maximum, weight);
      const float sum = reduce_lanes(weight, add());
      if (lane_index() != 0) continue;
      running[0] = maximum;
      shared_.correction[query] = fast_exp2(old_maximum - maximum);
      running[1] = running[1] * shared_.correction[query] + sum;
    }
  }

  [[nodiscard]] __device__ bool sees(int query, std::int32_t position) const noexcept {
    const query_tile& tile = piece_.tile;
    return shared_.visible[query].contains(position) &&
           (!job_.has_tree(tile.row) ||
            (job_.path_of(tile, query).sees(position, job_.span, tile.row.retention) & 1U) != 0);
  }

  [[nodiscard]] __device__ float biased(float logit, int query, key_part part, std::int32_t position) const noexcept {
    const query_tile& tile = piece_.tile;
    query_bias bias(job_, tile, query, part);
    if (job_.has_tree(tile.row)) bias.follow(job_.path_of(tile, query), position, part, tile.row.retention);
    const unsigned hidden =
        bias.apply<1>(position, 1, [](int /*key*/) { return 0; }, [&](int /*key*/, float added) { logit += added; });
    return hidden != 0 ? masked_logit : logit;
  }

  __device__ void report_mass(int query, key_part part, int key, float maximum, float weight) const noexcept {
    const mass_bins& bins = job_.bins;
    for (int distance = 1; distance < bins.keys; distance *= 2) weight += __shfl_xor_sync(all_lanes, weight, distance);
    if (key % bins.keys == 0)
      bins.record(piece_.tile.row, job_.first_bin(piece_.tile, job_.place_of(piece_.tile, query)), part, key, maximum,
                  weight);
  }

  /// A thread for each channel.
  __device__ void accumulate() {
    for (int i = thread_index(); i < job_.value_size; i += threads) {
      float added[max_queries]{};
      for (int key = 0; key < step_keys; ++key) {
        if (!shared_.keys[key].place.is_held()) continue;
        const float value = layer_.value(shared_.keys[key].place, piece_.tile.kv_head, i);
#pragma unroll
        for (int query = 0; query < max_queries; ++query) {
          if (query < queries_) added[query] += shared_.weights[query][key] * value;
        }
      }
#pragma unroll
      for (int query = 0; query < max_queries; ++query) {
        if (query >= queries_) break;
        float& sum = softmaxes_.values(query)[i];
        sum = sum * shared_.correction[query] + added[query];
      }
    }
  }

  const Layer& layer_;
  const attention_job& job_;
  const piece& piece_;
  int queries_;
  shared_state& shared_;
  partial_softmaxes softmaxes_;
  float* query_values_;
};

}  // namespace kvcache::detail::cuda
