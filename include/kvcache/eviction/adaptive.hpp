#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/fixed_array.hpp"
#include "kvcache/eviction/detail/reuse_odds.hpp"
#include "kvcache/eviction/eviction_policy.hpp"

namespace kvcache {

/// Evicts the block with the fewest expected hits for the time that it would stay cached. The policy learns hit rates
/// as it runs, from cache hits and from evicted blocks that are computed again. It sorts blocks into *kinds* by three
/// traits: how many turns their conversation has had, how many tokens the last prompt added, and how long the answer
/// was.
///
/// Time is measured in blocks stored, not in seconds, so the same calls always give the same evictions.
class adaptive {
 public:
  void resize(std::size_t blocks) {
    blocks_ = detail::fixed_array<tracked>(static_cast<std::int64_t>(blocks));
    offered_.reserve(blocks);
    // The history covers at least 16 times the pool's blocks, and more for a small pool, which turns over in seconds.
    const std::size_t history_blocks = std::bit_ceil(
        detail::greater(detail::greater(16 * blocks, detail::lesser(128 * blocks, max_ghosts)), min_history_blocks));
    epoch_bits_ = std::countr_zero(history_blocks / odds::horizon);
    ghosts_ = detail::fixed_array<reuse_state>(static_cast<std::int64_t>(detail::lesser(history_blocks, max_ghosts)));
    sampling_ = static_cast<std::uint32_t>(history_blocks / detail::lesser(history_blocks, max_ghosts));
  }

  void introduce(block_id block, block_origin origin) noexcept {
    tracked& stored = blocks_[block];
    save_ghost(stored);
    stored = {.now = {.fingerprint = static_cast<std::uint32_t>(origin.hash >> 32U) | 1U},
              .slot = static_cast<std::uint32_t>(origin.hash),
              .parent = origin.parent,
              .depth = index_of(origin.parent) < 0 ? 1 : blocks_[origin.parent].depth + 1};
    if (reuse_state& ghost = ghost_of(stored); is_sampled(stored) && ghost.fingerprint == stored.now.fingerprint) {
      stored.now = std::exchange(ghost, {});
      record_reuse(stored);
      return;
    }
    stored.added = origin.tokens;
    if (index_of(origin.parent) < 0) return;
    tracked& parent = blocks_[origin.parent];
    stored.added += parent.added;
    stored.now.turn = parent.now.turn;
    if (parent.added != 0) return;
    // This is the request's first new block. It either continues a conversation or starts one after a shared prefix.
    parent.now.branches = incremented(parent.now.branches);
    stored.now.turn = is_shared_prefix(parent.now) ? 0 : incremented(parent.now.turn);
  }

  void finish(block_id last, std::int32_t answer_tokens) noexcept {
    blocks_[last].request = kind_of(blocks_[last], answer_tokens);
  }

  void record(block_id block, block_event event) noexcept {
    if (event == block_event::reused) record_reuse(blocks_[block]);
    if (event == block_event::released) release(blocks_[block]);
    if (event != block_event::stored || ++clock_ % (std::uint64_t{1} << epoch_bits_) != 0) return;
    odds_.end_epoch();
    runner_up_ = {};
  }

  void offer(block_id block) noexcept {
    tracked& idle = blocks_[block];
    idle.place = static_cast<std::int32_t>(offered_.size());
    offered_.push_back({idle.order, idle.released_at, block, idle.now.kind});
  }

  void withdraw(block_id block) noexcept {
    const candidate last = offered_.back();
    offered_.pop_back();
    if (last.block == block) return;
    offered_[static_cast<std::size_t>(blocks_[block].place)] = last;
    blocks_[last.block].place = blocks_[block].place;
  }

  /// Evicts the lowest-ranked of the newest offered block and an evenly spread sample of the others. The newest offer
  /// is usually the parent of the previous victim. If it ranks no higher than the last search's runner-up, it is
  /// evicted without a new search.
  [[nodiscard]] block_id take() noexcept {
    const std::size_t others = offered_.size() - 1;
    block_id victim = offered_[others].block;
    if (rank lowest = rank_of(offered_[others]); runner_up_ < lowest) {
      runner_up_ = {};
      for (std::size_t left = detail::lesser(others, sample_size); left > 0; --left) {
        golden_ += 0x9E37'79B9U;
        const candidate& other = offered_[others <= sample_size ? left - 1 : golden_ * others >> 32U];
        rank found = rank_of(other);
        if (found < lowest) {
          std::swap(found, lowest);
          victim = other.block;
        }
        if (runner_up_ == rank{} || found < runner_up_) runner_up_ = found;
      }
    }
    withdraw(victim);
    save_ghost(blocks_[victim]);
    return victim;
  }

 private:
  using odds = detail::reuse_odds;
  using rank = std::pair<std::int32_t, std::uint64_t>;

  static constexpr std::size_t min_history_blocks = std::size_t{1} << 16U;
  static constexpr std::size_t max_ghosts = std::size_t{1} << 17U;
  static constexpr std::size_t sample_size = 64;

  /// What is known about the reuse of a block's contents. After eviction it is kept as a *ghost* entry, as in ARC, so
  /// that computing the same prefix again counts as a reuse.
  struct reuse_state {
    std::uint32_t fingerprint = 0;  // the high bits of the prefix hash, or 0 for an empty entry
    std::uint32_t released_in = 0;  // the epoch in which the block was last released
    float weight = 0;               // the block's weight in the statistics while it is idle, and otherwise 0
    std::uint8_t kind = 0;
    std::uint8_t turn = 0;      // the turn of the conversation that added the block
    std::uint8_t returns = 0;   // how often the block was reused
    std::uint8_t branches = 0;  // how many requests appended new blocks right after this one
  };

  struct tracked {
    reuse_state now{};
    std::uint32_t slot = 0;
    block_id parent{};
    std::int32_t depth = 0;
    std::int32_t added = 0;    // the new tokens of its request up to this block, or 0 once it is reused
    std::int32_t request = 0;  // 1 + the kind that the finishing request assigns to its blocks, or 0
    std::int32_t place = 0;    // the index in `offered_`
    std::uint64_t released_at = 0;
    std::uint64_t order = 0;  // a serial number of the last release, which breaks ties
  };

  struct candidate {
    std::uint64_t order;
    std::uint64_t released_at;
    block_id block;
    std::uint8_t kind;
  };

  [[nodiscard]] static std::uint8_t incremented(std::uint8_t count) noexcept {
    return static_cast<std::uint8_t>(detail::lesser(count + 1, 255));
  }
  [[nodiscard]] static bool is_shared_prefix(const reuse_state& block) noexcept { return block.branches > 2; }

  /// Buckets `count` on a logarithmic scale. The result is 0 below `first`, and rises by one at `first` and at each
  /// further factor of 2^`bits`, up to `max_level`.
  [[nodiscard]] static std::int32_t level(std::int32_t count, std::int32_t first, int bits,
                                          std::int32_t max_level) noexcept {
    const auto width =
        static_cast<std::int32_t>(std::bit_width(static_cast<std::uint32_t>(detail::greater(0, count) / first)));
    return detail::lesser((width + bits - 1) / bits, max_level);
  }

  /// Returns 1 + the kind of a request's blocks, given its last block.
  [[nodiscard]] static std::int32_t kind_of(const tracked& last, std::int32_t answer_tokens) noexcept {
    constexpr auto levels = static_cast<std::int32_t>(odds::levels);
    const std::int32_t turns = level(last.now.turn + last.now.returns, 1, 1, levels - 2);
    return 1 + turns +
           levels * (level(last.added - answer_tokens, 128, 2, levels - 1) +
                     levels * level(answer_tokens, 8, 2, levels - 1));
  }

  /// Returns 1 + the kind of a block that several conversations share. The last level of the turns trait is reserved
  /// for such blocks.
  [[nodiscard]] static std::int32_t shared_prefix_kind(const reuse_state& block) noexcept {
    constexpr auto levels = static_cast<std::int32_t>(odds::levels);
    return levels + levels * level(block.returns, 4, 1, levels - 1);
  }

  /// In a large pool, only a sample of the blocks, chosen by hash, get ghost entries and count in the statistics.
  [[nodiscard]] bool is_sampled(const tracked& block) const noexcept {
    return (block.now.fingerprint >> 1U & (sampling_ - 1)) == 0;
  }
  [[nodiscard]] reuse_state& ghost_of(const tracked& block) noexcept {
    return ghosts_[block.slot & (ghosts_.size() - 1)];
  }

  void save_ghost(tracked& block) noexcept {
    if (block.now.fingerprint != 0 && is_sampled(block)) ghost_of(block) = block.now;
    block.now.fingerprint = 0;
  }

  void record_reuse(tracked& block) noexcept {
    reuse_state& now = block.now;
    if (now.weight > 0) odds_.came_back(now.kind, epoch() - now.released_in, std::exchange(now.weight, 0));
    now.returns = incremented(now.returns);
    block.added = block.request = 0;
  }

  /// Assigns a released block its kind, and starts timing how long it stays idle. A sequence releases its blocks from
  /// last to first, so each block passes the request's kind on to its parent.
  void release(tracked& block) noexcept {
    reuse_state& now = block.now;
    block.order = ++releases_;
    if (now.weight > 0) return;  // the block was pinned by a transfer, and still counts as idle
    if (block.request == 0) block.request = kind_of(block, 0);
    if (is_shared_prefix(now)) block.request = shared_prefix_kind(now);
    if (block.depth > 1) blocks_[block.parent].request = block.request;
    now.kind = static_cast<std::uint8_t>(std::exchange(block.request, 0) - 1);
    now.released_in = epoch();
    block.released_at = clock_;
    // A request's blocks are usually reused together, so their weights are chosen to add up to about one observation.
    if (&block != next_to_release_) released_blocks_ = block.depth;
    next_to_release_ = block.depth > 1 ? &blocks_[block.parent] : nullptr;
    if (!is_sampled(block)) return;
    now.weight =
        detail::lesser(1.0F, static_cast<float>(sampling_) / static_cast<float>(detail::greater(1, released_blocks_)));
    odds_.start_waiting(now.kind, now.weight);
  }

  [[nodiscard]] std::uint32_t epoch() const noexcept { return static_cast<std::uint32_t>(clock_ >> epoch_bits_); }

  /// Ranks a block by its expected hit rate, and then by when it was released. The rate is rounded down to four steps
  /// for each doubling, because smaller differences are noise and recency should decide between them.
  [[nodiscard]] rank rank_of(const candidate& block) const noexcept {
    const auto age = static_cast<std::int64_t>(
        detail::lesser(clock_ - block.released_at, std::uint64_t{odds::horizon} << epoch_bits_));
    const float worth = odds_.worth(block.kind, static_cast<float>(age) / static_cast<float>(1 << epoch_bits_));
    return {std::bit_cast<std::int32_t>(worth) >> 21, block.order};
  }

  odds odds_;
  detail::fixed_array<tracked> blocks_;
  detail::fixed_array<reuse_state> ghosts_;
  std::vector<candidate> offered_;
  int epoch_bits_ = 0;
  std::uint32_t sampling_ = 1;

  std::uint64_t clock_ = 0;
  std::uint64_t releases_ = 0;
  const tracked* next_to_release_ = nullptr;
  std::int32_t released_blocks_ = 1;  // the length in blocks of the prefix that is being released
  std::uint32_t golden_ = 0;          // a golden-ratio sequence, which spreads samples evenly
  rank runner_up_{};                  // the second-lowest rank that the last search found
};
static_assert(learning_policy<adaptive>);

}  // namespace kvcache
