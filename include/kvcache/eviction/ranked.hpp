#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kvcache/core/fixed_array.hpp"
#include "kvcache/eviction/eviction_policy.hpp"

namespace kvcache {

/// What has happened to a cached block. Times count events, so no two blocks share one.
struct block_history {
  std::uint64_t stored_at;
  std::uint64_t used_at;  ///< When it was last stored, hit or released.
  std::uint32_t hits;
};

template <class Order>
concept block_order = std::default_initializable<Order> && std::predicate<const Order&, block_history, block_history>;

/// Makes an eviction policy of a comparison: `Order{}(a, b)` is true if `a` should go before `b`.
template <block_order Order>
class ranked {
 public:
  void resize(std::size_t blocks) {
    blocks_ = detail::fixed_array<tracked>(static_cast<std::int64_t>(blocks));
    heap_ = detail::fixed_stack<block_id>(static_cast<std::int64_t>(blocks));
  }

  void record(block_id block, block_event event) noexcept {
    block_history& history = blocks_[block].history;
    history.used_at = ++now_;
    if (event == block_event::stored) history = {.stored_at = now_, .used_at = now_, .hits = 0};
    if (event == block_event::reused && history.hits != UINT32_MAX) ++history.hits;
  }

  void offer(block_id block) noexcept {
    heap_.push(block);
    settle(block, heap_.size() - 1);
  }

  void withdraw(block_id block) noexcept {
    const block_id last = heap_.pop();
    if (last != block) settle(last, blocks_[block].place);
  }

  [[nodiscard]] block_id take() noexcept {
    const block_id first = heap_[0];
    withdraw(first);
    return first;
  }

 private:
  struct tracked {
    block_history history;
    std::int64_t place;  // in the heap, while on offer
  };

  [[nodiscard]] bool before(block_id a, block_id b) const noexcept {
    return Order{}(blocks_[a].history, blocks_[b].history);
  }

  void put(block_id block, std::int64_t place) noexcept {
    heap_[place] = block;
    blocks_[block].place = place;
  }

  /// Moves the gap at `place` up or down until `block` belongs there.
  void settle(block_id block, std::int64_t place) noexcept {
    for (; place > 0 && before(block, heap_[(place - 1) / 2]); place = (place - 1) / 2)
      put(heap_[(place - 1) / 2], place);
    for (std::int64_t child = 2 * place + 1; child < heap_.size(); child = 2 * place + 1) {
      if (child + 1 < heap_.size() && before(heap_[child + 1], heap_[child])) ++child;
      if (!before(heap_[child], block)) break;
      put(heap_[child], place);
      place = child;
    }
    put(block, place);
  }

  detail::fixed_array<tracked> blocks_;
  detail::fixed_stack<block_id> heap_;
  std::uint64_t now_ = 0;
};

}  // namespace kvcache
