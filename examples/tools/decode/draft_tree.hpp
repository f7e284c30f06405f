#pragma once

#include <cstddef>
#include <cstdint>
#include <kvcache/core/ids.hpp>
#include <span>
#include <vector>

namespace decode {

/// Guesses at how a text goes on.
struct draft_tree {
  std::vector<kvcache::token_id> tokens;
  std::vector<std::int32_t> parents;  ///< An earlier draft, or −1 for the text's last token.

  /// The draft that has `token` after `parent`, or −1.
  [[nodiscard]] std::int32_t child(std::int32_t parent, kvcache::token_id token) const;
};

/// Finds where the end of `text` occurred before, and merges what followed there into a tree. It has the likeliest
/// `most` drafts, none deeper than `depth`, and none that is too unlikely to pay for its share of a step.
[[nodiscard]] draft_tree look_up_drafts(std::span<const kvcache::token_id> text, std::size_t most, std::size_t depth);

}  // namespace decode
