#pragma once

#include <cstdint>
#include <string_view>

#include "kvcache/core/keep_rule.hpp"

namespace kvcache {

/// Chunked attention, as in Llama 4: positions are cut into chunks of `tokens`, and a query needs only its own chunk.
struct keep_chunk {
  static constexpr std::string_view name = "chunk";
  std::int32_t tokens;

  [[nodiscard]] constexpr std::int32_t first_needed(std::int32_t position) const noexcept {
    return span().first_needed(position);
  }
  [[nodiscard]] constexpr attention_span span() const noexcept { return {0, tokens}; }
};
static_assert(keep_policy<keep_chunk>);

}  // namespace kvcache
