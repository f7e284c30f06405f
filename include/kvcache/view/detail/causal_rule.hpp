#pragma once

#include <bit>
#include <cstdint>

#include "kvcache/core/array_ref.hpp"
#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/step_plan.hpp"
#include "kvcache/core/visibility.hpp"

namespace kvcache::detail {

[[nodiscard]] KVCACHE_HOST_DEVICE inline int count_bits(std::uint64_t bits) noexcept {
#ifdef __CUDA_ARCH__
  return __popc(static_cast<unsigned>(bits)) + __popc(static_cast<unsigned>(bits >> 32U));
#else
  return std::popcount(bits);
#endif
}

/// The lowest `count` bits, for any count.
[[nodiscard]] KVCACHE_HOST_DEVICE constexpr std::uint64_t low_bits(std::int64_t count) noexcept {
  if (count <= 0) return 0;
  return count >= 64 ? ~std::uint64_t{0} : (std::uint64_t{1} << count) - 1;
}

/// One query's path through its row's tree of drafts. Drafts are stored in the tree's order, but windows, chunks and
/// ALiBi count by *depth positions*, which are where the tokens of the path would be if it had been fed plainly. For a
/// query that is not a draft, depth positions are cache positions.
struct tree_path {
  std::int32_t position = 0;             ///< The query's depth position.
  std::int32_t first_draft = INT32_MAX;  ///< The cache position of draft 0.
  std::uint64_t drafts = 0;              ///< Bit j: draft j is on the path.

  /// The depth position of a key on the path.
  [[nodiscard]] KVCACHE_HOST_DEVICE std::int32_t position_of(std::int32_t key) const noexcept {
    return key <= first_draft ? key : first_draft + count_bits(drafts & low_bits(key - first_draft));
  }

  /// Bit i: the query sees the key at cache position `first` + i, if that is also in one of the ranges that
  /// `causal_rule::visible` gives. `first` must not be negative.
  [[nodiscard]] KVCACHE_HOST_DEVICE std::uint64_t sees(std::int32_t first, attention_span span,
                                                       token_retention retention) const noexcept {
    if (first_draft == INT32_MAX) return ~std::uint64_t{0};
    const visible_keys keys = visible_from(position, span, retention);
    const auto within = [&keys](std::int64_t origin) {
      return (low_bits(keys.sinks.end - origin) & ~low_bits(keys.sinks.begin - origin)) |
             ~low_bits(keys.recent.begin - origin);
    };
    std::uint64_t seen = drafts;
    std::uint64_t rest = drafts;
    for (std::uint64_t hidden = ~within(first_draft); hidden != 0; hidden >>= 1U, rest &= rest - 1) {
      if ((hidden & 1U) != 0) seen &= ~(rest & (0 - rest));
    }
    const std::int64_t plain = std::int64_t{first_draft} - first;
    if (plain <= 0) return plain <= -64 ? 0 : seen >> -plain;
    return (within(first) & low_bits(plain)) | (plain >= 64 ? 0 : seen << plain);
  }
};

/// Where each query's view of its row begins and ends.
struct causal_rule {
  bool is_causal = true;
  const std::int32_t* mask_positions = nullptr;  ///< [token of the batch], or null
  array_ref<const std::uint64_t> ancestors{};    ///< The batch's.

  /// How many of the row's last tokens form a tree.
  [[nodiscard]] KVCACHE_HOST_DEVICE std::int32_t drafts(const batch_row& row) const noexcept {
    return is_causal ? row.tree.count : 0;
  }

  /// Whether `path` may be asked about this row.
  [[nodiscard]] KVCACHE_HOST_DEVICE bool tree_fits(const batch_row& row) const noexcept {
    const std::int32_t count = drafts(row);
    return count == 0 || (0 < count && count <= lesser(lesser(row.tokens, row.length), max_tree_drafts) &&
                          0 <= row.tree.first && row.tree.first <= ancestors.size() - count);
  }

  /// The bits of later drafts are ignored, and a draft always sees itself.
  [[nodiscard]] KVCACHE_HOST_DEVICE tree_path path(const batch_row& row, std::int32_t token) const noexcept {
    const std::int32_t draft = token - (row.tokens - drafts(row));
    if (draft < 0) return {.position = row.cache_position(token)};
    const std::uint64_t above = ancestors[row.tree.first + draft] & low_bits(draft);
    const std::int32_t first = row.length - row.tree.count;
    return {first + count_bits(above), first, above | std::uint64_t{1} << draft};
  }

  /// The position from which windows and chunks count back. Without causality, that of the row's last token. For a
  /// draft in a tree, that of the tree's root, so that it never decreases along a row.
  [[nodiscard]] KVCACHE_HOST_DEVICE std::int32_t origin(const batch_row& row, std::int32_t token) const noexcept {
    return is_causal ? lesser(row.cache_position(token), row.length - row.tree.count) : row.length - 1;
  }

  /// The last cache position that the token sees.
  [[nodiscard]] KVCACHE_HOST_DEVICE std::int32_t mask_position(const batch_row& row,
                                                               std::int32_t token) const noexcept {
    const std::int32_t own = is_causal ? row.cache_position(token) : row.length - 1;
    if (mask_positions == nullptr) return own;
    return lesser(greater(mask_positions[row.first_token + token], own), row.length - 1);
  }

  /// The range never moves backwards along a row. A draft in a tree sees only those of its keys that its `path` sees.
  [[nodiscard]] KVCACHE_HOST_DEVICE position_range visible(const batch_row& row, std::int32_t token, key_part part,
                                                           attention_span span,
                                                           std::int32_t staged_block) const noexcept {
    return visible_part(part, origin(row, token), mask_position(row, token), span, row.retention, staged_block);
  }
};

}  // namespace kvcache::detail
