#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "kvcache/core/arithmetic.hpp"
#include "kvcache/core/block_heap.hpp"
#include "kvcache/eviction/eviction_policy.hpp"
#include "kvcache/manager/requests.hpp"

namespace kvcache::detail {

/// What a request asks for the blocks that it stores or hits.
struct caching_terms {
  std::int64_t time_to_live = 0;  ///< In nanoseconds, or 0.
  cache_priority priority = cache_priority::normal;
};

/// Decides which idle bundle goes next: those of low priority, then the eviction policy's choice among the normal
/// ones, then those of high priority. It also knows which have expired. Until a request asks for a priority or a
/// time to live, it touches no memory of its own.
template <eviction_policy Eviction>
class reclaim_queue {
 public:
  reclaim_queue(std::size_t blocks, Eviction eviction)
      : eviction_(std::move(eviction)),
        kept_(static_cast<std::int64_t>(blocks)),
        by_deadline_(kept_.size()),
        by_priority_(kept_.size()) {
    eviction_.resize(blocks);
  }

  [[nodiscard]] Eviction& eviction() noexcept { return eviction_; }
  [[nodiscard]] const Eviction& eviction() const noexcept { return eviction_; }

  [[nodiscard]] bool needs_time() const noexcept { return needs_time_; }
  void set_time(std::int64_t now) noexcept { now_ = now; }

  /// Before the terms are first given to a bundle.
  void expect(caching_terms terms) noexcept {
    needs_time_ = needs_time_ || terms.time_to_live != 0;
    has_terms_ = has_terms_ || needs_time_ || terms.priority != cache_priority::normal;
  }

  [[nodiscard]] caching_terms terms_of(block_id bundle) const noexcept {
    return has_terms_ ? kept_[bundle].terms : caching_terms{};
  }

  void store(block_id bundle, caching_terms terms) noexcept {
    if (has_terms_) kept_[bundle].terms = terms;
    eviction_.record(bundle, block_event::stored);
  }

  /// For a bundle that is not idle.
  void raise(block_id bundle, caching_terms asked) noexcept {
    if (!has_terms_) return;
    caching_terms& terms = kept_[bundle].terms;
    terms = {terms.time_to_live == 0 ? 0 : greater(terms.time_to_live, asked.time_to_live),
             greater(terms.priority, asked.priority)};
  }

  void start_idling(block_id bundle) noexcept {
    eviction_.record(bundle, block_event::released);
    if (!has_terms_) return;
    keeping& idle = kept_[bundle];
    idle.order = ++rekept_;
    idle.deadline = now_ + lesser(idle.terms.time_to_live, INT64_MAX - std::max<std::int64_t>(0, now_));
    if (idle.terms.time_to_live != 0) by_deadline_.push(bundle, {idle.deadline, idle.order});
  }

  void stop_idling(block_id bundle) noexcept {
    if (terms_of(bundle).time_to_live != 0) by_deadline_.erase(bundle);
  }

  /// For an idle bundle.
  [[nodiscard]] bool has_expired(block_id bundle, std::int64_t now) const noexcept {
    return terms_of(bundle).time_to_live != 0 && kept_[bundle].deadline <= now;
  }
  [[nodiscard]] block_id first_expired() const noexcept {
    return !by_deadline_.empty() && by_deadline_.first().key.first <= now_ ? by_deadline_.first().block : no_block;
  }

  void offer(block_id bundle) noexcept {
    if (const cache_priority priority = terms_of(bundle).priority; priority != cache_priority::normal) {
      by_priority_.push(bundle, {static_cast<std::int64_t>(priority), kept_[bundle].order});
    } else {
      ++normal_offers_;
      eviction_.offer(bundle);
    }
  }

  void withdraw(block_id bundle) noexcept {
    if (terms_of(bundle).priority != cache_priority::normal) {
      by_priority_.erase(bundle);
    } else {
      --normal_offers_;
      eviction_.withdraw(bundle);
    }
  }

  /// Withdraws and returns one of the bundles on offer.
  [[nodiscard]] block_id take() noexcept {
    if (by_priority_.empty() || (by_priority_.first().key.first > 0 && normal_offers_ > 0)) {
      --normal_offers_;
      return eviction_.take();
    }
    const block_id bundle = by_priority_.first().block;
    by_priority_.erase(bundle);
    return bundle;
  }

 private:
  struct keeping {
    caching_terms terms;
    std::int64_t deadline;
    std::int64_t order;  // of release
  };
  struct ordered {
    std::int64_t first;
    std::int64_t order;
    bool operator<(const ordered& other) const noexcept {
      return first != other.first ? first < other.first : order < other.order;
    }
  };

  Eviction eviction_;
  fixed_array<keeping> kept_;  // [bundle]
  block_heap<ordered> by_deadline_;
  block_heap<ordered> by_priority_;  // the offers that are not normal
  std::int64_t normal_offers_ = 0;
  std::int64_t rekept_ = 0;
  std::int64_t now_ = 0;
  bool has_terms_ = false;
  bool needs_time_ = false;
};

}  // namespace kvcache::detail
