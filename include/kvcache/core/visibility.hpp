#pragma once

#include <cstdint>

#include "kvcache/core/arithmetic.hpp"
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

/// The one masking rule, shared by the manager and every kernel. `layer_window` is 0 for full
/// attention; under retention it acts on the renumbered positions.
[[nodiscard]] KVCACHE_HOST_DEVICE constexpr visible_keys visible_from(std::int32_t position, std::int32_t layer_window,
                                                                      token_retention retention = {}) noexcept {
  using detail::greater;
  const auto first_within = [](std::int32_t window, std::int32_t last) {
    return window == 0 || last < window ? 0 : last - window + 1;
  };
  const std::int32_t first_recent =
      greater(first_within(layer_window, position), first_within(retention.window, position));
  return {.sinks = {first_within(layer_window, retention.sink_position(position)),
                    detail::lesser(retention.sinks, position + 1)},
          .recent = {greater(first_recent, retention.sinks), position + 1}};
}

namespace detail {

[[nodiscard]] KVCACHE_HOST_DEVICE constexpr position_range intersect(position_range a, position_range b) noexcept {
  return {greater(a.begin, b.begin), lesser(a.end, b.end)};
}

/// Attention runs over these in turn, under one softmax. With a staged format, the keys of the query's own
/// block are the last two, so that a query sees the same values in a prefill chunk as it would in decoding.
enum class key_part : std::uint8_t { sinks, recent, staged_sinks, staged_recent };

[[nodiscard]] KVCACHE_HOST_DEVICE constexpr bool is_sinks(key_part part) noexcept {
  return part == key_part::sinks || part == key_part::staged_sinks;
}
[[nodiscard]] KVCACHE_HOST_DEVICE constexpr bool is_staged(key_part part) noexcept {
  return part >= key_part::staged_sinks;
}

/// `staged_block` is the block size, or 0 if no key is staged. The range never moves backwards.
[[nodiscard]] KVCACHE_HOST_DEVICE constexpr position_range visible_part(key_part part, std::int32_t position,
                                                                        std::int32_t layer_window,
                                                                        token_retention retention,
                                                                        std::int32_t staged_block) noexcept {
  const visible_keys keys = visible_from(position, layer_window, retention);
  const std::int32_t first_staged = staged_block == 0 ? INT32_MAX : position - position % staged_block;
  return intersect(is_sinks(part) ? keys.sinks : keys.recent,
                   is_staged(part) ? position_range{first_staged, INT32_MAX} : position_range{0, first_staged});
}

}  // namespace detail
}  // namespace kvcache
