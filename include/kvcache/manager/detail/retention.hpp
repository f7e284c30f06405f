#pragma once

#include <algorithm>
#include <cstdint>

#include "kvcache/core/config.hpp"
#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/layer_groups.hpp"
#include "kvcache/eviction/budget.hpp"

namespace kvcache::detail {

/// What an eviction policy lets one sequence keep, on top of its layers' keep rules. `tables` are the `block_tables`.
struct sequence_retention {
  token_retention mask{};                   ///< Limits what its queries see.
  std::int32_t blocks = 0;                  ///< Its budget, or 0.
  std::int32_t recent = 0;                  ///< The latest tokens, which the budget never drops.
  bool has_holes = false;                   ///< The budget has dropped a block.
  std::int32_t selective_from = INT32_MAX;  ///< As in `batch_row`.

  /// Keys and values from here on are lossy: they are computed without the tokens that the mask hides, or from a
  /// selective read.
  [[nodiscard]] std::int32_t exact_length() const noexcept {
    return lesser(mask.window != 0 ? mask.sinks + mask.window : longest_sequence, selective_from);
  }

  /// A longer hit would give the sequence tokens that it would have dropped, and so change its answer.
  [[nodiscard]] std::int32_t longest_hit(std::int32_t block_size) const noexcept {
    return lesser(exact_length(), blocks != 0 ? blocks * block_size : longest_sequence) - 1;
  }

  /// The most table entries that a kind has while the sequence adds `chunk` tokens.
  [[nodiscard]] std::int64_t max_entries(const auto& tables, const layer_kind& kind,
                                         std::int64_t chunk) const noexcept {
    const std::int64_t entries = visible_entries(tables, kind, chunk);
    return is_budgeted(tables, kind) ? lesser(entries, blocks + tables.blocks_for(chunk - 1)) : entries;
  }

  /// Whether the sequence could go on from any length from `first` to `last`: `holds(kind, positions)` is true of all
  /// that those queries need, but for blocks that the budget was free to drop.
  [[nodiscard]] bool can_resume(const auto& tables, std::int32_t first, std::int32_t last,
                                const auto& holds) const noexcept {
    return std::all_of(tables.kinds.begin(), tables.kinds.end(), [&](const layer_kind& kind) {
      visible_keys keys = visible_under(kind.keeps, first, mask);
      if (has_holes && is_budgeted(tables, kind)) keys.recent.begin = greater(keys.recent.begin, first - recent + 1);
      return holds(kind, position_range{keys.sinks.begin, lesser(mask.sinks, last)}) &&
             holds(kind, position_range{lesser(keys.recent.begin, tables.block_start(first)), last});
    });
  }

 private:
  /// As `max_entries`, without the budget. A layer whose own window is within the mask's holds no sink blocks.
  [[nodiscard]] std::int64_t visible_entries(const auto& tables, const layer_kind& kind,
                                             std::int64_t chunk) const noexcept {
    const std::int64_t own = kind.keeps.tokens();
    const bool is_masked = mask.window != 0 && (own == 0 || own > mask.window);
    if (own == 0 && !is_masked) return INT64_MAX;
    return tables.blocks_for(is_masked ? mask.sinks : 0) +
           tables.blocks_for((is_masked ? mask.window : own) + tables.rewind + chunk - 2) + 1;
  }

  [[nodiscard]] bool is_budgeted(const auto& tables, const layer_kind& kind) const noexcept {
    return blocks != 0 && visible_entries(tables, kind, 1) > blocks;
  }
};

/// Makes each sequence's retention from the eviction policy and the budget that its request asks for.
class retention_limits {
 public:
  template <eviction_policy Eviction>
  retention_limits(const Eviction& eviction, const manager_config& config)
      : block_size_(config.block_size), widest_{.mask = retention_of(eviction)} {
    if (widest_.mask.window != 0) {
      min_budget_ = widest_.mask.sinks + 1;
      max_budget_ = widest_.exact_length();
    }
    if constexpr (budget_policy<Eviction>) {
      if (!has_budget(eviction)) return;
      const token_budget allowance = eviction.allowance();
      const std::int32_t context = allowance.context != 0 ? allowance.context : longest_sequence;
      widest_ = {.mask = {.sinks = allowance.sinks, .window = context - allowance.sinks}, .recent = allowance.recent};
      // The recent tokens must survive a rewind, and can start anywhere in a block.
      const std::int64_t tail = std::int64_t{allowance.recent} + config.limits.rewind;
      min_budget_ =
          round_up(std::int64_t{allowance.sinks}, block_size_) + round_up(tail - 1, block_size_) + block_size_;
      max_budget_ = allowance.tokens;
      widest_ = for_budget(max_budget_);
    }
  }

  /// The policy's own, which no request exceeds.
  [[nodiscard]] const sequence_retention& widest() const noexcept { return widest_; }

  [[nodiscard]] sequence_retention for_budget(std::int32_t budget) const {
    if (budget == 0) return widest_;
    require(max_budget_ != 0, "a request's budget (", budget, ") needs the eviction policy budget or sink_window");
    require(budget >= min_budget_, "a budget of ", budget,
            " tokens is too small for its sinks and recent tail: the minimum is ", min_budget_);
    require(budget <= max_budget_, "a request's budget (", budget, ") must not exceed the policy's (", max_budget_,
            ")");
    sequence_retention kept = widest_;
    if (kept.recent != 0) {
      kept.blocks = budget / block_size_;
    } else {
      kept.mask.window = budget - kept.mask.sinks;
    }
    return kept;
  }

  /// Whether `for_budget` could have given this.
  [[nodiscard]] bool allows(const sequence_retention& kept) const noexcept {
    if (kept.mask.sinks != widest_.mask.sinks || kept.recent != widest_.recent) return false;
    if (widest_.blocks != 0)
      return kept.mask.window == widest_.mask.window && min_budget_ / block_size_ <= kept.blocks &&
             kept.blocks <= widest_.blocks;
    return kept.blocks == 0 && !kept.has_holes && lesser(1, widest_.mask.window) <= kept.mask.window &&
           kept.mask.window <= widest_.mask.window;
  }

 private:
  std::int32_t block_size_;
  sequence_retention widest_;
  std::int64_t min_budget_ = 0;
  std::int32_t max_budget_ = 0;
};

}  // namespace kvcache::detail
