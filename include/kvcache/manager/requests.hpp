#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>

#include "kvcache/core/error.hpp"
#include "kvcache/core/ids.hpp"
#include "kvcache/core/keep_rule.hpp"
#include "kvcache/prefix/block_key.hpp"

namespace kvcache {

/// Idle blocks of a lower priority are all reclaimed first. None is kept from a request that needs the room.
enum class cache_priority : std::int8_t { low = -1, normal = 0, high = 1 };

struct request_options {
  /// Requests share cached tokens only if both of these are equal. Use the salt for a tenant, and
  /// the adapter for whatever changes the keys and values of the same tokens, such as a LoRA.
  std::string_view salt{};
  std::string_view adapter{};
  /// In order and without overlap. Requests share the tokens from a range on only if they have the same range.
  std::span<const media_range> media{};

  /// How long its blocks stay cached after their last use. A block keeps the longest time that was asked of it. With 0,
  /// new blocks take the time of the request's hit, or have no limit.
  std::chrono::nanoseconds time_to_live{};
  /// A block keeps the highest that was asked of it.
  cache_priority priority = cache_priority::normal;
  /// It may reuse cached tokens, but none of its own is cached or leaves the pool.
  bool do_not_cache = false;
  /// Only the blocks that end by this position are cached.
  std::size_t cache_up_to = SIZE_MAX;

  /// `admit` reserves at most this many of the tokens that are not cached. `reserve` adds the rest.
  std::size_t chunk = SIZE_MAX;

  /// Under `budget` or `sink_window`: the tokens that this sequence keeps, if fewer than the policy's.
  std::int32_t budget = 0;

  /// The request was preempted, and its prompt is all its tokens so far. It has been counted already, so it adds
  /// nothing to the totals of requests and tokens, has no usage, and is no hit to the reclaim order.
  bool is_resumed = false;
  /// `admit` checks that there is room for the first chunk, but reserves nothing. The sequence holds its hit while it
  /// waits to be scheduled, and can `catch_up` with what others compute meanwhile.
  bool is_deferred = false;

  /// The prompt stands for an encoder's output, and one range of `media` covers it. Its hit may be all of it.
  bool is_encoder = false;
  /// With selective reading: so many of the prompt's first tokens read their context in full.
  std::size_t full_read_tokens = SIZE_MAX;
};

/// One sequence's part of a `reserve` for several.
struct reservation {
  sequence_id id;
  std::size_t tokens = 1;
};

struct admission {
  sequence_id id;
  std::size_t cached_tokens = 0;    ///< The prompt's leading tokens, which count as committed.
  std::size_t reserved_tokens = 0;  ///< The tokens after them, which the next batch computes.
};

/// What became of a prompt's tokens. The cached, written and uncached ones add up to all of them.
struct prompt_usage {
  std::size_t read_tokens = 0;     ///< The older name of `cached_tokens`.
  std::size_t written_tokens = 0;  ///< Computed, and then cached.
  std::size_t uncached_tokens = 0;
  std::size_t cached_tokens = read_tokens;  ///< Reused: the admission's `cached_tokens`, and what `catch_up` skipped.

  friend constexpr bool operator==(const prompt_usage& a, const prompt_usage& b) noexcept {
    return a.read_tokens == b.read_tokens && a.written_tokens == b.written_tokens &&
           a.uncached_tokens == b.uncached_tokens;
  }
  /// A structured binding gets the three counts.
  template <std::size_t Index>
  [[nodiscard]] constexpr std::size_t get() const noexcept {
    return std::array{read_tokens, written_tokens, uncached_tokens}[Index];
  }
};

enum class miss_reason : std::uint8_t {
  none,         ///< All of the prompt that can be reused is cached.
  unseen,       ///< Nothing that goes further is cached or remembered.
  diverged,     ///< A cached prompt has another token, or other media, at this position.
  expired,      ///< What followed outlived its time to live.
  evicted,      ///< What followed was reclaimed.
  invalidated,  ///< What followed was dropped by `invalidate`.
  too_short,    ///< The prompt has fewer than `prompts.min_tokens`.
  no_state,     ///< More keys and values are cached, but no checkpoint of the states to go with them.
};

[[nodiscard]] constexpr std::string_view name_of(miss_reason reason) noexcept {
  constexpr std::string_view names[] = {"none",    "unseen",      "diverged",  "expired",
                                        "evicted", "invalidated", "too_short", "no_state"};
  return names[static_cast<std::size_t>(reason)];
}

struct cache_miss {
  miss_reason reason = miss_reason::none;
  std::size_t position = 0;  ///< Of the prompt's first token that is not cached. A hit may be shorter.

  friend bool operator==(const cache_miss&, const cache_miss&) = default;
};

struct cache_statistics {
  std::size_t blocks = 0;       ///< The sum of the next three.
  std::size_t used_blocks = 0;  ///< Held by live sequences, or by transfers.
  std::size_t idle_blocks = 0;  ///< Cached for reuse, and reclaimed on demand.
  std::size_t free_blocks = 0;
  std::size_t sequences = 0;

  // Totals since construction.
  std::uint64_t requests = 0;        ///< That were admitted, and not resumed.
  std::uint64_t prompt_tokens = 0;   ///< Of those requests.
  std::uint64_t cached_tokens = 0;   ///< Those of them that were reused.
  std::uint64_t written_tokens = 0;  ///< Those that were computed, and then cached.
  std::uint64_t reclaimed_blocks = 0;
  std::uint64_t expired_blocks = 0;
  std::uint64_t copied_blocks = 0;
  std::uint64_t dropped_blocks = 0;  ///< By budgets.
  std::uint64_t lost_events = 0;
  std::uint64_t moved_blocks = 0;  ///< Between fast and slow memory.

  friend bool operator==(const cache_statistics&, const cache_statistics&) = default;
};

namespace detail {

/// The length after `tokens` more. Throws if positions would overflow.
inline std::int32_t extended(std::int32_t length, std::size_t tokens) {
  require(std::cmp_less_equal(tokens, longest_sequence - length), "cannot add ", tokens, " tokens to ", length,
          ": a sequence's positions end at ", longest_sequence);
  return length + static_cast<std::int32_t>(tokens);
}

/// Throws if the options are wrong.
[[nodiscard]] inline prompt_ref prompt_of(std::span<const token_id> tokens, const request_options& options) {
  require(options.time_to_live.count() >= 0, "time_to_live (", options.time_to_live.count(),
          " ns) must not be negative");
  require_between("priority", static_cast<int>(options.priority), -1, 1);
  for (std::int32_t done = 0; const media_range& range : options.media) {
    require(done <= range.begin && range.begin < range.end, "the media range from ", range.begin, " up to ", range.end,
            " must not be empty or begin before ", done);
    require(!range.digest.empty(), "the media range from ", range.begin, " has no digest");
    done = range.end;
  }
  return {{options.salt, options.adapter}, tokens, options.media};
}

}  // namespace detail
}  // namespace kvcache

template <>
struct std::tuple_size<kvcache::prompt_usage> : std::integral_constant<std::size_t, 3> {};
template <std::size_t Index>
struct std::tuple_element<Index, kvcache::prompt_usage> : std::type_identity<std::size_t> {};
