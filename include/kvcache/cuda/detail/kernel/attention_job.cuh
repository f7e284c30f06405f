#pragma once

#include <cstdint>

#include "kvcache/core/array_ref.hpp"
#include "kvcache/cuda/detail/kernel/mass_bins.cuh"
#include "kvcache/cuda/detail/kernel/threads.cuh"
#include "kvcache/cuda/detail/kernel/workspace.cuh"
#include "kvcache/view/attend_options.hpp"
#include "kvcache/view/detail/selection.hpp"

namespace kvcache::detail::cuda {

/// A *subtile* is 16 consecutive keys, which is what one tensor-core product takes. It lies in one cache block, unless
/// the table lists cells. A *step* is the subtiles that a kernel handles in one iteration of its loop over the keys.
inline constexpr int subtile_keys = 16;

/// What a kernel can do beyond causality, windows and sinks. Each level includes the one before, and costs registers.
enum class features : std::uint8_t {
  plain,
  bias,   ///< A mask, ALiBi, chunks, mask positions and trees of drafts.
  lists,  ///< Chosen keys.
};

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

enum class row_filter : std::uint8_t { all, with_tree, without_tree };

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
  row_filter filter = row_filter::all;

  /// With lists: a subtile is any 16 listed keys. Otherwise it is 16 adjacent positions, with those of one run present.
  bool scatters = false;
  int run_subtiles = 0;  ///< The most subtiles that one run touches.

  /// With selective reading, the most runs in a row, and else 0. A launch with lists then takes the tokens that read
  /// selectively, and one without takes the others.
  int max_runs = 0;
  position_range wave{0, INT32_MAX};         ///< The tokens of the batch that have lists.
  const std::int32_t* list_sizes = nullptr;  ///< [token of the wave], or null if all lists are full

  [[nodiscard]] KVCACHE_HOST_DEVICE bool has_lists() const noexcept { return !arguments.chosen.empty(); }
  [[nodiscard]] __device__ bool has_tree(const batch_row& row) const noexcept {
    return arguments.causality.drafts(row) != 0;
  }
  [[nodiscard]] __device__ bool is_scattered(const batch_row& row) const noexcept { return scatters && !has_tree(row); }
  /// How many key numbers each index of a list has.
  [[nodiscard]] __device__ int run_keys(const batch_row& row) const noexcept {
    return is_scattered(row) ? arguments.chosen.run_tokens : run_subtiles * subtile_keys;
  }

  [[nodiscard]] __device__ const std::int32_t* list_of(std::int64_t token, int kv_head) const noexcept {
    return arguments.chosen.of(token - wave.begin, kv_head);
  }
  [[nodiscard]] __device__ int list_size(std::int64_t token) const noexcept {
    return list_sizes == nullptr ? arguments.chosen.count : list_sizes[token - wave.begin];
  }

  /// How many of a good row's first tokens read in full, under selective reading.
  [[nodiscard]] __device__ std::int32_t full_tokens(const batch_row& row) const noexcept {
    if (max_runs == 0 || !is_selective(row, arguments.causality)) return row.tokens;
    return greater(row.tokens - (row.length - greater(row.selective_from, 0)), 0);
  }

  /// The tokens of a good row that this launch takes.
  [[nodiscard]] __device__ position_range tokens_of(const batch_row& row, bool is_listed) const noexcept {
    if (filter != row_filter::all && has_tree(row) != (filter == row_filter::with_tree)) return {};
    const std::int32_t full = full_tokens(row);
    if (!is_listed) return {0, min_tokens <= full && full <= max_tokens ? full : 0};
    return intersect({max_runs == 0 ? 0 : full, row.tokens},
                     {wave.begin - row.first_token, wave.end - row.first_token});
  }

  [[nodiscard]] __device__ fault fault_in(const batch_row& row) const noexcept {
    const auto within = [](std::int64_t value, std::int64_t limit) { return 0 <= value && value <= limit; };
    const auto [sinks, recent] = row.retention;
    if (!within(row.tokens, longest_sequence) || !within(row.length, longest_sequence) ||
        !within(row.first_token, tokens - row.tokens) || !within(row.table_row, table_rows - 1) ||
        !within(recent, longest_sequence) || !within(sinks, recent != 0 ? longest_sequence - recent : 0) ||
        !within(row.tree.count, max_tree_drafts) || !arguments.causality.tree_fits(row))
      return fault::bad_row;
    if (max_runs != 0 && row.length > max_runs * summary_tokens && is_selective(row, arguments.causality))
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
  /// The same for a call that needs only `features::plain`, in fewer registers.
  [[nodiscard]] __device__ position_range plainly_visible_to(const query_tile& tile, int query,
                                                             key_part part) const noexcept {
    const std::int32_t last = own_position(tile, query);
    return visible_part(part, last, last, {span.window}, tile.row.retention, staged_block);
  }
  /// Keys that all of a tile's queries see, unless a mask hides them. No draft of a tree is among them.
  template <features Features>
  [[nodiscard]] __device__ position_range visible_to_all(const query_tile& tile, key_part part) const noexcept {
    const int last = tile.queries - 1;
    if constexpr (Features == features::plain) {
      return {plainly_visible_to(tile, last, part).begin, plainly_visible_to(tile, 0, part).end};
    } else {
      const causal_rule& rule = arguments.causality;
      const position_range latest =
          visible_part(part, own_position(tile, last), rule.mask_position(tile.row, token_of(tile, last)), span,
                       tile.row.retention, staged_block);
      return {latest.begin, lesser(visible_to(tile, 0, part).end, tile.row.length - rule.drafts(tile.row))};
    }
  }
  [[nodiscard]] __device__ std::int32_t own_position(const query_tile& tile, int query) const noexcept {
    return arguments.causality.is_causal ? tile.row.cache_position(token_of(tile, query)) : tile.row.length - 1;
  }
  [[nodiscard]] __device__ tree_path path_of(const query_tile& tile, int query) const noexcept {
    return arguments.causality.path(tile.row, token_of(tile, query));
  }
  [[nodiscard]] bool may_have_trees() const noexcept {
    return arguments.causality.is_causal && !arguments.causality.ancestors.empty() &&
           filter != row_filter::without_tree;
  }
  /// Whether the call needs `features::bias`.
  [[nodiscard]] bool needs_bias_kernel() const noexcept {
    return !arguments.bias.empty() || span.chunk != 0 || arguments.causality.mask_positions != nullptr ||
           may_have_trees();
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

/// The good row in which a token of the batch has a list, or null. All the block's threads must call this, once.
[[nodiscard]] __device__ inline const batch_row* row_of(const attention_job& job, std::int64_t token) noexcept {
  __shared__ int found;
  if (thread_index() == 0) found = -1;
  __syncthreads();
#pragma unroll 1
  for (int index = thread_index(); index < job.rows.size(); index += static_cast<int>(blockDim.x)) {
    const batch_row& row = job.rows[index];
    const std::int64_t in_row = token - row.first_token;
    if (0 <= in_row && in_row < row.tokens && job.fault_in(row) == fault::none &&
        job.tokens_of(row, true).contains(static_cast<std::int32_t>(in_row)))
      atomicMax(&found, index);
  }
  __syncthreads();
  return found < 0 ? nullptr : &job.rows[found];
}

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
