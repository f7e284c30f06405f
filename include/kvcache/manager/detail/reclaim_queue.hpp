#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/block_heap.hpp"
#include "kvcache/eviction/eviction_policy.hpp"
#include "kvcache/manager/requests.hpp"

namespace kvcache::detail {

/// What a request asks for the blocks that it stores or hits.
struct cache_hints {
  std::int64_t time_to_live = 0;  ///< In nanoseconds, or 0.
  cache_priority priority = cache_priority::normal;

  /// Takes the longer time to live and the higher priority.
  void raise(cache_hints asked) noexcept {
    if (time_to_live != 0) time_to_live = greater(time_to_live, asked.time_to_live);
    priority = greater(priority, asked.priority);
  }
};

/// How likely a later request is to need a cached block. It is `expected` unless a window has passed it.
enum class block_need : std::int8_t {
  none = -2,
  possible = -1,
  expected = 0,
  /// It is expected, and of use only with another block: the next, which a sequence still holds, or a checkpoint's own.
  precedes_held = 1,
};

/// Decides which idle block is reclaimed next: by priority, and within a priority by need. The eviction policy orders
/// the expected blocks of normal priority, and all others go oldest first. It also knows which blocks have expired. The
/// arrays for needs, priorities and times to live are allocated only once they are needed.
template <eviction_policy Eviction>
class reclaim_queue {
 public:
  reclaim_queue(std::size_t blocks, bool has_needs, Eviction eviction)
      : eviction_(std::move(eviction)), blocks_(static_cast<std::int64_t>(blocks)) {
    eviction_.resize(blocks);
    if (has_needs) allow_ranks();
  }

  [[nodiscard]] Eviction& eviction() noexcept { return eviction_; }
  [[nodiscard]] const Eviction& eviction() const noexcept { return eviction_; }

  [[nodiscard]] bool needs_time() const noexcept { return needs_time_; }
  void set_time(std::int64_t now) noexcept { now_ = now; }

  /// Allocates what such hints need. Call it before giving them to a block.
  void allow(cache_hints hints) {
    if (hints.priority != cache_priority::normal) allow_ranks();
    if (!has_hints_ && (hints.time_to_live != 0 || hints.priority != cache_priority::normal)) {
      lifetimes_ = fixed_array<lifetime>(blocks_);
      has_hints_ = true;
    }
    if (!needs_time_ && hints.time_to_live != 0) {
      by_deadline_ = block_heap<std::int64_t>(blocks_);
      needs_time_ = true;
    }
  }

  [[nodiscard]] cache_hints hints_of(block_id block) const noexcept {
    return has_hints_ ? lifetimes_[block].hints : cache_hints{};
  }

  void store(block_id block, cache_hints hints) noexcept {
    if (has_hints_) lifetimes_[block].hints = hints;
    renew(block);
  }

  /// For a block that is not on offer.
  void renew(block_id block) noexcept {
    if (used_at_.size() != 0) used_at_[block] = ++uses_;
  }

  /// Gives a block that is in use the longer time to live and the higher priority.
  void raise(block_id block, cache_hints asked) noexcept {
    if (has_hints_) lifetimes_[block].hints.raise(asked);
  }

  /// A block that is not expected keeps its age, so pinning it for a transfer does not delay its reclaim.
  void start_idling(block_id block, block_need need) noexcept {
    if (need == block_need::expected) renew(block);
    if (hints_of(block).time_to_live == 0) return;
    lifetime& idle = lifetimes_[block];
    idle.deadline = now_ + lesser(idle.hints.time_to_live, INT64_MAX - std::max<std::int64_t>(0, now_));
    by_deadline_.push(block, idle.deadline);
  }

  void stop_idling(block_id block) noexcept {
    if (hints_of(block).time_to_live != 0) by_deadline_.erase(block);
  }

  /// For an idle block.
  [[nodiscard]] bool has_expired(block_id block, std::int64_t now) const noexcept {
    return hints_of(block).time_to_live != 0 && lifetimes_[block].deadline <= now;
  }
  [[nodiscard]] block_id first_expired() const noexcept {
    return !by_deadline_.empty() && by_deadline_.first().key <= now_ ? by_deadline_.first().block : no_block;
  }

  void offer(block_id block, block_need need) noexcept {
    if (const std::int64_t rank = rank_of(block, need); rank != 0) {
      by_rank_.push(block, rank * max_uses + used_at_[block]);
    } else {
      ++normal_offers_;
      eviction_.offer(block);
    }
  }

  /// `need` must be the same as at `offer`.
  void withdraw(block_id block, block_need need) noexcept {
    if (rank_of(block, need) != 0) return by_rank_.erase(block);
    --normal_offers_;
    eviction_.withdraw(block);
  }

  /// Withdraws and returns one of the blocks on offer.
  [[nodiscard]] block_id take() noexcept {
    if (by_rank_.empty() || (by_rank_.first().key > 0 && normal_offers_ > 0)) {
      --normal_offers_;
      return eviction_.take();
    }
    const block_id block = by_rank_.first().block;
    by_rank_.erase(block);
    return block;
  }

 private:
  static constexpr std::int64_t max_uses = std::int64_t{1} << 60U;

  struct lifetime {
    cache_hints hints;
    std::int64_t deadline;
  };

  /// The lowest goes first. Rank 0 is the eviction policy's.
  [[nodiscard]] std::int64_t rank_of(block_id block, block_need need) const noexcept {
    return 4 * static_cast<std::int64_t>(hints_of(block).priority) + static_cast<std::int64_t>(need);
  }

  void allow_ranks() {
    if (used_at_.size() != 0) return;
    by_rank_ = block_heap<std::int64_t>(blocks_);
    used_at_ = fixed_array<std::int64_t>(blocks_);
  }

  Eviction eviction_;
  std::int64_t blocks_;
  fixed_array<lifetime> lifetimes_;    // [block]
  fixed_array<std::int64_t> used_at_;  // [block], counted in `uses_`
  block_heap<std::int64_t> by_deadline_;
  block_heap<std::int64_t> by_rank_;  // the offers that the eviction policy does not see, by rank and then by use
  std::int64_t normal_offers_ = 0;
  std::int64_t uses_ = 0;
  std::int64_t now_ = 0;
  bool has_hints_ = false;
  bool needs_time_ = false;
};

}  // namespace kvcache::detail
