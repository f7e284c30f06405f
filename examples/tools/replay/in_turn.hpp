#pragma once

// Replays a trace one request at a time, keeping only the full blocks of prompts.

#include <cstddef>
#include <string>

#include "replay/hosted_model.hpp"
#include "replay/trace.hpp"

namespace replay {

struct pool_choice {
  std::string eviction;  ///< A reclaim order, or `optimum`.
  std::size_t blocks;    ///< Each holds its tokens in all the model's layers.
  int block_size;
  const hosted_model& model;
  std::size_t checkpoint_spacing = 0;
};

/// Reused prompt tokens ÷ all prompt tokens. Of a request that is larger than the pool, only the start is run.
[[nodiscard]] double hit_rate(const trace& requests, const pool_choice& pool);

/// The fewest blocks, to 1%, with which `lru` reaches a hit rate.
[[nodiscard]] std::size_t blocks_for_lru(const trace& requests, pool_choice pool, double wanted);

}  // namespace replay
