#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "kvcache/alloc/block_allocator.hpp"
#include "kvcache/core/step_plan.hpp"
#include "kvcache/manager/detail/block_frames.hpp"
#include "kvcache/manager/detail/prefix_cache.hpp"

namespace kvcache::detail {

/// Counts the references to each block, and moves it between free, in use and idle. A layer kind with several groups
/// takes a block for each at once. Those are linked by `next`, and all of the manager treats them as one block, with
/// the id of the first.
template <eviction_policy Eviction, block_allocator Allocator>
class block_pool {
 public:
  block_pool(const manager_config& config, const bookkeeping& sizes, Eviction eviction)
      : allocator_(config.blocks),
        prefixes_(config, sizes, std::move(eviction)),
        frames_(config),
        blocks_(static_cast<std::int64_t>(config.blocks)) {
    copy_targets_.reserve(config.blocks);
  }

  [[nodiscard]] prefix_cache<Eviction>& prefixes() noexcept { return prefixes_; }
  [[nodiscard]] const prefix_cache<Eviction>& prefixes() const noexcept { return prefixes_; }

  [[nodiscard]] block_frames& frames() noexcept { return frames_; }
  [[nodiscard]] const block_frames& frames() const noexcept { return frames_; }

  [[nodiscard]] std::int64_t free_blocks() const noexcept { return static_cast<std::int64_t>(allocator_.available()); }
  [[nodiscard]] std::int64_t available_blocks() const noexcept { return free_blocks() + prefixes_.idle_blocks(); }
  [[nodiscard]] std::uint64_t reclaimed_blocks() const noexcept { return reclaimed_; }
  [[nodiscard]] std::uint64_t expired_blocks() const noexcept { return expired_; }

  /// The linked block of the kind's next group, or `no_block`.
  [[nodiscard]] block_id next(block_id block) const noexcept { return blocks_[block].next; }

  /// Where the block's contents are now: in the source of its copy, until the next step makes that.
  [[nodiscard]] block_id contents_of(block_id block) const noexcept {
    return blocks_[block].copy_source != no_block ? blocks_[block].copy_source : block;
  }

  /// A pending copy from the block is no obstacle: copies are made before a step's writes.
  [[nodiscard]] bool is_writable(block_id block) const noexcept {
    return blocks_[block].owners == 1 && !prefixes_.is_published(block);
  }

  [[nodiscard]] std::int32_t owners(block_id block) const noexcept { return blocks_[block].owners; }

  /// Whether one `release` would make the block free or idle.
  [[nodiscard]] bool has_one_user(block_id block) const noexcept {
    return blocks_[block].owners == 1 && blocks_[block].readers == 0;
  }

  /// The source of the block's pending copy, if nothing else uses either of them, and otherwise `no_block`.
  [[nodiscard]] block_id sole_source_of(block_id block) const noexcept {
    const block_id source = blocks_[block].copy_source;
    const bool is_sole =
        source != no_block && has_one_user(block) && blocks_[source].owners == 0 && blocks_[source].readers == 1;
    return is_sole ? source : no_block;
  }

  /// With slow memory: whether neither a transfer nor a pending copy depends on the block's frame. It may be any of
  /// linked blocks.
  [[nodiscard]] bool can_move(block_id block) const noexcept {
    const block_id first = frames_[block].first;
    return frames_[first].pins == 0 && blocks_[first].readers == 0 && blocks_[first].copy_source == no_block;
  }

  /// Changes the reference count and nothing else, for `cost_to_grow_all`, which changes it back.
  void suppose_owners(block_id block, std::int32_t change) noexcept { blocks_[block].owners += change; }

  /// A new block with one owner. Needs `kind.groups` available blocks.
  [[nodiscard]] block_id take(const layer_kind& kind) noexcept {
    while (free_blocks() < kind.groups) reclaim_one();
    block_id first = no_block;
    block_id* link = &first;
    for (int group = 0; group < kind.groups; ++group) {
      *link = allocator_.take().value_or(no_block);
      if (frames_.is_on()) frames_.assign(*link, first);
      link = &blocks_[*link].next;
    }
    *link = no_block;
    blocks_[first].owners = 1;
    blocks_[first].copy_source = no_block;
    return first;
  }

  /// Copy on write: releases `source`, and returns a new block that the next step fills with its contents.
  [[nodiscard]] block_id take_copy(block_id source, const layer_kind& kind) noexcept {
    const block_id target = take(kind);
    const block_id original = contents_of(source);
    blocks_[target].copy_source = original;
    ++blocks_[original].readers;
    if (!std::exchange(blocks_[target].is_listed, true)) copy_targets_.push_back(target);
    release(source);
    return target;
  }

  void share(block_id block) noexcept {
    if (prefixes_.is_idle(block)) prefixes_.stop_idling(block);
    ++blocks_[block].owners;
  }

  void release(block_id block) noexcept {
    --blocks_[block].owners;
    retire_if_unused(block);
  }

  /// Reclaims idle blocks until the prefix tree has room for a node, or none is left.
  void make_room_for_node() noexcept {
    while (prefixes_.tree().room() == 0 && prefixes_.idle_blocks() > 0) reclaim_one();
  }

  /// The child of `parent` under which to publish a block with this `key`. If a longer child begins with the same
  /// tokens and will stay cached at least as long, it returns that. None if the tree is full.
  [[nodiscard]] node_id node_to_publish(node_id parent, const block_key& key, const media_owner& media,
                                        cache_hints hints) noexcept {
    prefix_tree& tree = prefixes_.tree();
    if (const prefix_tree::match child = tree.closest_child(parent, key); child.tokens == key.size()) {
      if (tree.tokens(child.node).size() == key.tokens.size() || prefixes_.outlasts(child.node, hints))
        return child.node;
    }
    make_room_for_node();
    return tree.room() > 0 ? tree.add_child(parent, key, media) : no_node;
  }

  /// Frees one block that has outlived its time to live, if there is one.
  bool expire_one() noexcept {
    const block_id block = prefixes_.queue().first_expired();
    if (block == no_block) return false;
    expired_ += evict(block, miss_reason::expired);
    return true;
  }

  /// Unpublishes a block, and frees it if it was idle. Returns how many linked blocks that freed.
  std::uint64_t discard(block_id block, miss_reason reason = miss_reason::evicted) noexcept {
    const bool was_idle = prefixes_.is_idle(block);
    prefixes_.unpublish(block, reason);
    return was_idle ? free(block) : 0;
  }

  /// Idle blocks are freed, and the others stay with the sequences that use them.
  void unpublish_all() noexcept {
    for (std::int32_t index = 0; index < blocks_.size(); ++index) {
      if (const block_id block{index}; prefixes_.is_published(block)) discard(block, miss_reason::invalidated);
    }
  }

  /// There must be an idle block.
  void reclaim_one() noexcept {
    if (!expire_one()) reclaimed_ += evict(prefixes_.take_victim(), miss_reason::evicted);
  }

  /// Appends the copies that are due, and releases their sources.
  void take_copies(std::vector<block_copy>& copies) {
    for (const block_id target : copy_targets_) {
      for (block_id from = blocks_[target].copy_source, to = target; from != no_block;
           from = next(from), to = next(to)) {
        copies.push_back({frames_.frame_of(from), frames_.frame_of(to)});
      }
    }
    for (; !copy_targets_.empty(); copy_targets_.pop_back()) {
      blocks_[copy_targets_.back()].is_listed = false;
      end_copy(copy_targets_.back());
    }
  }

 private:
  /// Of linked blocks, only the first uses more than `next`.
  struct block_state {
    block_id next;
    block_id copy_source;
    std::int32_t owners;   // sequences
    std::int32_t readers;  // pending copies
    bool is_listed;        // in copy_targets_
  };

  void retire_if_unused(block_id block) noexcept {
    if (blocks_[block].owners > 0 || blocks_[block].readers > 0) return;
    if (prefixes_.is_published(block)) return prefixes_.start_idling(block);
    free(block);
  }

  void end_copy(block_id target) noexcept {
    const block_id source = std::exchange(blocks_[target].copy_source, no_block);
    if (source == no_block) return;
    --blocks_[source].readers;
    retire_if_unused(source);
  }

  /// Returns how many linked blocks it freed.
  std::uint64_t free(block_id first) noexcept {
    end_copy(first);
    std::uint64_t count = 0;
    for (block_id block = first; block != no_block; block = next(block), ++count) {
      allocator_.give_back(block);
      if (frames_.is_on()) frames_.give_back(frames_.frame_of(block));
    }
    return count;
  }

  /// Frees an idle block, and any checkpoint that is of no use without it.
  std::uint64_t evict(block_id block, miss_reason reason) noexcept {
    const block_id state = prefixes_.state_behind(block);
    const std::uint64_t freed = discard(block, reason);
    return freed + (state != no_block ? discard(state, reason) : 0);
  }

  Allocator allocator_;
  prefix_cache<Eviction> prefixes_;
  block_frames frames_;
  fixed_array<block_state> blocks_;
  std::vector<block_id> copy_targets_;
  std::uint64_t reclaimed_ = 0;
  std::uint64_t expired_ = 0;
};

}  // namespace kvcache::detail
