#pragma once

// Replays a trace on a simulated clock, with continuous batching, chunked prefill and preemption.

#include "replay/in_turn.hpp"

namespace replay {

/// A step takes the longer of reading the weights and every row's keys and values, and of its arithmetic. The
/// defaults are Llama 3 70B with 8-bit weights and an f16 cache, on H200s that divide the work perfectly.
struct cost_model {
  int gpus = 1;
  double parameters = 70e9;             ///< Each takes a byte, and two operations a token.
  double token_bytes = 327'680;         ///< Of keys and values.
  double pair_operations = 2'621'440;   ///< For one query and one key: 4 × 128 channels × 64 heads × 80 layers.
  double bytes_per_second = 3.8e12;     ///< 80% of a GPU's 4.8 TB/s.
  double operations_per_second = 5e14;  ///< Half of its dense 16-bit peak.
  int step_tokens = 8192;
  int max_sequences = 1024;
};

struct timed_result {
  double hit_rate = 0;
  double median_ttft_ms = 0;
  double p99_ttft_ms = 0;
  double tokens_per_second = 0;  ///< Of answers.
  double concurrency = 0;        ///< The mean of the live sequences, while there are any.
  double wasted_share = 0;       ///< Of the memory in use, over time.
  std::size_t preemptions = 0;
};

/// If `reserved_length` is not 0, each sequence takes that many tokens from its start, as in an unpaged engine.
[[nodiscard]] timed_result run_timed(const trace& requests, const pool_choice& pool, const cost_model& costs,
                                     int reserved_length);

}  // namespace replay
