#pragma once

#include <cstddef>
#include <kvcache/eviction/adaptive.hpp>
#include <kvcache/eviction/orders.hpp>
#include <string>
#include <variant>

namespace policies {

/// One type for all the reclaim orders, so that a program compiles one cache for them.
class named_order {
  using block_id = kvcache::block_id;

 public:
  explicit named_order(const std::string& name = "lru") {
    if (name == "lfu") order_.emplace<kvcache::lfu>();
    if (name == "fifo") order_.emplace<kvcache::fifo>();
    if (name == "adaptive") order_.emplace<kvcache::adaptive>();
  }

  // NOLINTBEGIN(bugprone-exception-escape): the variant always has a value
  void resize(std::size_t blocks) {
    std::visit([&](auto& order) { order.resize(blocks); }, order_);
  }
  void record(block_id block, kvcache::block_event event) noexcept {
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

  void introduce(block_id block, kvcache::block_origin origin) noexcept {
    if (auto* order = std::get_if<kvcache::adaptive>(&order_)) order->introduce(block, origin);
  }
  void finish(block_id last, std::int32_t answer_tokens) noexcept {
    if (auto* order = std::get_if<kvcache::adaptive>(&order_)) order->finish(last, answer_tokens);
  }

 private:
  std::variant<kvcache::lru, kvcache::lfu, kvcache::fifo, kvcache::adaptive> order_;
};
static_assert(kvcache::learning_policy<named_order>);

}  // namespace policies
