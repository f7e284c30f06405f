#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "kvcache/core/array_ref.hpp"
#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/cpu/detail/kernel/work_item.hpp"
#include "kvcache/cpu/detail/page_buffer.hpp"
#include "kvcache/view/detail/selection.hpp"

namespace kvcache::detail::cpu {

/// Finds the rows of a batch that begin with the same blocks, so that their queries can read those blocks together. It
/// looks only at the block table, so it works with an engine's own tables too.
class shared_prefixes {
 public:
  struct prefix {
    batch_row row;  ///< Any one of the rows that share the prefix.
    std::int32_t tokens;
    std::size_t first_query;
    std::size_t queries;
  };

  /// A row's shared prefix, and its softmaxes over that prefix. `tokens` is 0 if the row shares none.
  struct share {
    std::int32_t tokens = 0;
    carried_states carried{};
  };

  template <class Table>
  void find(const attention_shape& shape, const Table& table, array_ref<const batch_row> rows) {
    list_candidates(shape, table, rows);
    // Rows with the same start become neighbours.
    const auto block = [&](const candidate& row, std::int32_t index) {
      return table.entry(row.table_row, index).block;
    };
    const auto common_blocks = [&](const candidate& a, const candidate& b) {
      const std::int32_t max_blocks = ceil_div(lesser(a.max_tokens, b.max_tokens), shape.block_size);
      std::int32_t count = 0;
      while (count < max_blocks && block(a, count) == block(b, count)) ++count;
      return count;
    };
    const auto blocks_of = [&](const candidate& row) { return ceil_div(row.max_tokens, shape.block_size); };
    const auto is_before = [&](const candidate& a, const candidate& b) {
      const std::int32_t common = common_blocks(a, b);
      if (common == blocks_of(a) || common == blocks_of(b)) return a.max_tokens < b.max_tokens;
      return block(a, common) < block(b, common);
    };
    std::sort(candidates_.begin(), candidates_.end(), is_before);

    for (std::size_t index = 1; index < candidates_.size(); ++index) {
      candidate& row = candidates_[index];
      const candidate& last = candidates_[index - 1];
      const std::int32_t common = common_blocks(last, row) * shape.block_size;
      row.common_tokens = lesser(lesser(common - common % tile_tokens, last.max_tokens), row.max_tokens);
    }
    choose_groups();
    list_queries(shape, rows);
  }

  [[nodiscard]] array_ref<const prefix> prefixes() const noexcept { return prefixes_; }
  [[nodiscard]] const sharing_query* queries_of(const prefix& shared) const noexcept {
    return &queries_[shared.first_query];
  }
  [[nodiscard]] share share_of(std::int64_t row) const noexcept {
    return prefixes_.empty() ? share{} : shares_[static_cast<std::size_t>(row)];
  }

 private:
  static constexpr std::int32_t min_tokens = 2 * tile_tokens;
  /// A row with more queries than this is bound by arithmetic, and would gain nothing from sharing reads.
  static constexpr std::int64_t max_row_queries = 24;

  struct candidate {
    std::int64_t row;
    std::int32_t table_row;
    std::int32_t max_tokens;         // shareable: whole tiles that all its queries see, before its last key
    std::int32_t common_tokens = 0;  // with the candidate before it

    // The best grouping of the candidates up to this one: the reads that it saves, and its last group.
    std::int64_t saving = 0;
    std::size_t group_start = 0;
    std::int32_t group_tokens = 0;
  };

  template <class Table>
  void list_candidates(const attention_shape& shape, const Table& table, array_ref<const batch_row> rows) {
    candidates_.clear();
    candidates_.reserve(static_cast<std::size_t>(rows.size()));
    if (shape.has_bias) return;  // a key that one row hides may be NaN, and another row may read it
    if (shape.has_chosen_keys) return;
    for (std::int64_t index = 0; rows.size() > 1 && index < rows.size(); ++index) {
      const batch_row& row = rows[index];
      const std::int64_t queries = std::int64_t{row.tokens} * shape.group_size;
      if (queries == 0 || queries > max_row_queries || row.has_holes || (shape.reports_mass && row.mass.tokens > 0))
        continue;
      if (shape.has_summaries && is_selective(row, shape.causality)) continue;
      const std::int32_t seen = shape.visible(table, row, 0, key_part::recent).end;
      if (seen > min_tokens && visible_from(row.length - 1, shape.span, row.retention).recent.begin == 0)
        candidates_.push_back({index, row.table_row, (seen - 1) / tile_tokens * tile_tokens});
    }
  }

  /// Groups the sorted candidates so as to save the most reads, by dynamic programming. A row joins at most one group,
  /// and a long prefix of a few rows may save more than a short prefix of all.
  void choose_groups() noexcept {
    for (std::size_t last = 1; last < candidates_.size(); ++last) {
      candidate& row = candidates_[last];
      row.saving = candidates_[last - 1].saving;
      row.group_start = last;
      std::int32_t tokens = INT32_MAX;
      for (std::size_t first = last; first-- > 0;) {
        tokens = lesser(tokens, candidates_[first + 1].common_tokens);
        if (tokens < min_tokens) break;
        const std::int64_t saving =
            (first > 0 ? candidates_[first - 1].saving : 0) + static_cast<std::int64_t>(last - first) * tokens;
        if (saving <= row.saving) continue;
        row.saving = saving;
        row.group_start = first;
        row.group_tokens = tokens;
      }
    }
  }

  void list_queries(const attention_shape& shape, array_ref<const batch_row> rows) {
    prefixes_.clear();
    queries_.clear();
    if (candidates_.empty() || candidates_.back().saving == 0) return;
    shares_.assign(static_cast<std::size_t>(rows.size()), share{});
    const std::int64_t stride = shape.state_stride();
    std::int64_t tokens = 0;
    for (const candidate& row : candidates_) tokens += rows[row.row].tokens;
    auto* next = memory_.at_least<float>(2 * tokens * shape.group_size * shape.kv_heads * stride);

    for (std::size_t end = candidates_.size(); end > 0; end = candidates_[end - 1].group_start) {
      const candidate& last = candidates_[end - 1];
      if (last.group_tokens == 0) continue;
      const std::size_t first_query = queries_.size();
      for (std::size_t index = last.group_start; index < end; ++index) {
        const batch_row& row = rows[candidates_[index].row];
        const int queries = row.tokens * shape.group_size;
        const std::int64_t floats = queries * stride * shape.kv_heads;
        const carried_states carried{next, next + floats, queries * stride};
        next += 2 * floats;
        shares_[static_cast<std::size_t>(candidates_[index].row)] = {last.group_tokens, carried};
        for (int query = 0; query < queries; ++query)
          queries_.push_back(
              {row.first_token + query / shape.group_size, query % shape.group_size, carried.moved(query * stride)});
      }
      prefixes_.push_back({rows[last.row], last.group_tokens, first_query, queries_.size() - first_query});
    }
  }

  std::vector<candidate> candidates_;
  std::vector<prefix> prefixes_;
  std::vector<sharing_query> queries_;
  std::vector<share> shares_;  // [row]
  growing_buffer memory_;
};

}  // namespace kvcache::detail::cpu
