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
  struct context {
    block_transfers& manager;
    std::int64_t pool_blocks;
    std::chrono::milliseconds timeout;
    bool has_host_first;  ///< The first store is in host memory.
    bool is_current;      ///< The cache has not been invalidated.
    bool is_short;        ///< A call has found too little room since the last `advance`.
    bool is_draining;     ///< The engine only waits, and so needs no room.
  };

  [[nodiscard]] bool empty() const noexcept { return offloads_.empty(); }

  void start(const std::shared_ptr<offload>& prefix, block_transfers& manager) {
    if (--starts_until_sweep_ == 0) sweep(manager);
    offloads_.emplace_back(prefix)->start(manager);
  }

  /// Every prefix stays pinned while the pool has room, so that writers can go on without the engine's thread. Beyond
  /// `allowance`, or after a shortage, a prefix stays pinned only while it is being copied, or if the first store is
  /// waiting for it. A first store in host memory waits for all its prefixes, and any other only for its next.
  void advance(const context& now) {
    block_transfers& manager = now.manager;
    std::erase_if(offloads_, [&](const auto& each) { return each->unfinished == 0 && each->unpin(manager); });
    std::int64_t room = allowance(now);
    bool first_keeps = true;
    for (const auto& each : offloads_) {
      const bool is_wanted = each->ready_writers > 0;
      const bool is_overdue = now.is_short && each->age() > now.timeout;
      // A writer must not wait for pins that may never come, since it has newer prefixes to write.
      if (each->is_cancelled || (is_wanted && is_overdue)) {
        each->cancel(manager);
        continue;
      }
      const bool is_kept = (each->unfinished & 1U) != 0 && std::exchange(first_keeps, now.has_host_first);
      if (each->is_pinned()) {
        const bool fits = each->pinned_blocks() <= room && !(now.is_short && each->has_seen_shortage(manager));
        if (is_overdue || !(fits || is_kept || is_wanted)) each->unpin(manager);
      } else if (each->unpin(manager) && is_wanted) {
        now.is_current ? each->pin(manager) : each->cancel(manager);  // the pool may hold other weights' blocks
      }
      room -= each->pinned_blocks();
    }
  }

  /// Waits for the blocks that are being copied.
  void cancel(block_transfers& manager) {
    for (const auto& each : offloads_) each->cancel(manager, true);
  }

 private:
  static constexpr std::size_t min_sweep_period = 4096;  // prefixes

  /// How many blocks may stay pinned: a quarter of those that the engine is not using.
  [[nodiscard]] std::int64_t allowance(const context& now) const {
    const std::int64_t available = now.manager.available_blocks();
    std::int64_t pinned = 0;
    for (const auto& each : offloads_) pinned += each->pinned_blocks();
    pinned = lesser(pinned, now.pool_blocks - available);  // the sum counts a shared block many times
    const std::int64_t share = (available + pinned) / 4;
    return now.is_draining || pinned <= share ? INT64_MAX : share;
  }

  /// Cancels each prefix that has left the pool, or whose remaining blocks a newer prefix will write anyway. However
  /// far behind a store is, the pool's size then bounds its queue.
  void sweep(block_transfers& manager) {
    std::set<node_id> covered{no_node};
    for (std::size_t index = offloads_.size(); index-- > 0;) {
      offload& each = *offloads_[index];
      if (each.is_cancelled) continue;
      if (!covered.insert(manager.last_cached(each.prompt())).second && !each.is_pinned()) each.cancel(manager);
    }
    starts_until_sweep_ = greater(min_sweep_period, covered.size());
  }

  std::vector<std::shared_ptr<offload>> offloads_;
  std::size_t starts_until_sweep_ = min_sweep_period;
};

}  // namespace kvcache::detail
