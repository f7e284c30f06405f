#pragma once

// Joins softmaxes over different keys. The last thread block to finish its piece of a tile merges them all, in a fixed
// order, so no block waits for another and the result does not depend on which one that was.

#include <cstdint>

#include "kvcache/cuda/kernel/schedule.cuh"
#include "kvcache/cuda/kernel/vectors.cuh"

namespace kvcache::detail::cuda {

/// The softmaxes of a tile's queries over some of its keys: for each, its greatest logit, the sum of its weights,
/// and its weighted values.
struct partial_softmaxes {
  static constexpr int header = 4;  // keeps the values aligned
  float* floats;
  int query_floats;

  [[nodiscard]] KVCACHE_HOST_DEVICE static constexpr int floats_for(int value_size) noexcept {
    return header + round_up(value_size, 4);
  }
  [[nodiscard]] __device__ float* maximum_and_sum(int query) const noexcept { return floats + query * query_floats; }
  [[nodiscard]] __device__ float* values(int query) const noexcept { return maximum_and_sum(query) + header; }
};

/// The thread block that has piece number `index` of the same tile.
[[nodiscard]] __device__ inline int block_of(const piece& own, int index) noexcept {
  return static_cast<int>(blockIdx.x) - own.index + index;
}

/// Where that block leaves it. A block's last piece begins a tile, and its first continues one.
[[nodiscard]] __device__ inline partial_softmaxes slot_of(const attention_job& job, const piece& own,
                                                          int index) noexcept {
  const int floats = partial_softmaxes::floats_for(job.value_size);
  return {job.work.partials + (2 * block_of(own, index) + (index == 0 ? 1 : 0)) * job.tile_queries * floats, floats};
}

/// A thread takes `Vectors` × 4 channels of a query, and has the loads of `Depth` partials in flight.
template <int Threads, int Vectors, int Depth>
class merger {
 public:
  __device__ merger(const attention_job& job, const piece& part) noexcept : job_(job), piece_(part) {}

  /// Ends a piece whose softmaxes are `count` partials in shared memory.
  template <class Source>
  __device__ void hand_in(int count, Source source) const noexcept {
    combine<1>(count, source, piece_.count == 1, piece_.index);
    join_pieces();
  }

  /// To be called once the piece is in its slot. Many pieces are merged as a tree, so that no block reads too much.
  __device__ void join_pieces() const noexcept {
    constexpr int floats_at_once = 48 << 10;
    const int fan_in = greater(floats_at_once / (piece_.tile.queries * job_.value_size), 4);
#pragma unroll 1
    for (int stride = 1; stride < piece_.count; stride *= fan_in) {
      const int first = piece_.index - piece_.index % (stride * fan_in);
      const int count = lesser(fan_in, ceil_div(piece_.count - first, stride));
      if (count == 1) continue;
      __syncthreads();
      // A piece comes second in only one merge, which therefore counts in that block's counter.
      const bool is_last = thread_index() == 0 &&
                           arrives_last(job_.work.arrivals + block_of(piece_, first + stride), static_cast<unsigned>(count));
      if (__syncthreads_or(is_last ? 1 : 0) == 0) return;
      combine<Depth>(
          count, [&](int i) { return slot(first + i * stride); }, stride * fan_in >= piece_.count, first);
    }
  }

 private:
  using floats = vector<float, 4>;

  struct softmax {
    float maximum = initial_maximum;
    float sum = 0;
    floats values[Vectors]{};
  };

  [[nodiscard]] __device__ partial_softmaxes slot(int index) const noexcept { return slot_of(job_, piece_, index); }

  /// Into the output if it `is_final`, and else into the slot `target`, which may be one of the sources.
  template <int AtOnce, class Source>
  __device__ void combine(int count, Source source, bool is_final, int target) const noexcept {
    const int width = round_up(job_.value_size, 4);
    const int query_threads = lesser(ceil_div(width, 4 * Vectors), Threads);
    const int own_query = thread_index() / query_threads;
    const int pass_queries = Threads / query_threads;
    const int stride = 4 * query_threads;
#pragma unroll 1
    for (int query = own_query; query - own_query < piece_.tile.queries; query += pass_queries) {
      const bool has_query = own_query < pass_queries && query < piece_.tile.queries;
      const int own_channel = 4 * (thread_index() - own_query * query_threads);
      softmax all;
#pragma unroll 1
      for (int channel = own_channel; has_query && channel < width; channel += Vectors * stride) {
        all = read<AtOnce>(count, source, query, channel, stride, width);
        if (is_final) {
          write_output(all, query, channel, stride);
          continue;
        }
#pragma unroll
        for (int i = 0; i < Vectors; ++i) {
          if (channel + i * stride < width) store_vector(slot(target).values(query) + channel + i * stride, all.values[i]);
        }
      }
      if (is_final) continue;
      __syncthreads();
      if (has_query && own_channel == 0)
        store_vector(slot(target).maximum_and_sum(query), vector<float, 2>{{all.maximum, all.sum}});
    }
  }

  template <int AtOnce, class Source>
  [[nodiscard]] __device__ static softmax read(int count, Source source, int query, int channel, int stride,
                                               int width) noexcept {
    softmax all;
#pragma unroll 1
    for (int first = 0; first < count; first += AtOnce) {
      vector<float, 2> heads[AtOnce];
      floats values[AtOnce][Vectors];
      float maximum = all.maximum;
#pragma unroll
      for (int k = 0; k < AtOnce; ++k) {
        const partial_softmaxes partial = source(lesser(first + k, count - 1));
        heads[k] = load_vector<2>(partial.maximum_and_sum(query));
#pragma unroll
        for (int i = 0; i < Vectors; ++i)
          values[k][i] = load_vector<4>(partial.values(query) + (channel + i * stride < width ? channel + i * stride : channel));
        maximum = ::fmaxf(maximum, heads[k].at[0]);
      }
      const float correction = fast_exp2(all.maximum - maximum);
      all.maximum = maximum;
      all.sum *= correction;
#pragma unroll
      for (int i = 0; i < 4 * Vectors; ++i) all.values[i / 4].at[i % 4] *= correction;
#pragma unroll
      for (int k = 0; k < AtOnce; ++k) {
        const float weight = first + k < count ? fast_exp2(heads[k].at[0] - maximum) : 0;
        all.sum += weight * heads[k].at[1];
#pragma unroll
        for (int i = 0; i < 4 * Vectors; ++i) all.values[i / 4].at[i % 4] += weight * values[k][i / 4].at[i % 4];
      }
    }
    return all;
  }

  __device__ void write_output(softmax& all, int query, int first_channel, int stride) const noexcept {
    const query_place place = job_.place_of(piece_.tile, query);
    const float factor = job_.finish(piece_.tile, place, all.maximum, all.sum, first_channel == 0);
#pragma unroll
    for (int i = 0; i < 4 * Vectors; ++i) all.values[i / 4].at[i % 4] *= factor;
    job_.arguments.output.visit(place.token, place.head, [&]<class T>(T* output) {
#pragma unroll
      for (int i = 0; i < Vectors; ++i) {
        const int channel = first_channel + i * stride;
        const vector<T, 4> values = convert<T>(all.values[i]);
        if (Vectors > 1 || job_.is_aligned) {  // as the kernels that take several vectors require
          if (channel < job_.value_size) store_vector(output + channel, values);
        } else {
#pragma unroll
          for (int k = 0; k < 4; ++k) {
            if (channel + k < job_.value_size) output[channel + k] = values.at[k];
          }
        }
      }
    });
  }

  const attention_job& job_;
  const piece& piece_;
};

}  // namespace kvcache::detail::cuda
