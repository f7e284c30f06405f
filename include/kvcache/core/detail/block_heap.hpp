#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "kvcache/core/detail/fixed_array.hpp"

namespace kvcache::detail {

/// A priority queue of blocks. Unlike std::priority_queue, it can remove any of them. A prefix is reclaimed a block at
/// a time, and each block is pushed just before it is taken. So the first entry waits outside the heap, which saves two
/// sifts.
template <class Key, class Before = std::less<>>
class block_heap {
 public:
  struct entry {
    Key key;
    block_id block;
  };

  block_heap() = default;
  explicit block_heap(std::int64_t blocks) : places_(blocks) { heap_.reserve(static_cast<std::size_t>(blocks)); }

  [[nodiscard]] bool empty() const noexcept { return !has_front_ && heap_.empty(); }
  [[nodiscard]] const entry& first() const noexcept { return has_front_ ? front_ : heap_[0]; }

  void push(block_id block, const Key& key) noexcept {
    entry added{key, block};
    if (empty() || before(added, first())) {
      std::swap(added, front_);
      if (!std::exchange(has_front_, true)) return;
    }
    heap_.push_back(added);
    settle(added, heap_.size() - 1);
  }

  void erase(block_id block) noexcept {
    if (has_front_ && front_.block == block) {
      has_front_ = false;
      return;
    }
    const entry last = heap_.back();
    heap_.pop_back();
    if (last.block != block) settle(last, places_[block]);
  }

 private:
  [[nodiscard]] static bool before(const entry& a, const entry& b) noexcept { return Before{}(a.key, b.key); }

  void put(const entry& moved, std::size_t place) noexcept {
    heap_[place] = moved;
    places_[moved.block] = static_cast<std::uint32_t>(place);
  }

  /// Moves the gap at `place` up or down until `moved` belongs there.
  void settle(const entry& moved, std::size_t place) noexcept {
    for (; place > 0 && before(moved, heap_[(place - 1) / 2]); place = (place - 1) / 2)
      put(heap_[(place - 1) / 2], place);
    for (std::size_t child = 2 * place + 1; child < heap_.size(); child = 2 * place + 1) {
      if (child + 1 < heap_.size() && before(heap_[child + 1], heap_[child])) ++child;
      if (!before(heap_[child], moved)) break;
      put(heap_[child], place);
      place = child;
    }
    put(moved, place);
  }

  std::vector<entry> heap_;
  fixed_array<std::uint32_t> places_;  // [block], while it is in the heap
  entry front_{};
  bool has_front_ = false;
};

}  // namespace kvcache::detail
