#pragma once

#include <cstdint>
#include <string_view>

#include "kvcache/core/keep_rule.hpp"

namespace kvcache {

/// Sliding-window attention: a query needs the latest `tokens`, its own included.
struct keep_window {
  static constexpr std::string_view name = "window";
  std::int32_t tokens;

  [[nodiscard]] constexpr std::int32_t first_needed(std::int32_t position) const noexcept {
    return span().first_needed(position);
  }
  [[nodiscard]] constexpr attention_span span() const noexcept { return {.window = tokens}; }
};
static_assert(keep_policy<keep_window>);

}  // namespace kvcache
