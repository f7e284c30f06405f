#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>

#include "kvcache/eviction/adaptive.hpp"
#include "kvcache/eviction/budget.hpp"
#include "kvcache/eviction/orders.hpp"
#include "kvcache/eviction/sink_window.hpp"

namespace kvcache {

/// Any of the library's eviction policies, chosen by name at run time.
class any_eviction {
  struct any_ranking {
    double (*worth)(const held_block&) noexcept = nullptr;
    bool watches = false;

    [[nodiscard]] bool watches_attention() const noexcept { return watches; }
  };

 public:
  /// The first four are reclaim orders, and lose nothing. The others reclaim as `lru` does, and drop tokens of live
  /// sequences: `sink_window`, without sinks and with them, and `budget` with each ranking.
  static constexpr std::array<std::string_view, 11> names{
      "lru",         "lfu",        "fifo",       "adaptive",         "window",         "sink-window",
      "budget-fifo", "budget-lru", "budget-lfu", "budget-attention", "budget-position"};

  any_eviction() = default;

  /// `_` may stand for `-`. The two windows take `allowance.tokens` as all that a sequence keeps, sinks included.
  explicit any_eviction(std::string name, token_budget allowance = {}) {
    std::replace(name.begin(), name.end(), '_', '-');
    if (std::find(names.begin(), names.end(), name) == names.end())
      detail::fail("eviction (", name, ") must be one of ", detail::joined(names));
    if (name == "lfu") order_.emplace<lfu>();
    if (name == "fifo") order_.emplace<fifo>();
    if (name == "adaptive") order_.emplace<adaptive>();
    if (name.ends_with("window")) {
      const std::int32_t sinks = name == "window" ? 0 : allowance.sinks;
      detail::require(0 <= sinks && sinks < allowance.tokens, "a window's tokens (", allowance.tokens,
                      ") must be more than its sinks (", sinks, "), which must not be negative");
      retention_ = sink_window<>({sinks, allowance.tokens - sinks}).retention();
    }
    if (name == "budget-fifo") ranking_ = {fifo::worth, false};
    if (name == "budget-lru") ranking_ = {lru::worth, true};
    if (name == "budget-lfu") ranking_ = {lfu::worth, true};
    if (name == "budget-attention") ranking_ = {attention_weighted::worth, true};
    if (name == "budget-position") ranking_ = {position_weighted::worth, false};
    if (has_budget()) allowance_ = budget<>(allowance).allowance();
  }

  [[nodiscard]] token_retention retention() const noexcept { return retention_; }
  [[nodiscard]] bool has_budget() const noexcept { return ranking_.worth != nullptr; }
  [[nodiscard]] const token_budget& allowance() const noexcept { return allowance_; }
  [[nodiscard]] const auto& ranking() const noexcept { return ranking_; }

  // NOLINTBEGIN(bugprone-exception-escape): the variant always has a value
  void resize(std::size_t blocks) {
    std::visit([&](auto& order) { order.resize(blocks); }, order_);
  }
  void record(block_id block, block_event event) noexcept {
    std::visit([&](auto& order) { order.record(block, event); }, order_);
  }
  void offer(block_id block) noexcept {
    std::visit([&](auto& order) { order.offer(block); }, order_);
  }
  void withdraw(block_id block) noexcept {
    std::visit([&](auto& order) { order.withdraw(block); }, order_);
  }
  block_id take() noexcept {
    return std::visit([](auto& order) { return order.take(); }, order_);
  }
  // NOLINTEND(bugprone-exception-escape)

  void introduce(block_id block, block_origin origin) noexcept {
    if (auto* order = std::get_if<adaptive>(&order_)) order->introduce(block, origin);
  }
  void finish(block_id last, std::int32_t answer_tokens) noexcept {
    if (auto* order = std::get_if<adaptive>(&order_)) order->finish(last, answer_tokens);
  }

 private:
  std::variant<lru, lfu, fifo, adaptive> order_;
  token_retention retention_;
  token_budget allowance_;
  any_ranking ranking_;
};
static_assert(learning_policy<any_eviction> && detail::budget_policy<any_eviction>);

}  // namespace kvcache
