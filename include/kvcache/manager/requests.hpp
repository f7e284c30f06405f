#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "kvcache/core/ids.hpp"

namespace kvcache {

struct request_options {
  /// Requests share cached tokens only if both of these are equal. Use the salt for a tenant, and
  /// the adapter for whatever changes the keys and values of the same tokens, such as a LoRA.
  std::string_view salt{};
  std::string_view adapter{};

  /// Reserve at most this many of the tokens that are not cached.
  std::size_t chunk = SIZE_MAX;

  /// Under `budget` or `sink_window`: the tokens that this sequence keeps, if fewer than the policy's.
  std::int32_t budget = 0;
};

struct admission {
  sequence_id id;
  std::size_t cached_tokens = 0;    ///< The prompt's leading tokens, which count as committed.
  std::size_t reserved_tokens = 0;  ///< The tokens after them, which the next batch computes.
};

struct cache_statistics {
  std::size_t blocks = 0;       ///< The sum of the next three.
  std::size_t used_blocks = 0;  ///< Held by live sequences.
  std::size_t idle_blocks = 0;  ///< Cached for reuse, and reclaimed on demand.
  std::size_t free_blocks = 0;
  std::size_t sequences = 0;

  // Totals since construction.
  std::uint64_t prompt_tokens = 0;  ///< Of admitted requests.
  std::uint64_t cached_tokens = 0;  ///< Those of them that were reused.
  std::uint64_t reclaimed_blocks = 0;
  std::uint64_t copied_blocks = 0;
  std::uint64_t dropped_blocks = 0;  ///< By budgets.

  friend bool operator==(const cache_statistics&, const cache_statistics&) = default;
};

}  // namespace kvcache
