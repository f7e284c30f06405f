#pragma once

// Accumulator fragments of tensor-core products, in a warp's registers. `query_major` and `key_major` are both indexed
// by the calling lane's own queries and columns, where a column is a key or a channel.

#include "kvcache/cuda/detail/kernel/threads.cuh"

namespace kvcache::detail::cuda {

// In a 16 × 8 result, a lane holds two adjacent elements of row r, and the same two of row r + 8.
[[nodiscard]] __device__ inline int fragment_row() noexcept { return lane_index() / 4; }
[[nodiscard]] __device__ inline int fragment_column() noexcept { return lane_index() % 4 * 2; }

/// Reduces over the lanes whose numbers differ only in the bits from `Lowest` to `Highest`. Each lane gets the result.
template <int Lowest, int Highest, class Operation>
[[nodiscard]] __device__ float reduce_across(float value, Operation operation) noexcept {
#pragma unroll
  for (int bit = Lowest; bit <= Highest; bit *= 2) value = operation(value, __shfl_xor_sync(all_lanes, value, bit));
  return value;
}

/// 16 × `Tiles` queries, down the rows of the results.
template <int Tiles, int Columns>
struct query_major {
  static constexpr int lane_queries = 2 * Tiles;
  static constexpr int lane_columns = Columns / 4;

  float fragments[Tiles][Columns / 8][4]{};

  __device__ float& operator()(int query, int column) noexcept {
    return fragments[query / 2][column / 2][query % 2 * 2 + column % 2];
  }
  [[nodiscard]] __device__ static int query_of(int query) noexcept { return 8 * query + fragment_row(); }
  [[nodiscard]] __device__ static int column_of(int column) noexcept {
    return column / 2 * 8 + fragment_column() + column % 2;
  }

  /// Reduces over the lanes that share a query. `is_first` is true in exactly one of those lanes.
  template <class Operation>
  [[nodiscard]] __device__ static float reduce(float value, Operation operation) noexcept {
    return reduce_across<1, 2>(value, operation);
  }
  [[nodiscard]] __device__ static bool is_first() noexcept { return fragment_column() == 0; }
};

/// 8 queries, across the columns of the results. A decoding group seldom has more, and this takes half the products
/// that `query_major` would.
template <int Columns>
struct key_major {
  static constexpr int lane_queries = 2;
  static constexpr int lane_columns = Columns / 8;

  float fragments[Columns / 16][4]{};

  __device__ float& operator()(int query, int column) noexcept { return fragments[column / 2][column % 2 * 2 + query]; }
  [[nodiscard]] __device__ static int query_of(int query) noexcept { return fragment_column() + query; }
  [[nodiscard]] __device__ static int column_of(int column) noexcept { return 8 * column + fragment_row(); }

  template <class Operation>
  [[nodiscard]] __device__ static float reduce(float value, Operation operation) noexcept {
    return reduce_across<4, 16>(value, operation);
  }
  [[nodiscard]] __device__ static bool is_first() noexcept { return fragment_row() == 0; }
};

/// Calls `visit(element, query, column)` for each of the calling lane's elements.
template <class Matrix, class Visit>
__device__ void for_each(Matrix& matrix, Visit visit) noexcept {
#pragma unroll
  for (int query = 0; query < Matrix::lane_queries; ++query) {
#pragma unroll
    for (int column = 0; column < Matrix::lane_columns; ++column) visit(matrix(query, column), query, column);
  }
}

}  // namespace kvcache::detail::cuda
