#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/core/config.hpp"
#include "kvcache/core/step_plan.hpp"
#include "kvcache/manager/detail/prefix_cache.hpp"
#include "kvcache/manager/detail/sequence_slots.hpp"

namespace kvcache::detail {

/// The recurrent and convolution states of all layers after `length` tokens, in linked blocks.
struct held_state {
  std::int32_t length;
  block_id block;
};

/// Each live sequence's states, by length. A sequence with any token has one for its reserved length, which until the
/// next step runs still holds the state at its prepared length. It has earlier ones only for drafts, and for a
/// checkpoint that waits for its commit. For a model without states, every call does nothing.
///
/// `pool` is the `block_pool`. As with `block_tables`, the caller has checked that there is room.
class sequence_states {
 public:
  explicit sequence_states(const manager_config& config)
      : lists_(config.state_parts > 0 ? static_cast<std::size_t>(config.limits.sequences) : 0),
        parts_(config.state_parts) {}

  [[nodiscard]] bool is_on() const noexcept { return parts_ > 0; }
  /// The blocks of one state.
  [[nodiscard]] int parts() const noexcept { return parts_; }

  [[nodiscard]] std::span<const held_state> of(int sequence) const noexcept {
    return is_on() ? lists_[static_cast<std::size_t>(sequence)] : std::span<const held_state>();
  }

  /// The state at exactly that length, or `no_block`.
  [[nodiscard]] block_id at(int sequence, std::int32_t length) const noexcept {
    const auto held = of(sequence);
    const auto found =
        std::partition_point(held.begin(), held.end(), [&](const held_state& each) { return each.length < length; });
    return found != held.end() && found->length == length ? found->block : no_block;
  }

  /// Whether the sequence could go on from `length`.
  [[nodiscard]] bool can_resume(int sequence, const sequence_progress& progress, std::int32_t length) const noexcept {
    return !is_on() || length == 0 || length >= progress.prepared || at(sequence, length) != no_block;
  }

  /// The blocks that `grow` must take.
  [[nodiscard]] std::int64_t cost_to_grow(const auto& pool, int sequence, const sequence_progress& progress,
                                          std::int64_t tokens, bool are_drafts) const noexcept {
    if (!is_on() || tokens == 0) return 0;
    if (are_drafts) return tokens * parts_;
    const bool is_new_step = progress.reserved == progress.prepared;
    return is_new_step && (of(sequence).empty() || pool.owners(of(sequence).back().block) > 1) ? parts_ : 0;
  }

  /// Before a sequence starts, or adds so many drafts. The one call that may throw.
  void make_room(int sequence, std::size_t drafts = 0) {
    if (is_on()) list(sequence).reserve(std::bit_ceil(list(sequence).size() + drafts + 1));
  }

  /// Adds a state, on which the caller has taken a reference, after the sequence's others.
  void append(int sequence, held_state state) noexcept { list(sequence).push_back(state); }

  /// Replaces the sequence's states with the hit's checkpoint.
  void attach(auto& pool, int sequence, prefix_hit hit, cache_hints hints, bool is_resumed) noexcept {
    if (!is_on()) return;
    const block_id block = pool.prefixes().state_at(hit.last);
    pool.share(block);
    pool.prefixes().record_hit(block, hints, is_resumed);
    clear(pool, sequence);
    append(sequence, {hit.tokens, block});
  }

  void fork(auto& pool, int parent, int child) noexcept {
    for (const held_state& shared : of(parent)) {
      pool.share(shared.block);
      append(child, shared);
    }
  }

  /// Readies the states for `tokens` more. A step updates its state in place, unless that is shared, comes before
  /// drafts, or is a checkpoint. A checkpoint is only worth a hit, so it is given up if its copy would take more than
  /// the `spare` blocks, from which the copy is subtracted.
  void grow(auto& pool, int sequence, const sequence_progress& progress, std::int32_t tokens, bool are_drafts,
            bool awaits_checkpoint, std::int64_t& spare) noexcept {
    if (!is_on() || tokens == 0) return;
    const layer_kind& kind = pool.prefixes().state_kind();
    std::vector<held_state>& held = list(sequence);
    const bool is_new_step = progress.reserved == progress.prepared;
    block_id block = no_block;
    if (held.empty()) {
      block = pool.take(kind);
    } else if (is_new_step && (are_drafts || (awaits_checkpoint && claim(spare)))) {
      pool.share(held.back().block);
      block = pool.take_copy(held.back().block, kind);
    } else {
      block = is_new_step ? made_writable(pool, held.back().block, spare) : held.back().block;
      held.pop_back();
    }
    for (std::int32_t draft = is_new_step ? 1 : 0; are_drafts && draft < tokens; ++draft)
      held.push_back({progress.reserved + draft, pool.take(kind)});
    held.push_back({progress.reserved + tokens, block});
  }

  /// The blocks that `give_up_checkpoints` could free.
  [[nodiscard]] std::int64_t blocks_for_checkpoints(const auto& pool) const noexcept {
    std::int64_t blocks = 0;
    for (const std::vector<held_state>& held : lists_)
      blocks += !held.empty() && pool.sole_source_of(held.back().block) != no_block ? parts_ : 0;
    return blocks;
  }

  /// Until so many blocks are available, has sequences update in place the checkpoints that they were about to copy.
  void give_up_checkpoints(auto& pool, std::int64_t wanted) noexcept {
    for (auto held = lists_.begin(); held != lists_.end() && pool.available_blocks() < wanted; ++held) {
      const block_id checkpoint = held->empty() ? no_block : pool.sole_source_of(held->back().block);
      if (checkpoint == no_block) continue;
      pool.share(checkpoint);
      if (pool.prefixes().is_published(checkpoint)) pool.discard(checkpoint);
      pool.release(std::exchange(held->back().block, checkpoint));
    }
  }

  /// `can_resume` must hold.
  void truncate(auto& pool, int sequence, const sequence_progress& progress, std::int32_t length) noexcept {
    if (!is_on() || length == progress.reserved) return;
    // Unless the state at `length` is there already, it is the one that the next step would have begun with.
    if (length > progress.prepared || (length == progress.prepared && length > 0 && at(sequence, length) == no_block)) {
      const block_id last = list(sequence).back().block;
      release_if(pool, sequence, [&](held_state each) { return each.length >= length && each.block != last; });
      list(sequence).back().length = length;
    } else {
      release_if(pool, sequence, [&](held_state each) { return each.length > length; });
    }
  }

  /// Keeps the states of the path's drafts, under their new lengths, and releases those of the tree's others.
  void accept(auto& pool, int sequence, const draft_path& path) noexcept {
    if (!is_on()) return;
    const auto drafts = std::span(path.drafts).first(static_cast<std::size_t>(path.count));
    release_if(pool, sequence, [&](held_state each) {
      return each.length > path.first &&
             !std::binary_search(drafts.begin(), drafts.end(), each.length - path.first - 1);
    });
    for (std::int32_t length = path.first; held_state& each : list(sequence)) {
      if (each.length > path.first) each.length = ++length;
    }
  }

  void release_before(auto& pool, int sequence, std::int32_t length) noexcept {
    release_if(pool, sequence, [&](held_state each) { return each.length < length; });
  }
  void clear(auto& pool, int sequence) noexcept { release_before(pool, sequence, INT32_MAX); }

  /// Gives each of the plan's rows its states.
  void list_states(const auto& pool, step_plan& plan) const {
    plan.state_blocks.clear();
    plan.zeroed_blocks.clear();
    for (batch_row& row : plan.rows) {
      row.states = {static_cast<std::int32_t>(std::ssize(plan.state_blocks) / parts_), 0};
      for (const held_state& each : of(row.table_row)) {
        if (each.length <= row.cache_position(0)) continue;
        ++row.states.count;
        for (block_id part = each.block; part != no_block; part = pool.next(part))
          plan.state_blocks.push_back(pool.frames().frame_of(part));
      }
      if (row.cache_position(0) == 0)
        plan.zeroed_blocks.insert(plan.zeroed_blocks.end(), plan.state_blocks.end() - parts_, plan.state_blocks.end());
    }
  }

 private:
  [[nodiscard]] std::vector<held_state>& list(int sequence) noexcept {
    return lists_[static_cast<std::size_t>(sequence)];
  }

  [[nodiscard]] bool claim(std::int64_t& spare) const noexcept {
    if (spare < parts_) return false;
    spare -= parts_;
    return true;
  }

  [[nodiscard]] block_id made_writable(auto& pool, block_id block, std::int64_t& spare) const noexcept {
    if (pool.is_writable(block)) return block;
    if (pool.owners(block) > 1 || claim(spare)) return pool.take_copy(block, pool.prefixes().state_kind());
    pool.discard(block);
    return block;
  }

  void release_if(auto& pool, int sequence, const auto& is_unwanted) noexcept {
    if (!is_on()) return;
    std::erase_if(list(sequence), [&](held_state each) {
      if (!is_unwanted(each)) return false;
      pool.release(each.block);
      return true;
    });
  }

  std::vector<std::vector<held_state>> lists_;  // [sequence]
  int parts_;
};

}  // namespace kvcache::detail
