#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kvcache/core/error.hpp"
#include "kvcache/core/fixed_array.hpp"
#include "kvcache/core/ids.hpp"

namespace kvcache::detail {

/// How far a sequence has come: committed ≤ prepared ≤ reserved.
struct sequence_progress {
  std::int32_t committed;
  std::int32_t prepared;
  std::int32_t reserved;
};

/// Issues sequence ids, refuses stale ones, and lists the sequences that wait for the next batch.
class sequence_slots {
 public:
  explicit sequence_slots(int capacity) : slots_(capacity), free_(capacity) {
    waiting_.reserve(static_cast<std::size_t>(capacity));
  }

  [[nodiscard]] bool full() const noexcept { return free_.available() == 0; }
  [[nodiscard]] std::int64_t live() const noexcept { return free_.taken(); }
  [[nodiscard]] std::span<const sequence_id> waiting() const noexcept { return waiting_; }

  /// The index of the sequence that `open` would start.
  [[nodiscard]] std::int32_t next_index() const noexcept { return free_.next(); }

  [[nodiscard]] bool is_live(sequence_id id) const noexcept {
    return 0 <= id.index && id.index < slots_.size() && slots_[id.index].live &&
           slots_[id.index].generation == id.generation;
  }

  [[nodiscard]] const sequence_progress& at(sequence_id id) const {
    require(is_live(id), "sequence ", id.index, " (generation ", id.generation,
            ") is not live: it was released, or never admitted");
    return slots_[id.index].progress;
  }

  [[nodiscard]] sequence_id open(std::int32_t length) noexcept {
    const std::int32_t index = free_.take();
    slot& opened = slots_[index];
    opened = {.progress = {length, length, length}, .generation = opened.generation + 1, .live = true};
    return {index, opened.generation};
  }

  void update(sequence_id id, sequence_progress now) noexcept {
    sequence_progress& progress = slots_[id.index].progress;
    const bool waited = progress.reserved > progress.prepared;
    const bool waits = now.reserved > now.prepared;
    if (waits && !waited) waiting_.push_back(id);
    if (waited && !waits) std::erase(waiting_, id);
    progress = now;
  }

  void mark_all_prepared() noexcept {
    for (const sequence_id id : waiting_) slots_[id.index].progress.prepared = slots_[id.index].progress.reserved;
    waiting_.clear();
  }

  void close(sequence_id id) noexcept {
    update(id, {});
    slots_[id.index].live = false;
    free_.give_back(id.index);
  }

 private:
  struct slot {
    sequence_progress progress;
    std::uint32_t generation;
    bool live;
  };

  fixed_array<slot> slots_;
  index_pool free_;
  std::vector<sequence_id> waiting_;
};

}  // namespace kvcache::detail
