#pragma once

#include <cstdint>

#include "kvcache/core/config.hpp"
#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/storage/key_summary.hpp"
#include "kvcache/view/detail/causal_rule.hpp"

// Which runs of keys a query group reads selectively. Every back end follows this rule:
//
// 1. Each query head scores the summaries of the runs before `first_recent`, run 0 included. With ALiBi, a score loses
//    the head's slope times the distance from the query to the run's last key. A score of NaN counts as −∞.
// 2. A softmax over those runs turns each head's scores into shares, and the shares of a group's heads are added.
// 3. The group reads run 0, the `best` runs of the largest total among the others, and all from `first_recent` on. Of
//    equal totals the later run wins.

namespace kvcache::detail {

/// A query always reads so many of the latest tokens. They cover any tree of drafts.
inline constexpr int recent_tokens = 64;
static_assert(recent_tokens >= max_tree_drafts);

struct run_selection {
  std::int32_t runs = 0;  ///< All that hold a key which the query may see.
  std::int32_t first_recent = 0;
  std::int32_t best = 0;

  /// If so, there is nothing to score.
  [[nodiscard]] KVCACHE_HOST_DEVICE bool reads_all() const noexcept { return best + 1 >= first_recent; }
  [[nodiscard]] KVCACHE_HOST_DEVICE std::int32_t count() const noexcept {
    return reads_all() ? runs : 1 + best + runs - first_recent;
  }
};

/// Whether any of the row's queries may read selectively. A row that has dropped tokens is read in full.
[[nodiscard]] KVCACHE_HOST_DEVICE inline bool is_selective(const batch_row& row, const causal_rule& rule) noexcept {
  return rule.is_causal && row.selective_from < row.length && !row.has_holes && row.retention.window == 0;
}

/// For the row's token number `token`. `staged_block` is the block size if keys are staged, and else 0: such a block
/// has summaries only once it is sealed.
[[nodiscard]] KVCACHE_HOST_DEVICE inline run_selection selection_for(const batch_row& row, std::int32_t token,
                                                                     const causal_rule& rule, selective_reading reading,
                                                                     std::int32_t staged_block) noexcept {
  const std::int32_t position = rule.path(row, token).position;
  const std::int32_t runs = greater(rule.mask_position(row, token), -1) / summary_tokens + 1;
  if (!is_selective(row, rule) || position < row.selective_from) return {.runs = runs};
  std::int32_t first_recent = greater(position + 1 - recent_tokens, 0);
  if (staged_block != 0) first_recent = lesser(first_recent, rule.origin(row, token) / staged_block * staged_block);
  first_recent /= summary_tokens;
  const auto share = static_cast<std::int32_t>(reading.share * static_cast<float>(position + 1));
  const std::int32_t wanted = ceil_div(greater(share, reading.min_tokens), summary_tokens);
  return {runs, first_recent, greater(wanted - 1 - (position / summary_tokens + 1 - first_recent), 0)};
}

}  // namespace kvcache::detail
