#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "kvcache/core/ids.hpp"
#include "kvcache/core/visibility.hpp"

namespace kvcache {

enum class block_event : std::uint8_t {
  stored,    ///< The block entered the prefix cache, with new contents.
  reused,    ///< A request's prefix hit included the block.
  released,  ///< The last sequence that used the block released it.
};

/// Chooses which idle cached block to evict when the pool has no free block. The manager *offers* a block when it
/// becomes evictable, and *withdraws* it when it no longer is. A prefix is evicted from its end: an idle block is
/// offered only if no idle block follows it, or if it has slid out of a sliding window.
///
/// A policy that also has `token_retention retention() const` drops tokens of live sequences.
template <class Policy>
concept eviction_policy =
    std::movable<Policy> && requires(Policy policy, std::size_t blocks, block_id block, block_event event) {
      // Called once, before any other function.
      policy.resize(blocks);
      // Never called for a block that is on offer.
      { policy.record(block, event) } noexcept;
      { policy.offer(block) } noexcept;
      { policy.withdraw(block) } noexcept;
      // Chooses an offered block, withdraws it and returns it. Called only when a block is on offer.
      { policy.take() } noexcept -> std::same_as<block_id>;
    };

/// Describes a block that is entering the prefix cache.
struct block_origin {
  /// A hash of the prefix that ends with this block. It is the same each time that prefix is cached.
  std::uint64_t hash;
  block_id parent;      ///< The previous block of the prefix, or −1 for the first.
  std::int32_t tokens;  ///< The number of tokens in the block.
};

/// An eviction policy that is also told each block's prefix and each request's end, so that it can learn from the
/// workload.
template <class Policy>
concept learning_policy =
    eviction_policy<Policy> && requires(Policy policy, block_id block, block_origin origin, std::int32_t tokens) {
      // Called just before the block's `stored` event. The manager may have discarded the block's earlier contents
      // without calling `take`.
      { policy.introduce(block, origin) } noexcept;
      // Called just before a sequence is released, with its last cached block and the number of tokens that it
      // generated.
      { policy.finish(block, tokens) } noexcept;
    };

namespace detail {

template <eviction_policy Policy>
[[nodiscard]] token_retention retention_of(const Policy& policy) {
  if constexpr (requires { policy.retention(); }) {
    return policy.retention();
  } else {
    return {};
  }
}

}  // namespace detail
}  // namespace kvcache
