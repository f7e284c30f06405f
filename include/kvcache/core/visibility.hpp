#pragma once

#include <cstdint>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/host_device.hpp"

namespace kvcache {

/// The positions `begin` up to, but without, `end`.
struct position_range {
  std::int32_t begin = 0;
  std::int32_t end = 0;

  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr bool empty() const noexcept { return end <= begin; }
  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr bool contains(std::int32_t position) const noexcept {
    return begin <= position && position < end;
  }
};

/// The tokens that a live sequence keeps: its first `sinks` and its latest `window`.
struct token_retention {
  std::int32_t sinks = 0;
  std::int32_t window = 0;  ///< 0 keeps every token.

  /// The position to which a query is rotated to score the sinks: the one it would have if the
  /// kept tokens were renumbered from 0.
  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr std::int32_t sink_position(std::int32_t position) const noexcept {
    return window == 0 ? position : detail::lesser(position, sinks + window - 1);
  }
};

/// The keys that one query sees. Neither range moves backwards as the query's position grows.
struct visible_keys {
  position_range sinks;   ///< Scored with the query rotated to its sink position.
  position_range recent;  ///< Scored with the query itself.
};

/// How far back a layer's queries see. With both 0, they see every earlier key.
struct attention_span {
  std::int32_t window = 0;  ///< A sliding window of so many tokens, the query's own included.
  std::int32_t chunk = 0;   ///< Positions are cut into chunks of so many, and a query sees only its own chunk.

  /// The first position that the query at `position` sees.
  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr std::int32_t first_needed(std::int32_t position) const noexcept {
    const std::int32_t in_window = window == 0 || position < window ? 0 : position - window + 1;
    return chunk == 0 ? in_window : detail::greater(in_window, position - position % chunk);
  }

  friend constexpr bool operator==(attention_span, attention_span) = default;
};

namespace detail {

/// The masking rule of the manager and of every kernel. `limit` is an `attention_span` or a `keep_rule`. It applies to
/// the sinks as if the query were at its sink position.
#ifdef __NVCC__  // A keep rule is only for the host.
#pragma nv_exec_check_disable
#endif
template <class Limit>
[[nodiscard]] KVCACHE_HOST_DEVICE constexpr visible_keys visible_under(const Limit& limit, std::int32_t position,
                                                                       token_retention retention) noexcept {
  const std::int32_t first_recent =
      greater(limit.first_needed(position), attention_span{retention.window}.first_needed(position));
  const std::int32_t first_sink = limit.first_needed(retention.sink_position(position));
  return {.sinks = {first_sink, lesser(retention.sinks, position + 1)},
          .recent = {greater(first_recent, retention.sinks), position + 1}};
}

}  // namespace detail

/// The keys that the query at `position` sees, in a layer with this `span()`.
[[nodiscard]] KVCACHE_HOST_DEVICE constexpr visible_keys visible_from(std::int32_t position, attention_span span,
                                                                      token_retention retention = {}) noexcept {
  return detail::visible_under(span, position, retention);
}

/// The same for a layer that has no chunks. `layer_window` is 0 for full attention.
[[nodiscard]] KVCACHE_HOST_DEVICE constexpr visible_keys visible_from(std::int32_t position, std::int32_t layer_window,
                                                                      token_retention retention = {}) noexcept {
  return visible_from(position, attention_span{layer_window}, retention);
}

namespace detail {

[[nodiscard]] KVCACHE_HOST_DEVICE constexpr position_range intersect(position_range a, position_range b) noexcept {
  return {greater(a.begin, b.begin), lesser(a.end, b.end)};
}

/// Attention reads these ranges one after another, under one softmax. With staged keys, the query's own block is
/// read in f16, as the last two. A query then sees the same values in a prefill chunk as it would in decoding.
enum class key_part : std::uint8_t { sinks, recent, staged_sinks, staged_recent };

[[nodiscard]] KVCACHE_HOST_DEVICE constexpr bool is_sinks(key_part part) noexcept {
  return part == key_part::sinks || part == key_part::staged_sinks;
}
[[nodiscard]] KVCACHE_HOST_DEVICE constexpr bool is_staged(key_part part) noexcept {
  return part >= key_part::staged_sinks;
}

/// One part of the keys that a query sees, up to and including `last`. Windows and chunks count back from `position`.
/// `staged_block` is the block size, or 0 if no key is staged. The range never moves backwards.
[[nodiscard]] KVCACHE_HOST_DEVICE constexpr position_range visible_part(key_part part, std::int32_t position,
                                                                        std::int32_t last, attention_span span,
                                                                        token_retention retention,
                                                                        std::int32_t staged_block) noexcept {
  const visible_keys keys = visible_from(position, span, retention);
  const std::int32_t first_staged = staged_block == 0 ? INT32_MAX : last - last % staged_block;
  return intersect(is_sinks(part) ? position_range{keys.sinks.begin, lesser(retention.sinks, last + 1)}
                                  : position_range{keys.recent.begin, last + 1},
                   is_staged(part) ? position_range{first_staged, INT32_MAX} : position_range{0, first_staged});
}

}  // namespace detail
}  // namespace kvcache
