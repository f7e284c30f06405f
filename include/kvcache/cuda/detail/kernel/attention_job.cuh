#pragma once

#include <cstdint>

#include "kvcache/core/array_ref.hpp"
#include "kvcache/cuda/detail/kernel/mass_bins.cuh"
#include "kvcache/cuda/detail/kernel/threads.cuh"
#include "kvcache/cuda/detail/kernel/workspace.cuh"
#include "kvcache/view/attend_options.hpp"

namespace kvcache::detail::cuda {

/// A *subtile* is 16 consecutive keys, which is what one tensor-core product takes. It lies in one cache block, unless
/// the table lists cells. A *step* is the subtiles that a kernel handles in one iteration of its loop over the keys.
inline constexpr int subtile_keys = 16;

/// A token of the batch's tensors, and one of its query heads.
struct query_place {
  std::int64_t token;
  int head;
};

/// Queries of one sequence that read each key together. The queries of a group are numbered
/// token × group size + place in the group.
struct query_tile {
  batch_row row;
  int group;
  int kv_head;
  int first_token;  ///< In the row.
  int first_query;  ///< In that token's group.
  int queries;
};

/// One launch of an attention kernel.
struct attention_job {
  attend_arguments arguments;
  workspace work;
  mass_bins bins;

  array_ref<const batch_row> rows;
  std::int64_t tokens;  ///< The tokens that every tensor has room for.
  int table_rows;
  bool has_sink_queries;
  bool is_aligned;  ///< The tensors can be read and written in vectors.

  int query_heads;
  int kv_heads;
  int value_size;
  attention_span span;
  int staged_block;

  /// The query heads of a KV head are one *group*, or several if they would not fit in a tile.
  int groups = 0;
  int group_size = 0;
  int tile_queries = 0;
  /// The kernel takes the rows whose tokens are in this range.
  int min_tokens = 1;
  int max_tokens = INT32_MAX;

  [[nodiscard]] __device__ fault fault_in(const batch_row& row) const noexcept {
    const auto within = [](std::int64_t value, std::int64_t limit) { return 0 <= value && value <= limit; };
    const auto [sinks, recent] = row.retention;
    if (!within(row.tokens, longest_sequence) || !within(row.length, longest_sequence) ||
        !within(row.first_token, tokens - row.tokens) || !within(row.table_row, table_rows - 1) ||
        !within(recent, longest_sequence) || !within(sinks, recent != 0 ? longest_sequence - recent : 0))
      return fault::bad_row;
    if (!bins.mass.empty() && !mass_fits(row, bins.mass.size)) return fault::bad_mass;
    if (arguments.bias.has_mask() && row.length > arguments.bias.mask_keys) return fault::short_mask;
    return sinks > 0 && row.length > sinks + recent && !has_sink_queries ? fault::no_sink_queries : fault::none;
  }

  /// The index, within its row, of the token that a tile's query belongs to.
  [[nodiscard]] __device__ int token_of(const query_tile& tile, int query) const noexcept {
    return tile.first_token + static_cast<int>(static_cast<unsigned>(tile.first_query + query) / group_size);
  }
  [[nodiscard]] __device__ query_place place_of(const query_tile& tile, int query) const noexcept {
    const int token = token_of(tile, query);
    return {tile.row.first_token + token,
            (tile.group - (token - tile.first_token)) * group_size + tile.first_query + query};
  }
  [[nodiscard]] __device__ position_range visible_to(const query_tile& tile, int query, key_part part) const noexcept {
    return arguments.causality.visible(tile.row, token_of(tile, query), part, span, staged_block);
  }
  /// The same for a call without chunks or mask positions, in fewer registers.
  [[nodiscard]] __device__ position_range plainly_visible_to(const query_tile& tile, int query,
                                                             key_part part) const noexcept {
    const std::int32_t last = arguments.causality.origin(tile.row, token_of(tile, query));
    return visible_part(part, last, last, {span.window}, tile.row.retention, staged_block);
  }
  /// Whether the call needs a kernel whose tuning `takes_bias`.
  [[nodiscard]] bool needs_bias_kernel() const noexcept {
    return !arguments.bias.empty() || span.chunk != 0 || arguments.causality.mask_positions != nullptr;
  }
  [[nodiscard]] __device__ const auto& queries_for(key_part part) const noexcept {
    return is_sinks(part) ? arguments.sink_queries : arguments.queries;
  }

  /// Where a query's bins of attention mass start, or −1 if it reports no mass.
  [[nodiscard]] __device__ std::int64_t first_bin(const query_tile& tile, query_place place) const noexcept {
    return bins.first_of(tile.row, static_cast<int>(place.token - tile.row.first_token), place.head);
  }

  /// Closes a query's softmax, and returns the factor for its weighted values. Of the threads that share the query,
  /// exactly one passes `is_first`, and stores the log-sum-exp.
  [[nodiscard]] __device__ float finish(const query_tile& tile, query_place place, float maximum, float sum,
                                        bool is_first) const noexcept {
    const softmax_end end = end_softmax(arguments, place.head, maximum, sum);
    if (!is_first) return end.factor;
    if (arguments.log_sum_exp != nullptr)
      arguments.log_sum_exp[place.token * query_heads + place.head] = end.log_sum_exp;
    if (const std::int64_t first = first_bin(tile, place); first >= 0)
      bins.denominator(first) = end.log_sum_exp * log2_e;
    return end.factor;
  }
};

/// Where a key is stored, and its position. The later keys of its block follow it.
struct key_run {
  token_place place;  ///< Not held if the table's entry is bad, or is a negative cell.
  std::int32_t position;
};

template <class Layer>
[[nodiscard]] __device__ key_run locate(const Layer& layer, const attention_job& job, std::int32_t table_row, int key,
                                        bool is_staged) noexcept {
  const table_entry entry = layer.table.entry(table_row, key / layer.block_size);
  const int offset = key % layer.block_size;
  key_run run{{entry.block, offset}, entry.first_position + offset};
  if (is_staged) run.place.staged = layer.staged_block(table_row, run.position);
  if (layer.has(entry.block) && (!is_staged || layer.has(run.place.staged))) return run;
  if constexpr (lists_cells<decltype(Layer::table)>) {
    if (run.place.is_held()) *job.work.found = fault::bad_cell;
  } else {
    *job.work.found = fault::missing_key;
  }
  return {};
}

}  // namespace kvcache::detail::cuda
