#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/core/arithmetic.hpp"
#include "kvcache/core/compiler.hpp"
#include "kvcache/core/config.hpp"
#include "kvcache/core/fixed_array.hpp"
#include "kvcache/core/layer_groups.hpp"
#include "kvcache/core/visibility.hpp"
#include "kvcache/manager/events.hpp"
#include "kvcache/manager/reclaim_queue.hpp"
#include "kvcache/manager/removal_log.hpp"
#include "kvcache/prefix/prefix_tree.hpp"

namespace kvcache::detail {

struct prefix_hit {
  std::int32_t tokens = 0;
  node_id last = no_node;  ///< The node that holds the last of them.
};

/// Hangs published bundles on the prefix tree, one for each node and layer family, and decides which
/// of the idle ones the eviction policy may take. A bundle is named by its first block.
template <eviction_policy Eviction>
class prefix_cache {
 public:
  [[KVCACHE_COLD]] prefix_cache(const manager_config& config, std::span<const layer_family> families, Eviction eviction)
      : families_(families.begin(), families.end()),
        block_size_(config.block_size),
        tree_(node_capacity(config, families), config.block_size),
        shelves_(std::int64_t{node_capacity(config, families)} * std::ssize(families)),
        listings_(static_cast<std::int64_t>(config.blocks)),
        queue_(config.blocks, std::move(eviction)),
        removals_(config.blocks),
        events_(config.prompts.events) {}

  [[nodiscard]] prefix_tree& tree() noexcept { return tree_; }
  [[nodiscard]] const prefix_tree& tree() const noexcept { return tree_; }
  [[nodiscard]] reclaim_queue<Eviction>& queue() noexcept { return queue_; }
  [[nodiscard]] const reclaim_queue<Eviction>& queue() const noexcept { return queue_; }
  [[nodiscard]] event_queue& events() noexcept { return events_; }
  [[nodiscard]] const event_queue& events() const noexcept { return events_; }
  [[nodiscard]] std::int64_t idle_blocks() const noexcept { return idle_blocks_; }
  [[nodiscard]] bool is_published(block_id bundle) const noexcept { return listings_[bundle].node != no_node; }
  [[nodiscard]] bool is_idle(block_id bundle) const noexcept { return listings_[bundle].idle; }

  [[nodiscard]] block_id bundle_at(node_id node, const layer_family& family) const noexcept {
    return block_id{shelves_[shelf_index(node, family.index)].bundle_plus_one - 1};
  }

  [[nodiscard]] bool is_complete(node_id node) const noexcept {
    return std::all_of(families_.begin(), families_.end(), [&](const layer_family& family) {
      return family.is_staging || bundle_at(node, family) != no_block;
    });
  }

  /// The longest prefix for which every family still has all that the next query sees. A window
  /// family can serve a long prefix and not a shorter one, so each length is tried in turn.
  [[nodiscard]] prefix_hit longest_hit(const prompt_ref& prompt, std::int64_t now) const noexcept {
    prefix_hit best;
    std::int64_t shortest_valid = 0;  // the first length whose query sees none of the gaps so far
    std::int32_t length = 0;
    for (node_id node = tree_.find_root(prompt.scope); node != no_node && length < std::ssize(prompt.tokens);) {
      const prefix_tree::match child = tree_.closest_child(node, prompt.block_at(length, block_size_));
      if (child.tokens < (families_.back().is_staging ? block_size_ : 1)) break;  // staged keys are not cached
      for (const layer_family& family : families_) {
        if (loss_at(child.node, family, now) == miss_reason::none) continue;
        if (family.window == 0) return best;
        shortest_valid = greater(shortest_valid, std::int64_t{length} + block_size_ + family.window - 1);
      }
      length += child.tokens;
      if (length >= shortest_valid) best = {length, child.node};
      node = child.tokens == block_size_ ? child.node : no_node;
    }
    return best;
  }

  /// The last node that a hit has all tokens of. Only such a one passes on or takes on a request's terms: nearly all
  /// prompts share a first token.
  [[nodiscard]] node_id last_whole(prefix_hit hit) const noexcept {
    return std::ssize(tree_.tokens(hit.last)) == (hit.tokens - 1) % block_size_ + 1 ? hit.last : tree_.parent(hit.last);
  }

  /// Why `longest_hit`, which leaves out the prompt's last token, is only `hit` tokens.
  [[nodiscard]] cache_miss explain(const prompt_ref& prompt, std::int32_t hit, std::int64_t now) const noexcept {
    const auto at = [](miss_reason reason, std::int32_t position) {
      return cache_miss{reason, static_cast<std::size_t>(position)};
    };
    std::uint64_t hash = hash_of(prompt.scope);
    node_id node = tree_.find_root(prompt.scope);
    miss_reason loss = miss_reason::none;
    for (std::int32_t length = 0; hit + 1 < std::ssize(prompt.tokens); length += block_size_) {
      const block_key key = prompt.block_at(length, block_size_);
      const prefix_tree::match child = node == no_node ? prefix_tree::match{} : tree_.closest_child(node, key);
      for (const layer_family& family : families_) {
        if (child.tokens == 0 || loss_at(child.node, family, now) == miss_reason::none) continue;
        const miss_reason noted = removals_.find(prompt, length, block_size_, hash, 0);
        loss = bundle_at(child.node, family) == no_block && noted != miss_reason::none
                   ? noted
                   : loss_at(child.node, family, now);
      }
      if (loss != miss_reason::none && length + child.tokens > hit) return at(loss, hit);
      if (child.tokens < block_size_) {
        const std::int32_t end = length + child.tokens;
        if (end + 1 >= std::ssize(prompt.tokens)) break;
        if (const miss_reason noted = removals_.find(prompt, length, block_size_, hash, child.tokens);
            noted != miss_reason::none)
          return at(noted, end);
        const bool goes_on = child.tokens > 0 ? std::ssize(tree_.tokens(child.node)) > child.tokens
                                              : node != no_node && tree_.has_children(node);
        return at(goes_on ? miss_reason::diverged : miss_reason::unseen, end);
      }
      node = child.node;
      hash = tree_.hash(node);
    }
    return at(miss_reason::none, hit);
  }

  /// Appends a `stored` event for each block that events have told of.
  void list_stored(std::vector<cache_event>& events) const {
    for (std::int64_t bundle = 0; bundle < listings_.size(); ++bundle) {
      if (has_events(listings_[bundle])) events.push_back(event_for(cache_event::stored, listings_[bundle].node));
    }
  }

  /// The node has no bundle of this family yet.
  void publish(block_id bundle, node_id node, const layer_family& family, caching_terms terms) noexcept {
    shelves_[shelf_index(node, family.index)].bundle_plus_one = index_of(bundle) + 1;
    listings_[bundle] = {.node = node, .family = static_cast<std::int16_t>(family.index)};
    tree_.hold(node);
    if constexpr (learning_policy<Eviction>) {
      queue_.eviction().introduce(bundle, {.hash = hashed(tree_.hash(node), static_cast<std::uint64_t>(family.index)),
                                           .parent = bundle_at(tree_.parent(node), family),
                                           .tokens = static_cast<std::int32_t>(tree_.tokens(node).size())});
    }
    queue_.store(bundle, terms);
    if (events_.is_on() && has_events(listings_[bundle])) events_.push(event_for(cache_event::stored, node));
  }

  void record_hit(block_id bundle, caching_terms terms) noexcept {
    queue_.raise(bundle, terms);
    queue_.eviction().record(bundle, block_event::reused);
  }

  /// No sequence holds the bundle any more. One that `slid` out of a window may go before its
  /// successors, since a conversation continues from its tail; any other goes after them.
  [[KVCACHE_NOINLINE]] void park(block_id bundle, bool slid) noexcept {
    queue_.start_idling(bundle);
    listings_[bundle].slid = slid;
    set_idle(bundle, true);
  }

  [[KVCACHE_NOINLINE]] void unpark(block_id bundle) noexcept {
    queue_.stop_idling(bundle);
    set_idle(bundle, false);
  }

  /// Unpublishes and returns an idle bundle, of which there is at least one.
  [[nodiscard]] block_id evict() noexcept {
    const block_id bundle = queue_.take();
    listings_[bundle].offered = false;
    unpublish(bundle, miss_reason::evicted);
    return bundle;
  }

  [[KVCACHE_NOINLINE]] void unpublish(block_id bundle, miss_reason reason) noexcept {
    listing& listed = listings_[bundle];
    if (listed.idle) unpark(bundle);
    removals_.note(tree_.hash(tree_.root_of(listed.node)), tree_.hash(listed.node), reason);
    if (events_.is_on() && has_events(listed)) events_.push(event_for(cache_event::removed, listed.node));
    shelves_[shelf_index(listed.node, listed.family)].bundle_plus_one = 0;
    tree_.let_go(std::exchange(listed.node, no_node));
  }

 private:
  /// What one node has of one family.
  struct shelf {
    std::int32_t bundle_plus_one;
    std::int32_t idle_children;
  };

  struct listing {
    node_id node = no_node;
    std::int16_t family = 0;
    bool idle = false;
    bool slid = false;
    bool offered = false;
  };

  /// With full attention a useful node holds a block, and there is a root for each at worst. With
  /// windows alone, the path to a useful tail is mostly nodes whose blocks are gone.
  static std::int32_t node_capacity(const manager_config& config, std::span<const layer_family> families) noexcept {
    const std::int32_t nodes_per_block = families.front().window == 0 ? 2 : 16;
    // Families that share a window need a block each.
    const int sharing = groups_with_window(families, families.front().window) / families.front().groups;
    return nodes_per_block * ceil_div(static_cast<std::int32_t>(config.blocks), sharing) + config.limits.sequences + 1;
  }

  [[nodiscard]] std::int64_t shelf_index(node_id node, int family) const noexcept {
    return node * std::ssize(families_) + family;
  }

  /// Why the node cannot serve the family, if it cannot.
  [[nodiscard]] miss_reason loss_at(node_id node, const layer_family& family, std::int64_t now) const noexcept {
    if (family.is_staging) return miss_reason::none;
    const block_id bundle = bundle_at(node, family);
    if (bundle == no_block) return miss_reason::evicted;
    return queue_.has_expired(bundle, now) && is_idle(bundle) ? miss_reason::expired : miss_reason::none;
  }

  /// Events follow the full blocks of the family with the widest window.
  [[nodiscard]] bool has_events(const listing& listed) const noexcept {
    return listed.node != no_node && listed.family == 0 && std::ssize(tree_.tokens(listed.node)) == block_size_;
  }

  [[nodiscard]] cache_event event_for(cache_event::kind_type kind, node_id node) const noexcept {
    const node_id parent = tree_.parent(node);
    return {kind, tree_.hash(node), parent == tree_.root_of(node) ? 0 : tree_.hash(parent)};
  }

  void set_idle(block_id bundle, bool idle) noexcept {
    listing& listed = listings_[bundle];
    const int change = idle ? 1 : -1;
    listed.idle = idle;
    idle_blocks_ += std::int64_t{change} * families_[static_cast<std::size_t>(listed.family)].groups;
    update_offer(bundle);

    shelf& above = shelves_[shelf_index(tree_.parent(listed.node), listed.family)];
    above.idle_children += change;
    if (above.bundle_plus_one != 0) update_offer(block_id{above.bundle_plus_one - 1});
  }

  [[KVCACHE_NOINLINE]] void update_offer(block_id bundle) noexcept {
    listing& listed = listings_[bundle];
    const bool offered =
        listed.idle && (listed.slid || shelves_[shelf_index(listed.node, listed.family)].idle_children == 0);
    if (offered == std::exchange(listed.offered, offered)) return;
    if (offered) {
      queue_.offer(bundle);
    } else {
      queue_.withdraw(bundle);
    }
  }

  std::vector<layer_family> families_;
  std::int32_t block_size_;
  prefix_tree tree_;
  fixed_array<shelf> shelves_;     // [node][family]
  fixed_array<listing> listings_;  // [bundle]
  reclaim_queue<Eviction> queue_;
  removal_log removals_;
  event_queue events_;
  std::int64_t idle_blocks_ = 0;
};

}  // namespace kvcache::detail
