#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kvcache/core/arithmetic.hpp"
#include "kvcache/manager/reclaim_queue.hpp"
#include "kvcache/manager/requests.hpp"

namespace kvcache::detail {

/// What the prefix cache keeps of a live sequence's request.
struct request_record {
  std::size_t prompt_tokens = 0;
  std::size_t read_tokens = 0;
  std::size_t cached_end = 0;  ///< Of the prompt: what was read, and then what has been written.
  std::size_t cache_up_to = 0;
  bool do_not_cache = false;
  bool is_fork = false;  ///< The prompt counts for its parent alone.
  caching_terms terms{};
  media_owner media{};

  [[nodiscard]] block_key key_at(std::int32_t position, std::span<const token_id> tokens) const noexcept {
    return media ? block_key::at(position, tokens, media->ranges) : block_key{tokens, {}, position};
  }

  /// Returns how many more of the prompt's tokens are cached.
  std::size_t note_cached(std::size_t end) noexcept {
    const std::size_t before = cached_end;
    cached_end = std::clamp(end, cached_end, prompt_tokens);
    return is_fork ? 0 : cached_end - before;
  }

  /// Whatever is written in the place of truncated media may be something else.
  void note_cut(std::int32_t length) noexcept {
    if (media && length < media->ranges.back().end) cache_up_to = lesser(cache_up_to, static_cast<std::size_t>(length));
  }

  [[nodiscard]] prompt_usage usage() const noexcept {
    if (is_fork) return {};
    return {read_tokens, cached_end - read_tokens, prompt_tokens - cached_end};
  }
};

}  // namespace kvcache::detail
