#pragma once

#include <concepts>
#include <cstdint>

namespace kvcache {

/// What a budget knows about one block of one sequence, in one layer. Times and distances are in tokens.
struct held_block {
  std::int32_t position = 0;  ///< That of its first token.
  std::int32_t age = 0;       ///< How far that is from the sequence's end.
  std::int32_t gap = 0;       ///< The size of the hole that dropping it would leave.

  // The rest comes from attention. A query *attends* to a block if it gives it at least the mean share of the
  // blocks that could be dropped.
  std::int32_t attended_at = 0;  ///< The position of the last query that did, or else the block's own.
  std::int32_t queries = 0;      ///< Those that were watched while the block was held.
  std::int32_t attended = 0;     ///< Those of them that attended to it.
  float mass = 0;                ///< Its mean share of their attention. A query's weight halves in `half_life`.
};

/// Tells a budget what a block is worth. The least goes first, and the oldest among equals. A ranking that
/// needs only positions has `watches_attention()` return false, and then costs `attend` nothing.
template <class Ranking>
concept block_ranking = std::movable<Ranking> && requires(const Ranking ranking, const held_block& block) {
  { ranking.worth(block) } noexcept -> std::convertible_to<double>;
};

/// Drops the block with the least recent attention.
struct attention_weighted {
  [[nodiscard]] static double worth(const held_block& block) noexcept { return block.queries > 0 ? block.mass : 1; }
};
static_assert(block_ranking<attention_weighted>);

/// Thins out old blocks, so that the holes between them grow with their distance.
struct position_weighted {
  [[nodiscard]] static bool watches_attention() noexcept { return false; }
  [[nodiscard]] static double worth(const held_block& block) noexcept {
    return static_cast<double>(block.gap) / block.age;
  }
};
static_assert(block_ranking<position_weighted>);

}  // namespace kvcache
