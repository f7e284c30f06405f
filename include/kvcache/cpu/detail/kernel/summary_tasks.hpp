#pragma once

#include <cstddef>
#include <cstdint>

#include "kvcache/cpu/detail/kernel/work_item.hpp"
#include "kvcache/view/attend_options.hpp"
#include "kvcache/view/detail/selection.hpp"

// What an instruction set is handed to do for selective reading. Scores are in base 2, as logits are.

namespace kvcache::detail::cpu {

/// The most runs in one `scoring_task`.
inline constexpr int scoring_runs = 256;

/// The query heads that are scored at once.
inline constexpr int scoring_rows = 4;

/// What follows a query's channels in scratch memory. Its product with some codes is their sum × `scale` + `bias`.
struct scoring_query {
  float length;
  float scale = 1;
  float bias = 0;
};

/// Scoring some adjacent runs, for all query heads of one token.
struct scoring_task {
  const attend_arguments& arguments;
  const attention_shape& shape;
  std::int64_t token;  ///< In the batch.

  /// Each run's summary in KV head 0. The last is repeated, up to a multiple of `widest_vector`.
  array_ref<const std::byte* const> summaries;
  std::int64_t head_bytes;  ///< From a run's summary in one KV head to that in the next.

  float* scores;  ///< [query head][run]
  std::int64_t score_stride;
  float* queries;  ///< Scratch: [query head][key_stride + widest_vector]
};

/// Choosing the runs that one token reads in one KV head.
struct choosing_task {
  run_selection selection;
  std::int32_t position;
  int group_size;
  const float* slopes;  ///< [query head of the group], or null
  float* scores;        ///< [query head of the group][run], which the task overwrites
  std::int64_t score_stride;
};

struct summary_kernels {
  void (*score)(const scoring_task& task) noexcept;
  /// Writes the runs in order, and returns their number.
  int (*choose)(const choosing_task& task, std::int32_t* runs) noexcept;
};

}  // namespace kvcache::detail::cpu
