#pragma once

#include <algorithm>
#include <cstdint>

#include "kvcache/core/config.hpp"
#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/core/layer_groups.hpp"
#include "kvcache/core/visibility.hpp"
#include "kvcache/eviction/budget.hpp"

namespace kvcache::detail {

/// What one sequence keeps.
struct retention_rule {
  token_retention mask{};   ///< What its queries see, if it is held.
  std::int32_t blocks = 0;  ///< Its budget, or 0.
  std::int32_t recent = 0;  ///< The tail that the budget protects.
  bool has_holes = false;   ///< The budget has dropped a block.

  /// Keys and values from here on are computed without the tokens that the mask hides.
  [[nodiscard]] std::int32_t exact_length() const noexcept {
    return mask.window != 0 ? mask.sinks + mask.window : longest_sequence;
  }

  /// A query at this position or before sees all that it would have seen without a cached prefix.
  [[nodiscard]] std::int32_t longest_hit(std::int32_t block_size) const noexcept {
    return lesser(exact_length(), blocks != 0 ? blocks * block_size : longest_sequence) - 1;
  }
};

/// Makes each sequence's rule from the eviction policy and the budget that its request asks for.
class retention_rules {
 public:
  template <eviction_policy Eviction>
  retention_rules(const Eviction& eviction, const manager_config& config)
      : block_size_(config.block_size), usual_{.mask = retention_of(eviction)} {
    if constexpr (budget_policy<Eviction>) {
      const token_budget allowance = eviction.allowance();
      const std::int32_t context = allowance.context != 0 ? allowance.context : longest_sequence;
      usual_ = {.mask = {.sinks = allowance.sinks, .window = context - allowance.sinks}, .recent = allowance.recent};
      // The tail must survive a rewind, and it can start anywhere in a block.
      const std::int64_t tail = std::int64_t{allowance.recent} + config.limits.rewind;
      least_ = round_up(std::int64_t{allowance.sinks}, block_size_) + round_up(tail - 1, block_size_) + block_size_;
      most_ = allowance.tokens;
      usual_ = rule_for(most_);
    } else if (usual_.mask.window != 0) {
      least_ = usual_.mask.sinks + 1;
      most_ = usual_.exact_length();
    }
  }

  /// The policy's own, which no request exceeds.
  [[nodiscard]] const retention_rule& usual() const noexcept { return usual_; }

  [[nodiscard, KVCACHE_NOINLINE]] retention_rule rule_for(std::int32_t budget) const {
    if (budget == 0) return usual_;
    require(most_ != 0, "a request's budget (", budget, ") needs the eviction policy budget or sink_window");
    require(budget >= least_, "a budget of ", budget,
            " tokens is too small for its sinks and recent tail: the minimum is ", least_);
    require(budget <= most_, "a request's budget (", budget, ") must not exceed the policy's (", most_, ")");
    retention_rule rule = usual_;
    if (rule.recent != 0) {
      rule.blocks = budget / block_size_;
    } else {
      rule.mask.window = budget - rule.mask.sinks;
    }
    return rule;
  }

  /// Whether a request could have come to this rule.
  [[nodiscard]] bool allows(const retention_rule& rule) const noexcept {
    if (rule.mask.sinks != usual_.mask.sinks || rule.recent != usual_.recent) return false;
    if (usual_.blocks != 0)
      return rule.mask.window == usual_.mask.window && least_ / block_size_ <= rule.blocks &&
             rule.blocks <= usual_.blocks;
    return rule.blocks == 0 && !rule.has_holes && lesser(1, usual_.mask.window) <= rule.mask.window &&
           rule.mask.window <= usual_.mask.window;
  }

 private:
  std::int32_t block_size_;
  retention_rule usual_;
  std::int64_t least_ = 0;
  std::int32_t most_ = 0;
};

}  // namespace kvcache::detail
