#pragma once

#include <cstdint>
#include <utility>

#include "kvcache/core/error.hpp"
#include "kvcache/core/model_shape.hpp"
#include "kvcache/eviction/block_ranking.hpp"
#include "kvcache/eviction/orders.hpp"

namespace kvcache {

struct token_budget {
  /// The most that a sequence holds, rounded down to blocks. A request may ask for less.
  std::int32_t tokens = 1024;
  std::int32_t sinks = 4;    ///< Its first tokens, which always stay.
  std::int32_t recent = 64;  ///< Its latest, which do too.
  /// The context that the model was trained on, for sequences that outgrow it. No query then sees a key
  /// further away: older blocks go, and sinks are scored as in `sink_window`. 0 is no limit.
  std::int32_t context = 0;
  std::int32_t half_life = 256;  ///< Of a block's attention mass, in tokens.
  /// How many layers choose their blocks together, if the ranking watches attention. Layers look at different
  /// tokens, so 1 loses least; more make less work for the host.
  std::int32_t layers = 1;
};

/// Keeps each sequence within a number of tokens. At `commit` it drops the blocks that `Ranking` finds worth
/// least, and they return to the pool. This is lossy, and tokens computed after the first loss are never
/// shared with other requests. `Order` reclaims idle blocks.
template <block_ranking Ranking = attention_weighted, eviction_policy Order = lru>
class budget : public Order {
 public:
  budget() = default;
  explicit budget(token_budget allowance, Ranking ranking = {}) : allowance_(allowance), ranking_(std::move(ranking)) {
    using detail::longest_sequence;
    detail::require_between("a budget's tokens", allowance.tokens, 1, longest_sequence);
    detail::require_between("sinks", allowance.sinks, 0, longest_sequence - 1);
    detail::require_between("recent", allowance.recent, 1, longest_sequence - allowance.sinks);
    detail::require_between("half_life", allowance.half_life, 1, longest_sequence);
    detail::require_between("a budget's layers", allowance.layers, 1, detail::max_layers);
    if (allowance.context != 0)
      detail::require_between("context", allowance.context, allowance.sinks + allowance.recent, longest_sequence);
  }

  [[nodiscard]] const token_budget& allowance() const noexcept { return allowance_; }
  [[nodiscard]] const Ranking& ranking() const noexcept { return ranking_; }

 private:
  token_budget allowance_;
  Ranking ranking_;
};
static_assert(eviction_policy<budget<>>);

namespace detail {

template <class Policy>
concept budget_policy = requires(const Policy& policy) {
  { policy.allowance() } -> std::convertible_to<token_budget>;
  policy.ranking().worth(held_block{});
};

/// `any_eviction` is a `budget_policy` that may have none.
template <class Policy>
[[nodiscard]] bool has_budget([[maybe_unused]] const Policy& policy) noexcept {
  if constexpr (budget_policy<Policy> && requires { policy.has_budget(); }) return policy.has_budget();
  return budget_policy<Policy>;
}

template <class Policy>
[[nodiscard]] bool watches_attention(const Policy& policy) noexcept {
  if constexpr (requires { policy.ranking().watches_attention(); }) return policy.ranking().watches_attention();
  return budget_policy<Policy>;
}

/// The argument of `layer_groups` that the policy needs.
template <class Policy>
[[nodiscard]] int layers_apart(const Policy& policy) noexcept {
  if constexpr (budget_policy<Policy>) return watches_attention(policy) ? policy.allowance().layers : 0;
  return 0;
}

}  // namespace detail
}  // namespace kvcache
