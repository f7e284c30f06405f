#pragma once

#include "kvcache/eviction/block_ranking.hpp"
#include "kvcache/eviction/ranked.hpp"

namespace kvcache {
namespace detail {

struct least_recently_used {
  bool operator()(const block_history& a, const block_history& b) const noexcept { return a.used_at < b.used_at; }
};

struct least_frequently_used {
  bool operator()(const block_history& a, const block_history& b) const noexcept {
    return a.hits != b.hits ? a.hits < b.hits : a.used_at < b.used_at;
  }
};

struct first_stored {
  bool operator()(const block_history& a, const block_history& b) const noexcept { return a.stored_at < b.stored_at; }
};

}  // namespace detail

/// Reclaims the block that has been idle longest. As a budget's ranking, it drops the one that has gone
/// longest without attention.
struct lru : ranked<detail::least_recently_used> {
  [[nodiscard]] static double worth(const held_block& block) noexcept { return block.attended_at; }
};
static_assert(eviction_policy<lru> && block_ranking<lru>);

/// Reclaims the block with the fewest hits since it was stored, and breaks ties as `lru` does. As a budget's ranking,
/// it drops the block that the smallest fraction of queries attended to. Using a fraction and not a count keeps new
/// blocks from always losing.
struct lfu : ranked<detail::least_frequently_used> {
  [[nodiscard]] static double worth(const held_block& block) noexcept {
    return (block.attended + 1.0) / (block.queries + 1.0);
  }
};
static_assert(eviction_policy<lfu> && block_ranking<lfu>);

/// Reclaims the block that was stored first. As a budget's ranking, it drops the oldest.
struct fifo : ranked<detail::first_stored> {
  [[nodiscard]] static bool watches_attention() noexcept { return false; }
  [[nodiscard]] static double worth(const held_block& block) noexcept { return block.position; }
};
static_assert(eviction_policy<fifo> && block_ranking<fifo>);

}  // namespace kvcache
