#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/block_heap.hpp"
#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/eviction/eviction_policy.hpp"
#include "kvcache/manager/requests.hpp"

namespace kvcache::detail {

/// What a request asks for the blocks that it stores or hits.
struct caching_terms {
  std::int64_t time_to_live = 0;  ///< In nanoseconds, or 0.
  cache_priority priority = cache_priority::normal;
};

/// How likely a later request is to need a cached block. All are `expected`, but for those that a window has passed.
enum class block_need : std::int8_t {
  none = -2,
  possible = -1,
  expected = 0,
  precedes_held = 1,  ///< It is expected, and of use only with the next block, which a sequence still holds.
};

/// Decides which idle bundle goes next: by priority, and within a priority by need. The eviction policy chooses among
/// the normal ones that are expected, and the others go oldest first. It also knows which have expired. What only
/// windows, priorities and times to live use is allocated when the first of them is seen.
template <eviction_policy Eviction>
class reclaim_queue {
 public:
  reclaim_queue(std::size_t blocks, bool has_windows, Eviction eviction)
      : eviction_(std::move(eviction)), blocks_(static_cast<std::int64_t>(blocks)) {
    eviction_.resize(blocks);
    if (has_windows) allow_ranks();
  }

  [[nodiscard]] Eviction& eviction() noexcept { return eviction_; }
  [[nodiscard]] const Eviction& eviction() const noexcept { return eviction_; }

  [[nodiscard]] bool needs_time() const noexcept { return needs_time_; }
  void set_time(std::int64_t now) noexcept { now_ = now; }

  /// Before the terms are first given to a bundle.
  void expect(caching_terms terms) {
    if (terms.priority != cache_priority::normal) allow_ranks();
    if (!has_terms_ && (terms.time_to_live != 0 || terms.priority != cache_priority::normal)) {
      kept_ = fixed_array<keeping>(blocks_);
      has_terms_ = true;
    }
    if (!needs_time_ && terms.time_to_live != 0) {
      by_deadline_ = block_heap<std::int64_t>(blocks_);
      needs_time_ = true;
    }
  }

  [[nodiscard]] caching_terms terms_of(block_id bundle) const noexcept {
    return has_terms_ ? kept_[bundle].terms : caching_terms{};
  }

  void store(block_id bundle, caching_terms terms) noexcept {
    if (has_terms_) kept_[bundle].terms = terms;
    renew(bundle);
    eviction_.record(bundle, block_event::stored);
  }

  /// For a bundle that is not idle.
  void reuse(block_id bundle) noexcept {
    renew(bundle);
    eviction_.record(bundle, block_event::reused);
  }

  /// For a bundle that is not idle.
  void raise(block_id bundle, caching_terms asked) noexcept {
    if (!has_terms_) return;
    caching_terms& terms = kept_[bundle].terms;
    terms = {terms.time_to_live == 0 ? 0 : greater(terms.time_to_live, asked.time_to_live),
             greater(terms.priority, asked.priority)};
  }

  /// A bundle that is not expected keeps its age, so a transfer's hold on it changes nothing.
  void start_idling(block_id bundle, block_need need) noexcept {
    eviction_.record(bundle, block_event::released);
    if (need == block_need::expected) renew(bundle);
    if (terms_of(bundle).time_to_live == 0) return;
    keeping& idle = kept_[bundle];
    idle.deadline = now_ + lesser(idle.terms.time_to_live, INT64_MAX - std::max<std::int64_t>(0, now_));
    by_deadline_.push(bundle, idle.deadline);
  }

  void stop_idling(block_id bundle) noexcept {
    if (terms_of(bundle).time_to_live != 0) by_deadline_.erase(bundle);
  }

  /// For an idle bundle.
  [[nodiscard]] bool has_expired(block_id bundle, std::int64_t now) const noexcept {
    return terms_of(bundle).time_to_live != 0 && kept_[bundle].deadline <= now;
  }
  [[nodiscard]] block_id first_expired() const noexcept {
    return !by_deadline_.empty() && by_deadline_.first().key <= now_ ? by_deadline_.first().block : no_block;
  }

  void offer(block_id bundle, block_need need) noexcept {
    if (const std::int64_t rank = rank_of(bundle, need); rank != 0) {
      by_rank_.push(bundle, rank * max_uses + used_at_[bundle]);
    } else {
      ++normal_offers_;
      eviction_.offer(bundle);
    }
  }

  /// `need` is the one that it was offered with.
  void withdraw(block_id bundle, block_need need) noexcept {
    if (rank_of(bundle, need) != 0) {
      by_rank_.erase(bundle);
    } else {
      --normal_offers_;
      eviction_.withdraw(bundle);
    }
  }

  /// Withdraws and returns one of the bundles on offer.
  [[nodiscard]] block_id take() noexcept {
    if (by_rank_.empty() || (by_rank_.first().key > 0 && normal_offers_ > 0)) {
      --normal_offers_;
      return eviction_.take();
    }
    const block_id bundle = by_rank_.first().block;
    by_rank_.erase(bundle);
    return bundle;
  }

 private:
  static constexpr std::int64_t max_uses = std::int64_t{1} << 60U;

  struct keeping {
    caching_terms terms;
    std::int64_t deadline;
  };

  /// The lowest goes first. Rank 0 is the eviction policy's.
  [[nodiscard]] std::int64_t rank_of(block_id bundle, block_need need) const noexcept {
    return 4 * static_cast<std::int64_t>(terms_of(bundle).priority) + static_cast<std::int64_t>(need);
  }

  [[KVCACHE_COLD]] void allow_ranks() {
    if (used_at_.size() != 0) return;
    by_rank_ = block_heap<std::int64_t>(blocks_);
    used_at_ = fixed_array<std::int64_t>(blocks_);
  }

  void renew(block_id bundle) noexcept {
    if (used_at_.size() != 0) used_at_[bundle] = ++uses_;
  }

  Eviction eviction_;
  std::int64_t blocks_;
  fixed_array<keeping> kept_;          // [bundle]
  fixed_array<std::int64_t> used_at_;  // [bundle], counted in `uses_`
  block_heap<std::int64_t> by_deadline_;
  block_heap<std::int64_t> by_rank_;  // the offers that the eviction policy does not see, by rank and then by use
  std::int64_t normal_offers_ = 0;
  std::int64_t uses_ = 0;
  std::int64_t now_ = 0;
  bool has_terms_ = false;
  bool needs_time_ = false;
};

}  // namespace kvcache::detail
