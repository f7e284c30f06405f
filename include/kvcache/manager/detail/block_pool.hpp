#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "kvcache/alloc/block_allocator.hpp"
#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/core/step_plan.hpp"
#include "kvcache/manager/detail/prefix_cache.hpp"

namespace kvcache::detail {

/// Counts who holds each bundle, and moves it between free, in use and idle. A bundle is one block
/// for each group of a layer family, chained from the first, which names it.
template <eviction_policy Eviction, block_allocator Allocator>
class block_pool {
 public:
  block_pool(const manager_config& config, const bookkeeping& sizes, Eviction eviction)
      : allocator_(config.blocks),
        prefixes_(config, sizes, std::move(eviction)),
        blocks_(static_cast<std::int64_t>(config.blocks)),
        copy_targets_(blocks_.size()) {}

  [[nodiscard]] prefix_cache<Eviction>& prefixes() noexcept { return prefixes_; }
  [[nodiscard]] const prefix_cache<Eviction>& prefixes() const noexcept { return prefixes_; }

  [[nodiscard]] std::int64_t free_blocks() const noexcept { return static_cast<std::int64_t>(allocator_.available()); }
  [[nodiscard]] std::int64_t available_blocks() const noexcept { return free_blocks() + prefixes_.idle_blocks(); }
  [[nodiscard]] std::uint64_t reclaimed_blocks() const noexcept { return reclaimed_; }
  [[nodiscard]] std::uint64_t expired_blocks() const noexcept { return expired_; }

  /// The next block of a bundle, or `no_block`.
  [[nodiscard]] block_id next(block_id block) const noexcept { return blocks_[block].next; }

  /// The bundle that has this one's contents until the next step's copies.
  [[nodiscard]] block_id contents_of(block_id bundle) const noexcept {
    return blocks_[bundle].copy_source != no_block ? blocks_[bundle].copy_source : bundle;
  }

  /// A pending copy from the bundle is no obstacle: copies are made before a step's writes.
  [[nodiscard]] bool is_writable(block_id bundle) const noexcept {
    return blocks_[bundle].owners == 1 && !prefixes_.is_published(bundle);
  }

  /// Whether one `release` would make the bundle free or idle.
  [[nodiscard]] bool has_one_user(block_id bundle) const noexcept {
    return blocks_[bundle].owners == 1 && blocks_[bundle].readers == 0;
  }

  /// Changes the count and nothing else, for working out what several calls in a row would take. Change it back.
  void suppose_owners(block_id bundle, std::int32_t change) noexcept { blocks_[bundle].owners += change; }

  /// A new bundle with one owner. Needs `family.groups` available blocks.
  [[nodiscard]] block_id take(const layer_family& family) noexcept {
    while (free_blocks() < family.groups) reclaim_one();
    block_id first = no_block;
    block_id* link = &first;
    for (int group = 0; group < family.groups; ++group) {
      *link = allocator_.take().value_or(no_block);
      link = &blocks_[*link].next;
    }
    *link = no_block;
    blocks_[first].owners = 1;
    blocks_[first].copy_source = no_block;
    return first;
  }

  /// Trades one hold on `source` for a new bundle that the next step fills with its contents.
  [[nodiscard]] block_id take_copy(block_id source, const layer_family& family) noexcept {
    const block_id target = take(family);
    const block_id original = contents_of(source);
    blocks_[target].copy_source = original;
    ++blocks_[original].readers;
    if (!std::exchange(blocks_[target].is_listed, true)) copy_targets_.push(target);
    release(source);
    return target;
  }

  void share(block_id bundle) noexcept {
    if (prefixes_.is_idle(bundle)) prefixes_.unpark(bundle);
    ++blocks_[bundle].owners;
  }

  void release(block_id bundle) noexcept {
    --blocks_[bundle].owners;
    retire_if_unused(bundle);
  }

  /// Reclaims idle bundles until the prefix tree has room for a node, or none is left.
  void make_room_for_node() noexcept {
    while (prefixes_.tree().room() == 0 && prefixes_.idle_blocks() > 0) reclaim_one();
  }

  /// The child of `parent` on which to publish a block of `key`, or a longer one that serves it already on these
  /// terms. None if the tree is full.
  [[nodiscard]] node_id node_to_publish(node_id parent, const block_key& key, const media_owner& media,
                                        caching_terms terms) noexcept {
    prefix_tree& tree = prefixes_.tree();
    if (const prefix_tree::match child = tree.closest_child(parent, key); child.tokens == key.size()) {
      if (tree.tokens(child.node).size() == key.tokens.size() || prefixes_.outlasts(child.node, terms))
        return child.node;
    }
    make_room_for_node();
    return tree.room() > 0 ? tree.add_child(parent, key, media) : no_node;
  }

  /// Frees one bundle that has outlived its time to live, if there is one.
  bool expire_one() noexcept {
    const block_id bundle = prefixes_.queue().first_expired();
    if (bundle == no_block) return false;
    prefixes_.unpublish(bundle, miss_reason::expired);
    expired_ += free(bundle);
    return true;
  }

  /// The bundles that are in use stay with their holders.
  void unpublish_all() noexcept {
    for (std::int32_t index = 0; index < blocks_.size(); ++index) {
      const block_id bundle{index};
      if (!prefixes_.is_published(bundle)) continue;
      const bool was_idle = prefixes_.is_idle(bundle);
      prefixes_.unpublish(bundle, miss_reason::invalidated);
      if (was_idle) free(bundle);
    }
  }

  /// Replaces `copies` with those that are due, and lets go of their sources.
  void take_copies(std::vector<block_copy>& copies) {
    copies.clear();
    for (const block_id target : copy_targets_) {
      for (block_id from = blocks_[target].copy_source, to = target; from != no_block;
           from = next(from), to = next(to)) {
        copies.push_back({from, to});
      }
    }
    while (!copy_targets_.empty()) {
      const block_id target = copy_targets_.pop();
      blocks_[target].is_listed = false;
      end_copy(target);
    }
  }

 private:
  /// All but `next` describe a bundle, and are kept in its first block.
  struct block_state {
    block_id next;
    block_id copy_source;
    std::int32_t owners;   // sequences
    std::int32_t readers;  // pending copies
    bool is_listed;        // in copy_targets_
  };

  [[KVCACHE_NOINLINE]] void retire_if_unused(block_id bundle) noexcept {
    if (blocks_[bundle].owners > 0 || blocks_[bundle].readers > 0) return;
    if (prefixes_.is_published(bundle)) {
      prefixes_.park(bundle);
    } else {
      free(bundle);
    }
  }

  void end_copy(block_id target) noexcept {
    const block_id source = std::exchange(blocks_[target].copy_source, no_block);
    if (source == no_block) return;
    --blocks_[source].readers;
    retire_if_unused(source);
  }

  /// Returns its number of blocks.
  [[KVCACHE_NOINLINE]] std::uint64_t free(block_id bundle) noexcept {
    end_copy(bundle);
    std::uint64_t count = 0;
    for (block_id block = bundle; block != no_block; block = next(block), ++count) allocator_.give_back(block);
    return count;
  }

  [[KVCACHE_NOINLINE]] void reclaim_one() noexcept {
    if (!expire_one()) reclaimed_ += free(prefixes_.evict());
  }

  Allocator allocator_;
  prefix_cache<Eviction> prefixes_;
  fixed_array<block_state> blocks_;
  fixed_stack<block_id> copy_targets_;
  std::uint64_t reclaimed_ = 0;
  std::uint64_t expired_ = 0;
};

}  // namespace kvcache::detail
