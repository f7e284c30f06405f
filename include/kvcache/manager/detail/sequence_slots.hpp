#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/core/detail/fixed_array.hpp"
#include "kvcache/core/error.hpp"
#include "kvcache/core/ids.hpp"
#include "kvcache/manager/requests.hpp"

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
  explicit sequence_slots(int capacity) : slots_(capacity), free_(capacity), waiting_(capacity + 1) {}

  [[nodiscard]] bool full() const noexcept { return free_.available() == 0; }
  [[nodiscard]] std::int64_t live() const noexcept { return free_.taken(); }

  /// Replaces `ids` with the sequences that have reserved tokens to prepare, in the order of their first reservation.
  void list_waiting(std::vector<sequence_id>& ids) const {
    ids.clear();
    for (std::int32_t place = waiting_[0].next; place != 0; place = waiting_[place].next)
      ids.push_back({place - 1, slots_[place - 1].generation});
  }

  /// The index of the sequence that `open` would start.
  [[nodiscard]] std::int32_t next_index() const noexcept { return free_.next(); }

  [[nodiscard]] bool is_live(sequence_id id) const noexcept {
    return 0 <= id.index && id.index < slots_.size() && slots_[id.index].live &&
           slots_[id.index].generation == id.generation;
  }

  /// The first live sequence for which `matches(id)` holds.
  [[nodiscard]] std::optional<sequence_id> find(const auto& matches) const {
    for (std::int32_t index = 0; index < slots_.size(); ++index) {
      if (const sequence_id id{index, slots_[index].generation}; slots_[index].live && matches(id)) return id;
    }
    return std::nullopt;
  }

  void require_live(sequence_id id) const {
    require(is_live(id), "sequence ", id.index, " (generation ", id.generation,
            ") is not live: it was released, or never admitted");
  }
  [[nodiscard]] const sequence_progress& at(sequence_id id) const {
    require_live(id);
    return slots_[id.index].progress;
  }

  /// Throws unless the sequences are live, all different, and have positions left for their tokens.
  void check(std::span<const reservation> listed) {
    ++checks_;
    for (const reservation& each : listed) {
      extended(at(each.id).reserved, each.tokens);
      require(std::exchange(slots_[each.id.index].last_check, checks_) != checks_, "sequence ", each.id.index,
              " is listed twice");
    }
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
    link& own = waiting_[id.index + 1];
    if (waits && !waited) {
      own = {.previous = waiting_[0].previous, .next = 0};
      waiting_[own.previous].next = waiting_[0].previous = id.index + 1;
    } else if (waited && !waits) {
      waiting_[own.previous].next = own.next;
      waiting_[own.next].previous = own.previous;
    }
    progress = now;
  }

  void reserve_up_to(sequence_id id, std::int32_t length) noexcept {
    const sequence_progress& progress = slots_[id.index].progress;
    update(id, {progress.committed, progress.prepared, length});
  }

  void mark_all_prepared() noexcept {
    for (std::int32_t place = waiting_[0].next; place != 0; place = waiting_[place].next)
      slots_[place - 1].progress.prepared = slots_[place - 1].progress.reserved;
    waiting_[0] = {};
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
    std::uint64_t last_check = 0;  // the last call of `check` that listed it
  };
  struct link {
    std::int32_t previous;
    std::int32_t next;
  };

  fixed_array<slot> slots_;
  index_pool free_;
  fixed_array<link> waiting_;  // a circular list: its head, and then [sequence]
  std::uint64_t checks_ = 0;
};

}  // namespace kvcache::detail
