#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/step_plan.hpp"
#include "kvcache/cpu/detail/kernel/key_list.hpp"
#include "kvcache/view/batch_view.hpp"
#include "kvcache/view/detail/causal_rule.hpp"

namespace kvcache::detail::cpu {

inline constexpr int widest_vector = 16;  // floats
inline constexpr int max_item_queries = 96;
/// Up to this many queries read a tile in place, as fast as memory allows. More queries share a copy converted to
/// floats.
inline constexpr int max_direct_queries = 8;

/// How many of the runs that start at multiples of `size` the range touches.
[[nodiscard]] inline int runs_in(position_range range, int size) noexcept {
  return range.empty() ? 0 : (range.end - 1) / size - range.begin / size + 1;
}

struct attention_shape {
  int kv_heads;
  int group_size;  ///< Query heads for each KV head.
  int key_size;
  int value_size;
  attention_span span;
  int block_size;
  int staged_block;
  bool reports_mass;
  bool is_token_major = false;
  causal_rule causality{};
  bool has_bias = false;
  bool has_chosen_keys = false;
  bool has_summaries = false;

  /// The keys of one part that a query sees. They are positions, or key numbers if the row has holes, which keeps its
  /// tiles full.
  template <class Table>
  [[nodiscard]] position_range visible(const Table& table, const batch_row& row, std::int64_t query,
                                       key_part part) const noexcept {
    const position_range keys =
        causality.visible(row, static_cast<std::int32_t>(query / group_size), part, span, staged_block);
    return row.has_holes ? key_numbers(table, row.table_row, keys, block_size) : keys;
  }

  /// For attention mass, weights are summed over bins of this many keys. A bin lies in one block.
  [[nodiscard]] int bin_size() const noexcept { return lesser(block_size & -block_size, subtile_tokens); }
  [[nodiscard]] int bins_in(position_range range) const noexcept {
    return runs_in(range, tile_tokens) * (tile_tokens / bin_size());
  }

  /// A query's bins are stored part after part. The bin of a key in `part` is this shift + key ÷ bin size.
  [[nodiscard]] int bin_shift(const std::array<position_range, 4>& keys, key_part part) const noexcept {
    const auto index = static_cast<std::size_t>(part);
    int shift = -(keys[index].begin - keys[index].begin % tile_tokens) / bin_size();
    for (std::size_t earlier = 0; earlier < index; ++earlier) shift += bins_in(keys[earlier]);
    return shift;
  }

  [[nodiscard]] int key_stride() const noexcept { return round_up(key_size, widest_vector); }
  [[nodiscard]] int value_stride() const noexcept { return round_up(value_size, widest_vector); }

  // One query's running softmax: the weighted values, a vector of partial sums of the weights, and
  // the largest logit in every lane of another.
  [[nodiscard]] int sum_offset() const noexcept { return value_stride(); }
  [[nodiscard]] int maximum_offset() const noexcept { return value_stride() + widest_vector; }
  [[nodiscard]] int state_stride() const noexcept { return value_stride() + 2 * widest_vector; }
};

[[nodiscard]] inline int segments_in(position_range range) noexcept { return runs_in(range, segment_tokens); }

/// The softmaxes of a row's queries over a prefix that it shares: [head][query][state_stride].
struct carried_states {
  float* totals = nullptr;  ///< Over the prefix's whole segments.
  float* open = nullptr;    ///< Over the rest of the prefix, which ends inside a segment.
  std::int64_t head_stride = 0;

  [[nodiscard]] carried_states moved(std::int64_t floats) const noexcept {
    return totals == nullptr ? *this : carried_states{totals + floats, open + floats, head_stride};
  }
  [[nodiscard]] carried_states of_head(int head) const noexcept { return moved(head * head_stride); }
};

/// A query of one of the rows that share a prefix.
struct sharing_query {
  std::int32_t token;  ///< In the batch.
  int place;           ///< Among the query heads of its KV head.
  carried_states carried;
};

struct query_place {
  std::int64_t token;
  int head;
};

/// Some queries of one sequence that read each key together, in each of a few adjacent KV heads. A KV head's queries
/// are numbered token × group size + place in the group.
struct work_item {
  batch_row row;
  int first_head = 0;
  int heads = 0;
  std::int64_t first_query = 0;
  int queries = 0;                       ///< In each head.
  std::array<position_range, 4> keys{};  ///< [key_part]: the keys that any of the queries sees

  const sharing_query* sharers = nullptr;  ///< If the keys are a shared prefix: the queries, which are of several rows.
  carried_states carried{};                ///< If the keys follow a shared prefix: the softmaxes over it.

  key_list list{};  ///< If it is given, the queries are of one token, and `keys` are its key numbers.

  // If several tasks share the item, their softmaxes wait at `first_partial` to be merged: [segment][head][query].
  int tasks = 1;
  std::int64_t first_partial = 0;

  // The last `observed` queries report attention mass. Each leaves the sum of every bin's weights, and then the maxima
  // that the sums are relative to: [head][observed query][sum or maximum][bin].
  int observed = 0;
  int bins = 0;
  std::int64_t first_bin = 0;

  /// If not, the queries are of one row and see parts of `keys`.
  [[nodiscard]] bool sees_all_keys() const noexcept { return sharers != nullptr || list.is_given(); }
  [[nodiscard]] int states() const noexcept { return heads * queries; }
  /// The segments of all parts of the keys. They are numbered part after part.
  [[nodiscard]] int segments() const noexcept {
    int count = 0;
    for (const position_range part : keys) count += segments_in(part);
    return count;
  }
  /// The segments that this item completes. A shared prefix may end inside a segment, which each row then completes.
  [[nodiscard]] int closed_segments() const noexcept {
    return sharers == nullptr ? segments() : keys[static_cast<std::size_t>(key_part::recent)].end / segment_tokens;
  }
  [[nodiscard]] query_place place_of(int head_index, int query, int group_size) const noexcept {
    const std::int64_t number = first_query + query;
    const int first = (first_head + head_index) * group_size;
    if (sharers != nullptr) return {sharers[number].token, first + sharers[number].place};
    return {row.first_token + number / group_size, first + static_cast<int>(number % group_size)};
  }
  [[nodiscard]] std::int64_t cost() const noexcept {
    std::int64_t tokens = tile_tokens;
    for (const position_range part : keys) tokens += part.empty() ? 0 : part.end - part.begin;
    return tokens * heads * (queries + 4);  // reading a key costs about 4 queries' arithmetic
  }
};

}  // namespace kvcache::detail::cpu
