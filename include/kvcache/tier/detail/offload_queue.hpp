#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/tier/detail/offload.hpp"

namespace kvcache::detail {

/// The prefixes that some store has yet to get, oldest first. It decides which of them stay pinned, on the thread that
/// drives the cache.
class offload_queue {
 public:
  /// What `advance` works with.
  struct surroundings {
    prefix_port& port;
    std::int64_t pool_blocks;
    std::chrono::milliseconds timeout;
    bool has_host_first;  ///< The first store is in host memory.
    bool is_current;      ///< The cache has not been invalidated.
    bool is_short;        ///< A call has found too little room since the last `advance`.
    bool is_draining;     ///< The engine only waits, and so needs no room.
  };

  [[nodiscard]] bool empty() const noexcept { return offloads_.empty(); }

  void start(const std::shared_ptr<offload>& prefix, prefix_port& port) {
    if (--starts_until_sweep_ == 0) sweep(port);
    offloads_.emplace_back(prefix)->start(port);
  }

  /// Every prefix stays pinned while the pool has room, so that its writers need no further call. Beyond `allowance`,
  /// or after a shortage, one stays only while it is being copied, or for the first store: all that it has yet to get
  /// if it is in host memory, and else the next prefix.
  void advance(const surroundings& around) {
    prefix_port& port = around.port;
    std::erase_if(offloads_, [&](const auto& each) { return each->unfinished == 0 && each->unpin(port); });
    std::int64_t room = allowance(around);
    bool first_keeps = true;
    for (const auto& each : offloads_) {
      const bool is_wanted = each->ready_writers > 0;
      const bool is_overdue = around.is_short && each->age() > around.timeout;
      // A writer must not wait for pins that may never come, since it has newer prefixes to write.
      if (each->is_cancelled || (is_wanted && is_overdue)) {
        each->cancel(port);
        continue;
      }
      const bool is_kept = (each->unfinished & 1U) != 0 && std::exchange(first_keeps, around.has_host_first);
      if (each->is_pinned()) {
        const bool fits = each->pinned_blocks() <= room && !(around.is_short && each->has_seen_shortage(port));
        if (is_overdue || !(fits || is_kept || is_wanted)) each->unpin(port);
      } else if (each->unpin(port) && is_wanted) {
        around.is_current ? each->pin(port) : each->cancel(port);  // the pool may hold other weights' blocks
      }
      room -= each->pinned_blocks();
    }
  }

  /// Waits for the blocks that are being copied.
  void cancel(prefix_port& port) {
    for (const auto& each : offloads_) each->cancel(port, true);
  }

 private:
  static constexpr std::size_t min_sweep_period = 4096;  // prefixes

  /// How many blocks may stay pinned: a quarter of those that the engine is not using.
  [[nodiscard]] std::int64_t allowance(const surroundings& around) const {
    const std::int64_t available = around.port.available_blocks();
    std::int64_t pinned = 0;
    for (const auto& each : offloads_) pinned += each->pinned_blocks();
    pinned = lesser(pinned, around.pool_blocks - available);  // the sum counts a shared block many times
    const std::int64_t share = (available + pinned) / 4;
    return around.is_draining || pinned <= share ? INT64_MAX : share;
  }

  /// Cancels the prefixes that have left the pool, wholly or down to a head that a newer one will write. So however far
  /// behind a store is, the pool's size bounds its queue.
  void sweep(prefix_port& port) {
    std::set<node_id> covered{no_node};
    for (std::size_t index = offloads_.size(); index-- > 0;) {
      offload& each = *offloads_[index];
      if (each.is_cancelled) continue;
      if (!covered.insert(port.last_cached(each.prompt())).second && !each.is_pinned()) each.cancel(port);
    }
    starts_until_sweep_ = greater(min_sweep_period, covered.size());
  }

  std::vector<std::shared_ptr<offload>> offloads_;
  std::size_t starts_until_sweep_ = min_sweep_period;
};

}  // namespace kvcache::detail
