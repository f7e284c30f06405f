#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/core/layer_groups.hpp"
#include "kvcache/core/step_plan.hpp"
#include "kvcache/manager/detail/block_frames.hpp"
#include "kvcache/manager/detail/sequence_states.hpp"
#include "kvcache/table/table_view.hpp"

namespace kvcache::detail {

/// Keeps in fast memory the blocks that are being written, and then those that are read most. Idle blocks move out
/// first, and among equals the oldest. `tables` are the `block_tables`.
///
/// No frame may be both a source and a target of one plan's copies. A new block has nothing to copy, so it trades
/// frames with a cold one at once. An old block takes two steps: a cold one moves out, and the next plan fills its
/// frame.
class block_mover {
  static constexpr std::int64_t review_interval = 8;  // steps
  static constexpr std::size_t moves_per_review = 8;
  /// A block replaces another only if it is read this much more, so that noise does not move blocks to and fro.
  static constexpr float min_gain = 1.5F;

 public:
  block_mover(const manager_config& config, int groups) {
    if (config.slow_blocks == 0) return;
    cold_.reserve(config.blocks - config.slow_blocks);
    hot_.reserve(2 * config.slow_blocks + moves_per_review);
    vacated_.reserve(config.blocks);
    group_reads_.resize(static_cast<std::size_t>(groups));
    sequences_ = config.limits.sequences;
  }

  /// Whether the plan that `move_blocks` last served should have its reads counted.
  [[nodiscard]] bool wants_reads() const noexcept { return step_ % review_interval == 1; }

  /// Adds this step's moves to the plan's copies, and edits the tables. The plan has its rows, but no slots yet.
  void move_blocks(auto& tables, const sequence_states& states, step_plan& plan) {
    block_frames& frames = tables.pool.frames();
    ++step_;
    has_cold_ = true;
    for_each_written(tables, states, plan, [&](block_id block, bool is_new) {
      frames[block].written = step_;
      if (!is_new && !frames.is_fast(block)) hot_.push_back(frames.frame_of(block));
    });
    if (step_ % review_interval == 0) review(tables.pool);
    // A move needs a free frame, which a pool that is full of idle blocks lacks.
    while (tables.pool.free_blocks() < std::ssize(hot_) && tables.pool.prefixes().idle_blocks() > 0)
      tables.pool.reclaim_one();

    for_each_written(tables, states, plan, [&](block_id block, bool is_new) {
      if (is_new && !frames.is_fast(block) && tables.pool.can_move(block)) bring_in_new(tables, block, plan);
    });
    std::erase_if(hot_, [&](block_id frame) { return !bring_in(tables, frames.block_in(frame), plan); });
    for (; !vacated_.empty(); vacated_.pop_back()) frames.give_back(vacated_.back());
  }

  /// `reads` is a batch's `block_reads`. A group that reports none is read in full, and so stays unmeasured.
  void observe(block_frames& frames, std::span<const float> reads) noexcept {
    const auto for_each_block = [&](const auto& visit) {
      for (std::int32_t frame = 0; frame < frames.region(false).end; ++frame) {
        const block_id block = frames.block_in(block_id{frame});
        if (block == no_block || frames[block].group == block_frames::no_group) continue;
        visit(frames[block].heat, group_reads_[static_cast<std::size_t>(frames[block].group)],
              reads[static_cast<std::size_t>(frame)]);
      }
    };
    std::fill(group_reads_.begin(), group_reads_.end(), 0.0F);
    for_each_block([](float /*heat*/, float& in_group, float read) { in_group += read; });
    for_each_block([](float& heat, float in_group, float read) {
      if (in_group > 0) heat = heat == block_frames::unmeasured ? read : heat + (read - heat) / 4;
    });
  }

 private:
  /// Calls `visit(block, is_new)` for each block that the plan's step writes. A new one has no contents yet.
  static void for_each_written(const auto& tables, const sequence_states& states, const step_plan& plan,
                               const auto& visit) {
    const auto visit_linked = [&](block_id block, bool is_new) {
      for (; block != no_block; block = tables.pool.next(block)) visit(block, is_new);
    };
    for (const batch_row& row : plan.rows) {
      const std::int32_t first = row.cache_position(0);
      for (const held_state& state : states.of(row.table_row)) {
        if (state.length > first) visit_linked(state.block, first == 0 || state.length < row.length);
      }
      for (const layer_kind& kind : tables.kinds) {
        for (std::int32_t index = tables.size(row.table_row, kind) - 1; index >= 0; --index) {
          const table_entry entry = tables.entry(row.table_row, kind, index);
          if (entry.first_position < tables.block_start(first)) break;
          visit_linked(entry.block, entry.first_position >= first);
        }
      }
    }
  }

  [[nodiscard]] static float heat_of(const auto& pool, block_id block) noexcept {
    return pool.prefixes().is_idle(pool.frames()[block].first) ? -1 : pool.frames()[block].heat;
  }

  /// Appends the frames of a region's `count` hottest or coldest blocks, of those that may move.
  void list_extremes(const auto& pool, bool is_fast, std::size_t count, std::vector<block_id>& listed) const {
    const block_frames& frames = pool.frames();
    const auto before = std::ssize(listed);
    for (auto [frame, end] = frames.region(is_fast); frame < end; ++frame) {
      if (may_move(pool, frames.block_in(block_id{frame}))) listed.push_back(block_id{frame});
    }
    const auto rank = [&](block_id frame) {
      return std::pair(heat_of(pool, frames.block_in(frame)), frames[frames.block_in(frame)].written);
    };
    const auto last = listed.begin() + lesser(std::ssize(listed), before + static_cast<std::ptrdiff_t>(count));
    std::partial_sort(listed.begin() + before, last, listed.end(),
                      [&](block_id a, block_id b) { return is_fast ? rank(a) < rank(b) : rank(b) < rank(a); });
    listed.erase(last, listed.end());
  }

  [[nodiscard]] bool may_move(const auto& pool, block_id block) const noexcept {
    return block != no_block && pool.frames()[block].written != step_ && pool.frames()[block].moved != step_ &&
           pool.can_move(block);
  }

  /// Lists the slow blocks that are worth bringing in, and forgets the order of the cold ones.
  void review(const auto& pool) {
    const block_frames& frames = pool.frames();
    const position_range slow = frames.region(false);
    cold_.clear();
    if (frames.free_frames(false) == slow.end - slow.begin) return;
    const auto before = std::ssize(hot_);
    list_extremes(pool, false, moves_per_review, hot_);
    const block_id cold = frames.free_frames(true) > 0 ? no_block : coldest(pool);
    const float bar = cold != no_block ? heat_of(pool, cold) * min_gain : -1;
    const auto is_unworthy = [&](block_id frame) {
      return heat_of(pool, frames.block_in(frame)) <= greater(bar, -1.0F);
    };
    hot_.erase(std::find_if(hot_.begin() + before, hot_.end(), is_unworthy), hot_.end());
  }

  /// The fast block to move out next, or `no_block`.
  [[nodiscard]] block_id coldest(const auto& pool) {
    const block_frames& frames = pool.frames();
    while (!cold_.empty() && !may_move(pool, frames.block_in(cold_.back()))) cold_.pop_back();
    if (cold_.empty() && has_cold_) {
      list_extremes(pool, true, cold_.capacity() / 16 + 1, cold_);
      std::reverse(cold_.begin(), cold_.end());
      has_cold_ = !cold_.empty();
    }
    return cold_.empty() ? no_block : frames.block_in(cold_.back());
  }

  void bring_in_new(auto& tables, block_id block, step_plan& plan) {
    block_frames& frames = tables.pool.frames();
    const block_id slow = frames.frame_of(block);
    if (frames.free_frames(true) > 0) {
      relocate(tables, block, frames.take(true));
      frames.give_back(slow);
      return;
    }
    if (coldest(tables.pool) == no_block) return;
    relocate(tables, block, no_block);  // or its table entry would pass for the cold block's
    relocate(tables, block, move_coldest(tables, slow, plan));
  }

  /// Returns whether it has only made room, which the next plan can use.
  bool bring_in(auto& tables, block_id block, step_plan& plan) {
    block_frames& frames = tables.pool.frames();
    if (block == no_block || frames.is_fast(block) || !tables.pool.can_move(block) || frames[block].moved == step_)
      return false;
    if (frames.free_frames(true) > 0) {
      vacated_.push_back(move(tables, block, frames.take(true), plan));
      return false;
    }
    const block_id cold = frames.free_frames(false) > 0 ? coldest(tables.pool) : no_block;
    if (cold == no_block) return false;
    const bool is_written = frames[block].written == step_;
    if (!is_written && heat_of(tables.pool, block) <= heat_of(tables.pool, cold) * min_gain) return false;
    vacated_.push_back(move_coldest(tables, frames.take(false), plan));
    return !is_written;  // a block that is written again will be listed again
  }

  /// As `move`, for the block that `coldest` has just given.
  block_id move_coldest(auto& tables, block_id frame, step_plan& plan) {
    const block_id cold = tables.pool.frames().block_in(cold_.back());
    cold_.pop_back();
    return move(tables, cold, frame, plan);
  }

  /// Copies the block to a frame, and returns the one that it has left.
  block_id move(auto& tables, block_id block, block_id frame, step_plan& plan) const {
    const block_id left = tables.pool.frames().frame_of(block);
    plan.copies.push_back({left, frame});
    tables.pool.frames()[block].moved = step_;
    relocate(tables, block, frame);
    return left;
  }

  /// Gives the block that frame, in every table that has it.
  void relocate(auto& tables, block_id block, block_id frame) const noexcept {
    block_frames& frames = tables.pool.frames();
    const block_frames::record before = frames[block];
    frames.place(block, frame);
    std::int32_t owners = before.group != block_frames::no_group ? tables.pool.owners(before.first) : 0;
    for (int sequence = 0; owners > 0 && sequence < sequences_; ++sequence) {
      const auto table = tables.store.view(before.group);
      const std::int32_t index = find_entry(table, sequence, before.position, tables.block_size);
      if (index == table.size(sequence) || table.entry(sequence, index).block != before.frame) continue;
      tables.store.set(before.group, sequence, index, {frame, before.position});
      --owners;
    }
  }

  std::vector<block_id> cold_;     // fast frames, the coldest last
  std::vector<block_id> hot_;      // slow frames whose blocks should come in
  std::vector<block_id> vacated_;  // free after this plan's copies
  std::vector<float> group_reads_;
  std::int64_t step_ = 0;
  int sequences_ = 0;
  bool has_cold_ = true;  // false once this step has found none
};

}  // namespace kvcache::detail
