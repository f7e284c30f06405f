#pragma once

#include <cstdint>
#include <span>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/prefix/block_key.hpp"

namespace kvcache::detail {

/// The lengths at which one request's state is worth caching. A state costs as much as thousands of tokens, so they are
/// few. All are at a block's end, and none is inside a bidirectional span. The default is none at all.
struct checkpoint_rule {
  std::int32_t prompt_end = 0;  ///< The longest hit that the same prompt could have.
  std::int32_t branch = 0;      ///< Where the prompt left the cached tokens, if there was no checkpoint.
  std::int32_t spacing = 0;
  std::int32_t limit = 0;  ///< Nothing is cached past this.

  /// The last block's end, up to `length`, that is not inside a span.
  [[nodiscard]] static std::int32_t boundary(std::int32_t length, std::int32_t block_size,
                                             std::span<const media_range> media) noexcept {
    length &= -block_size;
    while (const media_range* span = span_around(media, length)) length = span->begin & -block_size;
    return length;
  }

  [[nodiscard]] bool is_spaced(std::int32_t length) const noexcept { return spacing != 0 && length % spacing == 0; }
  [[nodiscard]] bool contains(std::int32_t length) const noexcept {
    return length == prompt_end || length == branch || is_spaced(length);
  }

  /// The first after `length`, or 0.
  [[nodiscard]] std::int32_t next(std::int32_t length, std::span<const media_range> media) const noexcept {
    std::int64_t first = INT64_MAX;
    if (spacing != 0) {
      first = round_up(std::int64_t{length} + 1, spacing);
      for (const media_range& range : media) {
        if (range.is_bidirectional && range.begin < first && first < range.end)
          first = round_up(std::int64_t{range.end}, spacing);
      }
    }
    if (prompt_end > length) first = lesser(first, prompt_end);
    if (branch > length) first = lesser(first, branch);
    return first <= limit ? static_cast<std::int32_t>(first) : 0;
  }
};

}  // namespace kvcache::detail
