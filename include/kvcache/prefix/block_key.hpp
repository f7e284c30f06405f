#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/ids.hpp"

namespace kvcache {

/// Identifies the image or other media that the placeholder tokens at positions [`begin`, `end`) stand for.
struct media_range {
  std::int32_t begin = 0;
  std::int32_t end = 0;
  std::string_view digest{};  ///< Any bytes that are equal only for equal media.
  /// Its tokens see each other, so no hit or step ends among them. The digest must then cover any text among them too.
  bool is_bidirectional = false;

  friend bool operator==(const media_range&, const media_range&) = default;
};

namespace detail {

/// A request's cache salt and adapter name. Only requests with the same scope share cached blocks. The two strings are
/// compared separately, so ("ab", "c") differs from ("a", "bc").
using scope_ref = std::tuple<std::string_view, std::string_view>;

/// The bidirectional range that a step or hit of `length` tokens would end inside, or null. `media` is sorted.
[[nodiscard]] inline const media_range* span_around(std::span<const media_range> media, std::int32_t length) noexcept {
  const auto found =
      std::partition_point(media.begin(), media.end(), [&](const media_range& range) { return range.end <= length; });
  return found != media.end() && found->is_bidirectional && found->begin < length ? &*found : nullptr;
}

/// `length`, or the start of the bidirectional range that it is inside. The tokens up to there see no later one.
[[nodiscard]] inline std::int32_t before_span(std::span<const media_range> media, std::int32_t length) noexcept {
  const media_range* span = span_around(media, length);
  return span != nullptr ? span->begin : length;
}

/// A copy of a request's media ranges that outlives the request. All the blocks that the request cached share it.
struct owned_media {
  std::string digests;
  std::vector<media_range> ranges;
};
using media_owner = std::shared_ptr<const owned_media>;

[[nodiscard]] inline media_owner own(std::span<const media_range> media) {
  if (media.empty()) return {};
  const auto copy = std::make_shared<owned_media>();
  for (const media_range& range : media) copy->digests += range.digest;
  copy->ranges = std::vector<media_range>(media.begin(), media.end());
  for (const char* next = copy->digests.data(); media_range& range : copy->ranges) {
    range.digest = {next, range.digest.size()};
    next += range.digest.size();
  }
  return copy;
}

/// Distinguishes a block from other blocks that follow the same prefix: its tokens, and the media ranges that begin in
/// it.
struct block_key {
  std::span<const token_id> tokens;
  std::span<const media_range> media;
  std::int32_t position = 0;

  /// The key of the block that holds `tokens` from `position` on. `media` is the whole sequence's, sorted by `begin`.
  [[nodiscard]] static block_key at(std::int32_t position, std::span<const token_id> tokens,
                                    std::span<const media_range> media) noexcept {
    const auto from = [&](std::int64_t first) {
      return std::partition_point(media.begin(), media.end(),
                                  [&](const media_range& range) { return range.begin < first; });
    };
    return {tokens, {from(position), from(position + std::ssize(tokens))}, position};
  }

  [[nodiscard]] std::int32_t size() const noexcept { return static_cast<std::int32_t>(tokens.size()); }
};

/// Counts the leading tokens that two keys for the same position share. The count stops where their media first differ.
/// Only `b` needs a valid `position`.
[[nodiscard]] inline std::int32_t common_tokens(const block_key& a, const block_key& b) noexcept {
  auto count =
      std::mismatch(a.tokens.begin(), a.tokens.end(), b.tokens.begin(), b.tokens.end()).first - a.tokens.begin();
  const auto [of_a, of_b] = std::mismatch(a.media.begin(), a.media.end(), b.media.begin(), b.media.end());
  if (of_a != a.media.end()) count = std::min<std::ptrdiff_t>(count, of_a->begin - b.position);
  if (of_b != b.media.end()) count = std::min<std::ptrdiff_t>(count, of_b->begin - b.position);
  return static_cast<std::int32_t>(count);
}

/// Orders keys lexicographically, so that keys with a common prefix are adjacent. At each position it compares first
/// the media range that begins there, and then the token.
[[nodiscard]] inline bool is_before(const block_key& a, const block_key& b, std::int32_t block_size) noexcept {
  const auto [token_a, token_b] = std::mismatch(a.tokens.begin(), a.tokens.end(), b.tokens.begin(), b.tokens.end());
  const auto [x, y] = std::mismatch(a.media.begin(), a.media.end(), b.media.begin(), b.media.end());
  const std::int32_t in_a = x != a.media.end() ? x->begin % block_size : block_size;
  const std::int32_t in_b = y != b.media.end() ? y->begin % block_size : block_size;
  const std::int32_t first = lesser(in_a, in_b);
  if (first > token_a - a.tokens.begin() || first >= lesser(a.size(), b.size()))
    return token_b != b.tokens.end() && (token_a == a.tokens.end() || *token_a < *token_b);
  if (in_a != in_b) return in_a > in_b;
  return std::tie(x->end, x->digest, x->is_bidirectional) < std::tie(y->end, y->digest, y->is_bidirectional);
}

/// A prompt's tokens, with the scope and the media that its keys and values also depend on.
struct prompt_ref {
  scope_ref scope;
  std::span<const token_id> tokens;
  std::span<const media_range> media;
  bool may_hit_all = false;  ///< For the tiers: it is an encoder's, whose last block counts even if it is not full.

  /// The key of the block that starts at `position`. It has fewer than `block_size` tokens, or none, where the prompt
  /// ends.
  [[nodiscard]] block_key block_at(std::int32_t position, std::int32_t block_size) const noexcept {
    const auto rest = tokens.subspan(lesser(tokens.size(), static_cast<std::size_t>(position)));
    return block_key::at(position, rest.first(lesser(rest.size(), static_cast<std::size_t>(block_size))), media);
  }
};

}  // namespace detail
}  // namespace kvcache
