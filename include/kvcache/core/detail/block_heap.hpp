#pragma once

#include <cstdint>
#include <utility>

#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/core/detail/fixed_array.hpp"

namespace kvcache::detail {

struct smaller_first {
  bool operator()(const auto& a, const auto& b) const noexcept { return a < b; }
};

/// A priority queue of blocks, from which any can be removed. A prefix is reclaimed a block at a time, each of which
/// comes in as the next to go. So the first waits outside the heap, and that costs no sifting.
template <class Key, class Before = smaller_first>
class block_heap {
 public:
  struct entry {
    Key key;
    block_id block;
  };

  block_heap() = default;
  explicit block_heap(std::int64_t blocks) : heap_(blocks), places_(blocks) {}

  [[nodiscard]] bool empty() const noexcept { return !has_front_ && heap_.empty(); }
  [[nodiscard]] const entry& first() const noexcept { return has_front_ ? front_ : heap_[0]; }

  [[KVCACHE_NOINLINE]] void push(block_id block, const Key& key) noexcept {
    entry added{key, block};
    if (empty() || before(added, first())) {
      std::swap(added, front_);
      if (!std::exchange(has_front_, true)) return;
    }
    heap_.push(added);
    settle(added, heap_.size() - 1);
  }

  void erase(block_id block) noexcept {
    if (has_front_ && front_.block == block) {
      has_front_ = false;
    } else if (const entry last = heap_.pop(); last.block != block) {
      settle(last, places_[block]);
    }
  }

 private:
  [[nodiscard]] static bool before(const entry& a, const entry& b) noexcept { return Before{}(a.key, b.key); }

  void put(const entry& moved, std::int64_t place) noexcept {
    heap_[place] = moved;
    places_[moved.block] = static_cast<std::int32_t>(place);
  }

  /// Moves the gap at `place` up or down until `moved` belongs there.
  [[KVCACHE_NOINLINE]] void settle(const entry& moved, std::int64_t place) noexcept {
    for (; place > 0 && before(moved, heap_[(place - 1) / 2]); place = (place - 1) / 2)
      put(heap_[(place - 1) / 2], place);
    for (std::int64_t child = 2 * place + 1; child < heap_.size(); child = 2 * place + 1) {
      if (child + 1 < heap_.size() && before(heap_[child + 1], heap_[child])) ++child;
      if (!before(heap_[child], moved)) break;
      put(heap_[child], place);
      place = child;
    }
    put(moved, place);
  }

  fixed_stack<entry> heap_;
  fixed_array<std::int32_t> places_;  // [block], while it is in the heap
  entry front_{};
  bool has_front_ = false;
};

}  // namespace kvcache::detail
