#pragma once

// Merges partial softmaxes over different keys, as in split-KV decoding. The last thread block to finish its piece of a
// tile merges all the pieces in a fixed order. So no block waits for another, and the result does not depend on which
// block was last.

#include <cstdint>

#include "kvcache/cuda/detail/kernel/schedule.cuh"
#include "kvcache/cuda/detail/kernel/vectors.cuh"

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

/// A thread takes `Vectors` × 4 channels of a query, and has the loads of `Depth` partials in flight.
template <int Threads, int Vectors, int Depth>
class merger {
 public:
  __device__ merger(const attention_job& job, const piece& part) noexcept : job_(job), piece_(part) {}

  /// The whole thread block calls this to end its piece, whose softmaxes are `count` partials in shared memory,
  /// `stride` floats apart. A tile with many pieces is merged as a tree, so that no block reads too much.
  __device__ void finish_piece(partial_softmaxes first, int count = 1, int stride = 0) const noexcept {
    constexpr int floats_at_once = 48 << 10;
    const int fan_in = greater(floats_at_once / (piece_.tile.queries * job_.value_size), 4);
    sources from{first, first.floats, stride, count};
    int index = piece_.index;
    __syncthreads();
    // Each iteration is one level of the tree, and merges the pieces from `index` to `index + span`.
    for (int span = 1;;) {
      combine(from, span >= piece_.count, slot(index));
      if (span >= piece_.count) return;
      int apart = 0;
      for (count = 1; count == 1; count = lesser(fan_in, ceil_div(piece_.count - index, apart))) {
        apart = span;
        span *= fan_in;
        index -= index % span;
      }
      __syncthreads();
      // A merge uses the counter of its second piece's block, which no other merge uses.
      const bool is_last = thread_index() == 0 &&
                           arrives_last(job_.work.arrivals + block_of(index + apart), static_cast<unsigned>(count));
      if (__syncthreads_or(is_last ? 1 : 0) == 0) return;
      const int slots_apart = 2 * apart * slot_floats();
      from = {slot(index), slot(index + apart).floats - slots_apart, slots_apart, count};
    }
  }

 private:
  using floats = vector<float, 4>;

  struct softmax {
    float maximum = initial_maximum;
    float sum = 0;
    floats values[Vectors]{};
  };

  /// Partials that are evenly spaced, except perhaps for the first.
  struct sources {
    partial_softmaxes first;
    float* origin;
    int stride;
    int count;

    [[nodiscard]] __device__ partial_softmaxes operator[](int i) const noexcept {
      return {i == 0 ? first.floats : origin + i * stride, first.query_floats};
    }
  };

  /// The thread block that has the tile's piece number `index`.
  [[nodiscard]] __device__ int block_of(int index) const noexcept {
    return static_cast<int>(blockIdx.x) - piece_.index + index;
  }
  [[nodiscard]] __device__ int slot_floats() const noexcept {
    return job_.tile_queries * partial_softmaxes::floats_for(job_.value_size);
  }
  /// Where piece `index` is stored in the workspace. Each thread block has two slots: one for a piece that continues a
  /// tile, and one for a piece that begins a tile.
  [[nodiscard]] __device__ partial_softmaxes slot(int index) const noexcept {
    return {job_.work.partials + (2 * block_of(index) + (index == 0 ? 1 : 0)) * slot_floats(),
            partial_softmaxes::floats_for(job_.value_size)};
  }

  /// Merges the sources into the output tensor if `is_final`, and else into `target`, which may be one of the sources.
  __device__ void combine(const sources& from, bool is_final, partial_softmaxes target) const noexcept {
    const int width = round_up(job_.value_size, 4);
    const int shift = 32 - __clz(lesser(ceil_div(width, 4 * Vectors), Threads) - 1);  // log2 of threads per query
    const int stride = 4 << shift;
    const int own_channel = 4 * thread_index() & (stride - 1);
#pragma unroll 1
    for (int first = 0; first < piece_.tile.queries; first += Threads >> shift) {
      const int query = first + (thread_index() >> shift);
      const bool has_query = query < piece_.tile.queries;
      vector<float, 2> head{};
#pragma unroll 1
      for (int channel = own_channel; has_query && channel < width; channel += Vectors * stride) {
        softmax all = read(from, query, channel, stride, width);
        head = {{all.maximum, all.sum}};
        if (is_final) {
          write_output(all, query, channel, stride);
          continue;
        }
#pragma unroll
        for (int i = 0; i < Vectors; ++i) {
          if (channel + i * stride < width) store_vector(target.values(query) + channel + i * stride, all.values[i]);
        }
      }
      if (is_final) continue;
      __syncthreads();
      if (has_query && own_channel == 0) store_vector(target.maximum_and_sum(query), head);
    }
  }

  [[nodiscard]] __device__ static softmax read(const sources& from, int query, int channel, int stride,
                                               int width) noexcept {
    softmax all;
#pragma unroll 1
    for (int first = 0; first < from.count; first += Depth) {
      vector<float, 2> heads[Depth];
      floats values[Depth][Vectors]{};
      float maximum = all.maximum;
#pragma unroll
      for (int k = 0; k < Depth; ++k) {
        const partial_softmaxes partial = from[first + k];
        const bool exists = first + k < from.count;
        heads[k] = exists ? load_vector<2>(partial.maximum_and_sum(query)) : vector<float, 2>{{initial_maximum, 0}};
#pragma unroll
        for (int i = 0; i < Vectors; ++i) {
          if (exists && channel + i * stride < width)
            values[k][i] = load_vector<4>(partial.values(query) + channel + i * stride);
        }
      }
#pragma unroll
      for (const auto& head : heads) maximum = ::fmaxf(maximum, head.at[0]);
      const float correction = fast_exp2(all.maximum - maximum);
      all.maximum = maximum;
      all.sum *= correction;
#pragma unroll
      for (int i = 0; i < 4 * Vectors; ++i) all.values[i / 4].at[i % 4] *= correction;
#pragma unroll
      for (int k = 0; k < Depth; ++k) {
        const float weight = fast_exp2(heads[k].at[0] - maximum);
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
