#pragma once

// Finds the prefix hit that a request may use. `state` is a `manager_state`, and is not changed.

#include <cstddef>
#include <cstdint>
#include <span>

#include "kvcache/manager/detail/block_costs.hpp"

namespace kvcache::detail {

/// The part of a prompt that a hit may cover. The last token is left out, since its logits must be computed.
[[nodiscard]] inline std::span<const token_id> reusable(std::span<const token_id> prompt,
                                                        const sequence_retention& retention, int block_size) noexcept {
  return prompt.first(
      lesser(greater(prompt.size(), 1) - 1, static_cast<std::size_t>(retention.longest_hit(block_size))));
}

/// No hit, if it is under `min_tokens`. A hit of all but the prompt's last token counts as the whole prompt.
[[nodiscard]] inline prefix_hit unless_too_short(prefix_hit hit, std::size_t prompt_tokens,
                                                 std::size_t min_tokens) noexcept {
  const auto tokens = static_cast<std::size_t>(hit.tokens);
  return tokens + (tokens + 1 == prompt_tokens ? 1 : 0) >= min_tokens ? hit : prefix_hit{};
}

[[nodiscard]] prefix_hit longest_hit(const auto& state, std::span<const token_id> prompt,
                                     const request_options& options, std::int64_t now) {
  const prompt_ref asked =
      prompt_of(reusable(prompt, state.limits.for_budget(options.budget), state.config.block_size), options);
  return state.prefixes().longest_hit(asked, {.last = state.prefixes().tree().find_root(asked.scope)}, now);
}

[[nodiscard]] prefix_hit look_up(const auto& state, std::span<const token_id> prompt, const request_options& options) {
  return unless_too_short(longest_hit(state, prompt, options, state.now()), prompt.size(),
                          state.config.prompts.min_tokens);
}

/// The longest hit that continues the full blocks of a live sequence, which has `length` tokens of the prompt. It ends
/// inside a block only if there is room to copy that block and read the rest of the prompt: unlike `admit`, a later
/// `reserve` cannot fall back to a shorter hit.
[[nodiscard]] prefix_hit look_ahead(const auto& state, int sequence, std::span<const token_id> prompt,
                                    std::int32_t length) {
  const auto& tables = state.tables;
  prompt_ref asked{{}, reusable(prompt, tables.retention[sequence], tables.block_size), {}};
  if (const media_owner& media = state.requests[sequence].media) asked.media = media->ranges;
  const prefix_hit from{tables.block_start(length), state.requests.cursors.node(sequence)};
  prefix_hit hit = state.prefixes().longest_hit(asked, from, state.now());
  if (hit.tokens > length && hit.tokens != tables.block_start(hit.tokens) &&
      cost_to_admit(tables, hit, extended(0, prompt.size())).blocks > tables.pool.available_blocks()) {
    asked.tokens = asked.tokens.first(static_cast<std::size_t>(tables.block_start(hit.tokens)));
    hit = state.prefixes().longest_hit(asked, from, state.now());
  }
  return unless_too_short(hit, prompt.size(), state.config.prompts.min_tokens);
}

}  // namespace kvcache::detail
