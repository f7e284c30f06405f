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
/// manager offers a block only once taking it would not cut a prefix in the middle.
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
