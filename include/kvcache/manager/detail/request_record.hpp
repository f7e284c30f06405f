#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/manager/detail/reclaim_queue.hpp"
#include "kvcache/manager/requests.hpp"

namespace kvcache::detail {

/// What the prefix cache keeps of a live sequence's request.
struct request_record {
  std::size_t prompt_tokens = 0;
  std::size_t read_tokens = 0;
  std::size_t cached_end = 0;  ///< Of the prompt: what was read, and then what has been written.
  std::size_t cache_up_to = 0;
  std::int32_t truncated_from = 0;  ///< The greatest committed length that `truncate` has gone back from.
  bool do_not_cache = false;
  bool is_resumed = false;
  bool rewrites_answers = false;  ///< Its prompt left out the answer of the conversation's last turn.
  bool is_fork = false;
  caching_terms terms{};
  media_owner media{};

  /// A prompt counts for the sequence that first had it.
  [[nodiscard]] bool is_counted() const noexcept { return !is_fork && !is_resumed; }

  [[nodiscard]] block_key key_at(std::int32_t position, std::span<const token_id> tokens) const noexcept {
    return media ? block_key::at(position, tokens, media->ranges) : block_key{tokens, {}, position};
  }

  /// Returns how many more of the prompt's tokens are cached.
  std::size_t note_cached(std::size_t end) noexcept {
    const std::size_t before = cached_end;
    cached_end = std::clamp(end, cached_end, prompt_tokens);
    return is_counted() ? cached_end - before : 0;
  }

  /// The tokens from where the sequence was, up to `end`, were found in the cache. Returns how many more count as read.
  std::size_t note_read(std::size_t end) noexcept {
    const std::size_t added = note_cached(end);
    read_tokens += added;
    return added;
  }

  void note_cut(std::int32_t committed, std::int32_t length) noexcept {
    if (length < committed) truncated_from = greater(truncated_from, committed);
    // Whatever is written in the place of truncated media may be something else.
    if (media && length < media->ranges.back().end) cache_up_to = lesser(cache_up_to, static_cast<std::size_t>(length));
  }

  [[nodiscard]] prompt_usage usage() const noexcept {
    if (!is_counted()) return {};
    return {read_tokens, cached_end - read_tokens, prompt_tokens - cached_end};
  }
};

}  // namespace kvcache::detail
