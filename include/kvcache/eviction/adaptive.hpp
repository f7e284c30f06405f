#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/fixed_array.hpp"
#include "kvcache/eviction/detail/reuse_odds.hpp"
#include "kvcache/eviction/eviction_policy.hpp"

namespace kvcache {

/// Reclaims the block that promises the fewest hits for the time that it would be held. It learns that as it runs,
/// from hits and from the return of blocks that it had given up. It tells blocks apart by how often their
/// conversation has come back, how much the last request added, and how long the answer was.
///
/// Its clock is the number of blocks stored, so equal calls give equal results.
class adaptive {
 public:
  void resize(std::size_t blocks) {
    blocks_ = detail::fixed_array<tracked>(static_cast<std::int64_t>(blocks));
    offered_ = detail::fixed_stack<candidate>(blocks_.size());
    // It looks back at least 16 fillings of the pool, and further for a small one, which empties in seconds.
    const std::size_t reach = std::bit_ceil(
        detail::greater(detail::greater(16 * blocks, detail::lesser(128 * blocks, max_ghosts)), min_reach));
    epoch_bits_ = std::countr_zero(reach / odds::horizon);
    ghosts_ = detail::fixed_array<life>(static_cast<std::int64_t>(detail::lesser(reach, max_ghosts)));
    sampling_ = static_cast<std::uint32_t>(reach / detail::lesser(reach, max_ghosts));
  }

  void introduce(block_id block, block_origin origin) noexcept {
    tracked& stored = blocks_[block];
    remember(stored);
    stored = {.now = {.check = static_cast<std::uint32_t>(origin.hash >> 32U) | 1U},
              .slot = static_cast<std::uint32_t>(origin.hash),
              .parent = origin.parent,
              .depth = index_of(origin.parent) < 0 ? 1 : blocks_[origin.parent].depth + 1};
    if (life& ghost = ghost_of(stored); is_sampled(stored) && ghost.check == stored.now.check) {
      stored.now = std::exchange(ghost, {});
      wanted_again(stored);
      return;
    }
    stored.added = origin.tokens;
    if (index_of(origin.parent) < 0) return;
    tracked& parent = blocks_[origin.parent];
    stored.added += parent.added;
    stored.now.turn = parent.now.turn;
    if (parent.added != 0) return;
    // The request leaves known ground here: either a conversation goes on, or one starts from a common prefix.
    parent.now.branches = bumped(parent.now.branches);
    stored.now.turn = is_common(parent.now) ? 0 : bumped(parent.now.turn);
  }

  void finish(block_id last, std::int32_t answer_tokens) noexcept {
    blocks_[last].request = kind_of(blocks_[last], answer_tokens);
  }

  void record(block_id block, block_event event) noexcept {
    if (event == block_event::reused) wanted_again(blocks_[block]);
    if (event == block_event::released) release(blocks_[block]);
    if (event != block_event::stored || ++clock_ % (std::uint64_t{1} << epoch_bits_) != 0) return;
    odds_.end_epoch();
    runner_up_ = {};
  }

  void offer(block_id block) noexcept {
    tracked& idle = blocks_[block];
    idle.place = static_cast<std::int32_t>(offered_.size());
    offered_.push({idle.order, idle.released_at, block, idle.now.kind});
  }

  void withdraw(block_id block) noexcept {
    const candidate last = offered_.pop();
    if (last.block == block) return;
    offered_[blocks_[block].place] = last;
    blocks_[last.block].place = blocks_[block].place;
  }

  /// The least of the newest offer and a few dozen others, picked evenly. The newest is mostly the parent of the
  /// last block taken, and then needs no search.
  [[nodiscard]] block_id take() noexcept {
    const std::int64_t others = offered_.size() - 1;
    block_id least = offered_[others].block;
    if (rank lowest = rank_of(offered_[others]); runner_up_ < lowest) {
      runner_up_ = {};
      for (std::int64_t left = detail::lesser(others, sample_size); left > 0; --left) {
        golden_ += 0x9E37'79B9U;
        const candidate& other = offered_[others <= sample_size ? left - 1 : golden_ * others >> 32U];
        rank found = rank_of(other);
        if (found < lowest) {
          std::swap(found, lowest);
          least = other.block;
        }
        if (runner_up_ == rank{} || found < runner_up_) runner_up_ = found;
      }
    }
    withdraw(least);
    remember(blocks_[least]);
    return least;
  }

 private:
  using odds = detail::reuse_odds;
  using rank = std::pair<std::int32_t, std::uint64_t>;

  static constexpr std::size_t min_reach = std::size_t{1} << 16U;
  static constexpr std::size_t max_ghosts = std::size_t{1} << 17U;
  static constexpr std::int64_t sample_size = 64;

  /// What outlasts a block's eviction, as its *ghost*.
  struct life {
    std::uint32_t check = 0;        // of its hash, or 0 for none
    std::uint32_t released_in = 0;  // an epoch
    float weight = 0;               // its part in the statistics while it waits, and else 0
    std::uint8_t kind = 0;
    std::uint8_t turn = 0;      // of the conversation, when the block was added
    std::uint8_t returns = 0;   // of the block itself
    std::uint8_t branches = 0;  // different ways in which returns went on from it
  };

  struct tracked {
    life now{};
    std::uint32_t slot = 0;
    block_id parent{};
    std::int32_t depth = 0;
    std::int32_t added = 0;    // new tokens of its request up to here, or 0 if it was known
    std::int32_t request = 0;  // 1 + the kind that the request which is ending gives its blocks
    std::int32_t place = 0;    // in offered_
    std::uint64_t released_at = 0;
    std::uint64_t order = 0;  // of release
  };

  struct candidate {
    std::uint64_t order;
    std::uint64_t released_at;
    block_id block;
    std::uint8_t kind;
  };

  [[nodiscard]] static std::uint8_t bumped(std::uint8_t count) noexcept {
    return static_cast<std::uint8_t>(detail::lesser(count + 1, 255));
  }
  [[nodiscard]] static bool is_common(const life& block) noexcept { return block.branches > 2; }

  /// 0 below `first`, and one more each time that the count grows `bits`-fold in powers of two.
  [[nodiscard]] static std::int32_t level(std::int32_t count, std::int32_t first, int bits,
                                          std::int32_t most) noexcept {
    const auto width =
        static_cast<std::int32_t>(std::bit_width(static_cast<std::uint32_t>(detail::greater(0, count) / first)));
    return detail::lesser((width + bits - 1) / bits, most);
  }

  [[nodiscard]] static std::int32_t kind_of(const tracked& last, std::int32_t answer_tokens) noexcept {
    constexpr auto levels = static_cast<std::int32_t>(odds::levels);
    const std::int32_t turns = level(last.now.turn + last.now.returns, 1, 1, levels - 2);
    return 1 + turns +
           levels * (level(last.added - answer_tokens, 128, 2, levels - 1) +
                     levels * level(answer_tokens, 8, 2, levels - 1));
  }

  /// The last level of turns is for prefixes that several conversations share.
  [[nodiscard]] static std::int32_t common_kind(const life& block) noexcept {
    constexpr auto levels = static_cast<std::int32_t>(odds::levels);
    return levels + levels * level(block.returns, 4, 1, levels - 1);
  }

  /// In a large pool, only some blocks leave ghosts and feed the statistics.
  [[nodiscard]] bool is_sampled(const tracked& block) const noexcept {
    return (block.now.check >> 1U & (sampling_ - 1)) == 0;
  }
  [[nodiscard]] life& ghost_of(const tracked& block) noexcept { return ghosts_[block.slot & (ghosts_.size() - 1)]; }

  void remember(tracked& block) noexcept {
    if (block.now.check != 0 && is_sampled(block)) ghost_of(block) = block.now;
    block.now.check = 0;
  }

  void wanted_again(tracked& block) noexcept {
    life& now = block.now;
    if (now.weight > 0) odds_.came_back(now.kind, epoch() - now.released_in, std::exchange(now.weight, 0));
    now.returns = bumped(now.returns);
    block.added = block.request = 0;
  }

  /// A sequence lets go of its blocks last first, so each hands its request's kind to the one before.
  void release(tracked& block) noexcept {
    life& now = block.now;
    block.order = ++releases_;
    if (now.weight > 0) return;  // it was only held for a transfer
    if (block.request == 0) block.request = kind_of(block, 0);
    if (is_common(now)) block.request = common_kind(now);
    if (block.depth > 1) blocks_[block.parent].request = block.request;
    now.kind = static_cast<std::uint8_t>(std::exchange(block.request, 0) - 1);
    now.released_in = epoch();
    block.released_at = clock_;
    // A request's blocks mostly come back together, so they count as about one trial.
    if (&block != next_of_chain_) chain_ = block.depth;
    next_of_chain_ = block.depth > 1 ? &blocks_[block.parent] : nullptr;
    if (!is_sampled(block)) return;
    now.weight = detail::lesser(1.0F, static_cast<float>(sampling_) / static_cast<float>(detail::greater(1, chain_)));
    odds_.start_waiting(now.kind, now.weight);
  }

  [[nodiscard]] std::uint32_t epoch() const noexcept { return static_cast<std::uint32_t>(clock_ >> epoch_bits_); }

  /// Worths are cut to quarter octaves: a finer difference is noise, and recency should decide.
  [[nodiscard]] rank rank_of(const candidate& block) const noexcept {
    const auto age = static_cast<std::int64_t>(
        detail::lesser(clock_ - block.released_at, std::uint64_t{odds::horizon} << epoch_bits_));
    const float worth = odds_.worth(block.kind, static_cast<float>(age) / static_cast<float>(1 << epoch_bits_));
    return {std::bit_cast<std::int32_t>(worth) >> 21, block.order};
  }

  odds odds_;
  detail::fixed_array<tracked> blocks_;
  detail::fixed_array<life> ghosts_;
  detail::fixed_stack<candidate> offered_;
  int epoch_bits_ = 0;
  std::uint32_t sampling_ = 1;

  std::uint64_t clock_ = 0;
  std::uint64_t releases_ = 0;
  const tracked* next_of_chain_ = nullptr;
  std::int32_t chain_ = 1;    // the length of the one that is being released
  std::uint32_t golden_ = 0;  // multiples of the golden ratio spread evenly
  rank runner_up_{};          // of the last search
};
static_assert(learning_policy<adaptive>);

}  // namespace kvcache
