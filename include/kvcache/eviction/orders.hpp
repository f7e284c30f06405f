#pragma once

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

/// Reclaims the block that has been idle longest.
struct lru : ranked<detail::least_recently_used> {};
static_assert(eviction_policy<lru>);

/// Reclaims the block with the fewest hits since it was stored; among equals, as `lru`.
struct lfu : ranked<detail::least_frequently_used> {};
static_assert(eviction_policy<lfu>);

/// Reclaims the block that was stored first.
struct fifo : ranked<detail::first_stored> {};
static_assert(eviction_policy<fifo>);

}  // namespace kvcache
