#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "kvcache/core/array_ref.hpp"
#include "kvcache/cpu/detail/kernel/key_list.hpp"
#include "kvcache/cpu/detail/page_buffer.hpp"
#include "kvcache/view/chosen_keys.hpp"
#include "kvcache/view/detail/selection.hpp"

namespace kvcache::detail::cpu {

/// A token that reads its keys through lists.
struct listed_token {
  const batch_row* row;
  std::int32_t token;  ///< In the row.
  run_selection selection;
  int room;            ///< For each of its lists.
  std::int64_t first;  ///< Its lists are [head][the list's length, and then `room` runs].
};

/// The lists of one call of `attend`: the caller's, put in order, or those that selective reading makes.
class batch_lists {
 public:
  /// Makes room for the tokens' lists. `reading` is on only if the layer has summaries.
  void plan(array_ref<const batch_row> rows, const key_lists& chosen, const causal_rule& rule,
            selective_reading reading, int kv_heads, int staged_block) {
    tokens_.clear();
    if (chosen.empty() && !reading.is_on()) return;
    heads_ = chosen.empty() ? kv_heads : chosen.heads;
    run_tokens_ = chosen.empty() ? summary_tokens : chosen.run_tokens;
    tokens_.reserve(static_cast<std::size_t>(rows.size()));
    std::int64_t size = 0;
    for (const batch_row& row : rows) {
      if (chosen.empty() && !is_selective(row, rule)) continue;
      for (std::int32_t token = 0; token < row.tokens; ++token) {
        const run_selection selection =
            chosen.empty() ? selection_for(row, token, rule, reading, staged_block) : run_selection{};
        if (chosen.empty() && selection.reads_all()) continue;
        tokens_.push_back({&row, token, selection, chosen.empty() ? selection.count() : chosen.count, size});
        size += heads_ * (std::int64_t{tokens_.back().room} + 1);
      }
    }
    words_ = memory_.at_least<std::int32_t>(size);
  }

  /// In the batch's order.
  [[nodiscard]] array_ref<const listed_token> tokens() const noexcept { return tokens_; }
  /// The lists that a token has: 1, or one for each KV head.
  [[nodiscard]] int heads() const noexcept { return heads_; }

  [[nodiscard]] key_list of(const listed_token& token, int kv_head) const noexcept {
    const std::int32_t* const runs = runs_of(token, kv_head);
    return {{runs, runs[-1]}, run_tokens_};
  }

  /// `fill(runs)` writes at most the token's `room`, and returns how many it wrote.
  void make(const listed_token& token, int kv_head, const auto& fill) const noexcept {
    std::int32_t* const runs = runs_of(token, kv_head);
    runs[-1] = fill(runs);
  }

 private:
  [[nodiscard]] std::int32_t* runs_of(const listed_token& token, int kv_head) const noexcept {
    return words_ + token.first + (heads_ == 1 ? 0 : kv_head) * (std::int64_t{token.room} + 1) + 1;
  }

  std::vector<listed_token> tokens_;
  growing_buffer memory_;
  std::int32_t* words_ = nullptr;
  int heads_ = 1;
  int run_tokens_ = 0;
};

/// Writes those of a caller's indices that are from 0 up to `end` to `runs`, once each and in order, and returns their
/// number. `spare` has as much room. This is a radix sort, because comparing would take as long as the attention.
[[nodiscard]] inline int sort_runs(array_ref<const std::int32_t> indices, std::int32_t end, std::int32_t* runs,
                                   std::int32_t* spare) noexcept {
  int count = 0;
  for (const std::int32_t index : indices) {
    if (0 <= index && index < end) runs[count++] = index;
  }
  std::int32_t* from = runs;
  for (unsigned shift = 0; shift < 32 && !std::is_sorted(from, from + count); shift += 8, std::swap(from, spare)) {
    const auto digit = [shift](std::int32_t run) { return static_cast<std::uint32_t>(run) >> shift & 0xFFU; };
    int starts[257]{};
    for (int i = 0; i < count; ++i) ++starts[digit(from[i]) + 1];
    for (int i = 1; i < 256; ++i) starts[i] += starts[i - 1];
    for (int i = 0; i < count; ++i) spare[starts[digit(from[i])]++] = from[i];
  }
  if (from != runs) std::copy_n(from, count, runs);
  return static_cast<int>(std::unique(runs, runs + count) - runs);
}

}  // namespace kvcache::detail::cpu
