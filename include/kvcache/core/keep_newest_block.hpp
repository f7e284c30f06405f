#pragma once

#include <cstdint>
#include <string_view>

#include "kvcache/core/keep_rule.hpp"

namespace kvcache {

/// Keeps only the block that a sequence is filling, and never caches it. The staged keys of int8 and int4 have this
/// rule.
struct keep_newest_block {
  static constexpr std::string_view name = "newest block";
  static constexpr std::int32_t tokens = 1;  ///< The manager keeps whole blocks, and so all of that token's.
  static constexpr bool is_cached = false;

  [[nodiscard]] static constexpr std::int32_t first_needed(std::int32_t position) noexcept { return position; }
  [[nodiscard]] static constexpr attention_span span() noexcept { return {.window = 1}; }
};
static_assert(keep_policy<keep_newest_block>);

}  // namespace kvcache
