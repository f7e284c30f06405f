#pragma once

#include <cstdint>

#include "kvcache/core/step_plan.hpp"
#include "kvcache/cuda/checks.cuh"

namespace kvcache::detail::cuda {

/// Queries of one sequence that read each key together. The queries of a KV head are numbered
/// token × group size + place in the group.
struct query_tile {
  batch_row row;
  int first_token;  ///< In the row.
  int first_query;  ///< In that token's group.
  int queries;
  bool reports_mass;
  position_range keys[4];  ///< [key_part]: the key numbers of all that any of them sees
};

/// A tile that one thread block began and the next ones continue.
struct split_tile {
  int tile;
  int kv_head;
  int pieces;  ///< 0 if the thread block left no tile unfinished.
};

/// The device memory that `attend` works in. Its size depends on the GPU alone.
struct workspace {
  static constexpr int most_rows = 1 << 16;
  // For each multiprocessor.
  static constexpr int tiles_each = 256;
  static constexpr int blocks_each = 16;
  static constexpr int floats_each = 72 << 10;

  int multiprocessors;
  std::int64_t* row_ends;   ///< [row]: the tiles of the rows up to this one
  query_tile* tiles;        ///< A batch with more than fit is attended in several rounds.
  std::int64_t* cost_ends;  ///< [tile]: the cost of the tiles up to this one
  int* tile_count;
  split_tile* splits;  ///< [thread block]
  float* partials;
  volatile fault* found;

  [[nodiscard]] KVCACHE_HOST_DEVICE int most_tiles() const noexcept { return multiprocessors * tiles_each; }
  [[nodiscard]] int most_blocks() const noexcept { return multiprocessors * blocks_each; }
  [[nodiscard]] std::int64_t partial_floats() const noexcept { return std::int64_t{multiprocessors} * floats_each; }
};

}  // namespace kvcache::detail::cuda
