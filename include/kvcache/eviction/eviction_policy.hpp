#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "kvcache/core/ids.hpp"
#include "kvcache/core/visibility.hpp"

namespace kvcache {

enum class block_event : std::uint8_t {
  stored,    ///< It entered the prefix cache, with new contents.
  reused,    ///< A request hit it.
  released,  ///< The last sequence that held it let go.
};

/// Orders the idle cached blocks, one of which is reclaimed whenever the pool has no free one. The
/// manager offers a block only once no idle one follows it, unless it has slid out of a window.
///
/// A policy that also has `token_retention retention() const` drops tokens of live sequences.
template <class Policy>
concept eviction_policy =
    std::movable<Policy> && requires(Policy policy, std::size_t blocks, block_id block, block_event event) {
      // Called once, first.
      policy.resize(blocks);
      // Never called for a block that is on offer.
      { policy.record(block, event) } noexcept;
      { policy.offer(block) } noexcept;
      { policy.withdraw(block) } noexcept;
      // Withdraws and returns one of the blocks on offer. There is at least one.
      { policy.take() } noexcept -> std::same_as<block_id>;
    };

/// Where a block comes from.
struct block_origin {
  std::uint64_t hash;   ///< Of its whole prefix, so the same whenever that is stored again.
  block_id parent;      ///< The block before it, or −1.
  std::int32_t tokens;  ///< In it.
};

/// An eviction policy that is told more.
template <class Policy>
concept learning_policy =
    eviction_policy<Policy> && requires(Policy policy, block_id block, block_origin origin, std::int32_t tokens) {
      // Just before the block is `stored`. The manager may have ended its last life without `take`.
      { policy.introduce(block, origin) } noexcept;
      // A sequence whose last cached block this is will now be released, after an answer of so many tokens.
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
