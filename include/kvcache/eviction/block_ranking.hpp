#pragma once

#include <concepts>
#include <cstdint>

namespace kvcache {

/// What a budget knows about one block of one sequence, in one layer. Times and distances are in tokens.
struct held_block {
  std::int32_t position = 0;  ///< The position of the block's first token.
  std::int32_t age = 0;       ///< The distance from `position` to the end of the sequence.
  std::int32_t gap = 0;       ///< The length of the run of missing tokens that dropping the block would leave.

  // The remaining fields come from attention weights. A query *attends* to a block if it gives the block at least the
  // average weight of all the blocks that could be dropped.
  std::int32_t attended_at = 0;  ///< The position of the last query that attended to the block, or `position`.
  std::int32_t queries = 0;      ///< The number of queries observed while the sequence held the block.
  std::int32_t attended = 0;     ///< How many of those queries attended to the block.
  /// The block's share of attention, as a moving average over queries. A query's weight in the average halves every
  /// `half_life` tokens.
  float mass = 0;
};

/// Scores the blocks of a sequence that exceeds its budget. The block of lowest `worth` is dropped first, and the
/// oldest block breaks a tie. A ranking that needs only positions should define `watches_attention()` to return false,
/// which spares `attend` from collecting attention weights.
template <class Ranking>
concept block_ranking = std::movable<Ranking> && requires(const Ranking ranking, const held_block& block) {
  { ranking.worth(block) } noexcept -> std::convertible_to<double>;
};

/// Drops the block whose recent share of attention is smallest.
struct attention_weighted {
  [[nodiscard]] static double worth(const held_block& block) noexcept { return block.queries > 0 ? block.mass : 1; }
};
static_assert(block_ranking<attention_weighted>);

/// Thins out old blocks, so that the gaps between kept blocks grow with their distance from the end of the sequence.
struct position_weighted {
  [[nodiscard]] static bool watches_attention() noexcept { return false; }
  [[nodiscard]] static double worth(const held_block& block) noexcept {
    return static_cast<double>(block.gap) / block.age;
  }
};
static_assert(block_ranking<position_weighted>);

}  // namespace kvcache
