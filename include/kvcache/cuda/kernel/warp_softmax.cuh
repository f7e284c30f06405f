#pragma once

#include <cstdint>

#include "kvcache/cuda/kernel/operands.cuh"
#include "kvcache/cuda/kernel/threads.cuh"
#include "kvcache/view/attend_options.hpp"

namespace kvcache::detail::cuda {

// In a tensor core's result, a lane holds two adjacent columns of one row, and the same of the row 8 on.
// The four lanes of a *quad* share their rows.
[[nodiscard]] __device__ inline int quad_index() noexcept { return lane_index() / 4; }
[[nodiscard]] __device__ inline int first_column() noexcept { return lane_index() % 4 * 2; }

template <class Operation>
[[nodiscard]] __device__ float reduce_quad(float value, Operation operation) noexcept {
  value = operation(value, __shfl_xor_sync(all_lanes, value, 1));
  return operation(value, __shfl_xor_sync(all_lanes, value, 2));
}

/// 16 × `Tiles` rows of 8 × `Groups` floats, in a warp's registers.
template <int Tiles, int Groups>
struct warp_matrix {
  static constexpr int lane_rows = 2 * Tiles;
  static constexpr int lane_columns = 2 * Groups;

  float fragments[Tiles][Groups][4]{};

  /// One of the calling lane's elements, and its column in the whole.
  __device__ float& operator()(int row, int column) noexcept {
    return fragments[row / 2][column / 2][row % 2 * 2 + column % 2];
  }
  [[nodiscard]] __device__ static int column_of(int column) noexcept {
    return column / 2 * 8 + first_column() + column % 2;
  }
};

/// The running softmax of a warp's queries, and their weighted values.
template <tensor_core_format Format, int Width, int Tiles>
class warp_softmax {
  using operand = operands<Format>;
  using values_type = warp_matrix<Tiles, Width / 8>;

 public:
  static constexpr int lane_rows = values_type::lane_rows;
  static constexpr int lane_columns = values_type::lane_columns;

  __device__ warp_softmax() noexcept {
#pragma unroll
    for (float& maximum : maximum_) maximum = initial_maximum;
  }

  /// Takes in one step: its masked logits, which it overwrites, and its values in shared memory.
  template <int Groups, class Plane>
  __device__ void add_step(warp_matrix<Tiles, Groups>& logits, Plane& values) noexcept {
    weigh(logits, values);
#pragma unroll
    for (int strip = 0; strip < Groups / 2; ++strip) accumulate(logits, values, strip);
  }

  [[nodiscard]] __device__ float maximum(int row) const noexcept { return maximum_[row]; }
  /// The whole warp must call it.
  [[nodiscard]] __device__ float sum(int row) const noexcept { return reduce_quad(sum_[row], add()); }
  [[nodiscard]] __device__ float value(int row, int column) noexcept {
    return scaled_format<Format> ? values_(row, column) / headroom * unit_ : values_(row, column);
  }
  [[nodiscard]] __device__ static int channel_of(int column) noexcept {
    return operand::template channel<Width>(column / 4, column / 2 % 2, first_column() + column % 2);
  }

 private:
  // A value's scale goes into its weight, which is then rounded to 16 bits. So that small scales do not
  // underflow, they count in units of the largest so far, which is put near the top of the range.
  static constexpr float headroom = 0x1p15F;

  template <int Groups, class Plane>
  __device__ void weigh(warp_matrix<Tiles, Groups>& logits, const Plane& values) noexcept {
    const float old_unit = unit_;
    if constexpr (scaled_format<Format>) {
#pragma unroll
      for (int key = 0; key < 2 * Groups; ++key) unit_ = ::fmaxf(unit_, ::fabsf(values.scale(logits.column_of(key))));
      unit_ = reduce_quad(unit_, take_greater());
    }
    const float per_unit = scaled_format<Format> ? __fdividef(1, unit_) : 1;

#pragma unroll
    for (int row = 0; row < lane_rows; ++row) {
      float maximum = maximum_[row];
#pragma unroll
      for (int key = 0; key < 2 * Groups; ++key) maximum = ::fmaxf(maximum, logits(row, key));
      maximum = reduce_quad(maximum, take_greater());
      float correction = fast_exp2(maximum_[row] - maximum);
      maximum_[row] = maximum;
      sum_[row] *= correction;
#pragma unroll
      for (int key = 0; key < 2 * Groups; ++key) {
        float& weight = logits(row, key);
        weight = fast_exp2(weight - maximum);
        sum_[row] += weight;
        // A masked key's scale may be NaN.
        if (scaled_format<Format> && weight > 0) weight *= values.scale(logits.column_of(key)) * (per_unit * headroom);
      }
      if constexpr (scaled_format<Format>) correction *= old_unit == unit_ ? 1 : old_unit * per_unit;
#pragma unroll
      for (int column = 0; column < lane_columns; ++column) values_(row, column) *= correction;
    }
  }

  template <int Groups, class Plane>
  __device__ void accumulate(const warp_matrix<Tiles, Groups>& weights, Plane& values, int strip) noexcept {
    std::uint32_t packed[Tiles][4];
#pragma unroll
    for (int i = 0; i < 4 * Tiles; ++i) {
      const float (&four)[4] = weights.fragments[i / 4][2 * strip + i / 2 % 2];
      packed[i / 4][i % 4] = pack<typename operand::type>(four[i % 2 * 2], four[i % 2 * 2 + 1]);
    }
#pragma unroll
    for (int chunks = 0; chunks < Plane::chunk_pairs; ++chunks) {
      std::uint32_t words[4];
      values.template load<true>(words, strip, chunks);
#pragma unroll
      for (int group = 0; group < 2 * operand::packing; ++group) {
        const std::uint32_t low = operand::pair(words[group % 2 * 2], group / 2);
        const std::uint32_t high = operand::pair(words[group % 2 * 2 + 1], group / 2);
#pragma unroll
        for (int tile = 0; tile < Tiles; ++tile) {
          multiply_add<typename operand::type>(values_.fragments[tile][2 * operand::packing * chunks + group],
                                               packed[tile], low, high);
        }
      }
    }
  }

  values_type values_;
  float maximum_[lane_rows];
  float sum_[lane_rows]{};  // over this lane's keys
  float unit_ = 1e-30F;
};

}  // namespace kvcache::detail::cuda
