#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "kvcache/core/detail/block_heap.hpp"
#include "kvcache/eviction/eviction_policy.hpp"

namespace kvcache {

/// The use history of a cached block. The clock ticks once for each event, so no two blocks have the same time.
struct block_history {
  std::uint64_t stored_at;
  std::uint64_t used_at;  ///< When it was last stored, hit or released.
  std::uint32_t hits;
};

template <class Order>
concept block_order = std::default_initializable<Order> && std::predicate<const Order&, block_history, block_history>;

/// Builds an eviction policy from a comparison: `Order{}(a, b)` is true if block `a` should be evicted before block
/// `b`.
template <block_order Order>
class ranked {
 public:
  void resize(std::size_t blocks) {
    histories_ = detail::fixed_array<block_history>(static_cast<std::int64_t>(blocks));
    offered_ = detail::block_heap<block_history, Order>(histories_.size());
  }

  void record(block_id block, block_event event) noexcept {
    block_history& history = histories_[block];
    history.used_at = ++now_;
    if (event == block_event::stored) history = {.stored_at = now_, .used_at = now_, .hits = 0};
    if (event == block_event::reused && history.hits != UINT32_MAX) ++history.hits;
  }

  void offer(block_id block) noexcept { offered_.push(block, histories_[block]); }
  void withdraw(block_id block) noexcept { offered_.erase(block); }

  [[nodiscard]] block_id take() noexcept {
    const block_id first = offered_.first().block;
    withdraw(first);
    return first;
  }

 private:
  detail::fixed_array<block_history> histories_;
  detail::block_heap<block_history, Order> offered_;
  std::uint64_t now_ = 0;
};

}  // namespace kvcache
