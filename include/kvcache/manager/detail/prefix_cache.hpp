#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/core/config.hpp"
#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/core/detail/fixed_array.hpp"
#include "kvcache/core/layer_groups.hpp"
#include "kvcache/core/visibility.hpp"
#include "kvcache/manager/detail/reclaim_queue.hpp"
#include "kvcache/manager/detail/removal_log.hpp"
#include "kvcache/manager/detail/resume_points.hpp"
#include "kvcache/manager/events.hpp"
#include "kvcache/prefix/detail/prefix_tree.hpp"
#include "kvcache/table/detail/bookkeeping.hpp"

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
  [[KVCACHE_COLD]] prefix_cache(const manager_config& config, const bookkeeping& sizes, Eviction eviction)
      : families_(sizes.families.begin(), sizes.families.end()),
        block_size_(config.block_size),
        tree_(sizes.nodes(), config.block_size),
        shelves_(sizes.nodes() * std::ssize(families_)),
        listings_(sizes.blocks),
        resume_points_(config, families_, sizes.nodes()),
        children_(resume_points_.has_windows() ? shelves_.size() : 0),
        queue_(config.blocks, resume_points_.has_windows(), std::move(eviction)),
        removals_(sizes.removals()),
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
  /// It is idle, and among the first to be reclaimed.
  [[nodiscard]] bool is_unneeded(block_id bundle) const noexcept {
    return is_idle(bundle) && listings_[bundle].need != block_need::expected;
  }

  [[nodiscard]] block_id bundle_at(node_id node, const layer_family& family) const noexcept {
    return block_id{shelves_[shelf_index(node, family.index)].bundle_plus_one - 1};
  }

  /// Whether the node has all its blocks, and keeps them at least as long as `terms` would.
  [[nodiscard]] bool outlasts(node_id node, caching_terms terms) const noexcept {
    return std::all_of(families_.begin(), families_.end(), [&](const layer_family& family) {
      const block_id bundle = bundle_at(node, family);
      return family.is_staging || (bundle != no_block && queue_.terms_of(bundle).time_to_live == 0 &&
                                   queue_.terms_of(bundle).priority >= terms.priority);
    });
  }

  /// The longest prefix for which every family still has all that the next query sees. A window
  /// family can serve a long prefix and not a shorter one, so each length is tried in turn. The search starts
  /// at `from`: the prompt's root, or the last of the full blocks that a sequence has of it. Empty if nothing follows.
  [[nodiscard]] prefix_hit longest_hit(const prompt_ref& prompt, prefix_hit from, std::int64_t now) const noexcept {
    prefix_hit best;
    std::int64_t shortest_valid = 0;  // the first length whose query sees none of the gaps so far
    std::int32_t length = from.tokens;
    for (node_id node = from.last; node != no_node && length < std::ssize(prompt.tokens);) {
      const prefix_tree::match child = tree_.closest_child(node, prompt.block_at(length, block_size_));
      if (child.tokens < (families_.back().is_staging ? block_size_ : 1)) break;  // staged keys are not cached
      if (!can_serve(child.node, now)) {
        if (const prefix_hit part = hit_in_sibling(prompt, {length, node}, now, shortest_valid); part.tokens > 0)
          best = part;
        for (const layer_family& family : families_) {
          if (loss_at(child.node, family, now) == miss_reason::none) continue;
          if (family.window == 0) return best;
          shortest_valid = greater(shortest_valid, std::int64_t{length} + block_size_ + family.window - 1);
        }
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
    listings_[bundle] = {.node = node,
                         .family = static_cast<std::int16_t>(family.index),
                         .need = resume_points_.need_at(tree_, node, family),
                         .offered_as = block_need::expected,
                         .has_window = family.window != 0};
    tree_.hold(node);
    if (family.window != 0) count_child(listings_[bundle], 1);
    if constexpr (learning_policy<Eviction>) {
      queue_.eviction().introduce(bundle, {.hash = hashed(tree_.hash(node), static_cast<std::uint64_t>(family.index)),
                                           .parent = bundle_at(tree_.parent(node), family),
                                           .tokens = static_cast<std::int32_t>(tree_.tokens(node).size())});
    }
    queue_.store(bundle, terms);
    if (events_.is_on() && has_events(listings_[bundle])) events_.push(event_for(cache_event::stored, node));
  }

  /// For a bundle that is not idle.
  void record_hit(block_id bundle, caching_terms terms, bool is_resumed) noexcept {
    queue_.raise(bundle, terms);
    if (!is_resumed) queue_.reuse(bundle);
    if (const listing& listed = listings_[bundle]; listed.has_window) update_need(listed.node, listed.family);
  }

  /// A later request is expected to go on from the node. The mark lasts as long as the node's first bundle.
  [[KVCACHE_NOINLINE]] void mark(node_id node, resume_point point) noexcept {
    if (resume_points_.has_windows() && node != no_node && bundle_at(node, families_.front()) != no_block)
      resume_points_.mark(tree_, node, point, need_updater{this});
  }

  /// Before a request publishes the block `key` after `parent`. Updates the marks if it leaves the cached tokens there,
  /// and returns whether it leaves out the last turn's answer. A resumed request ends no turn.
  bool note_branch(node_id parent, const block_key& key, bool is_resumed) noexcept {
    if (!resume_points_.has_windows()) return false;
    const prefix_tree::match closest = tree_.closest_child(parent, key);
    if (closest.tokens == key.size()) return false;
    const resume_point point =
        resume_points_.branch(tree_, parent, closest, is_resumed ? sequence_end : ~shared_prefix, need_updater{this});
    if (point == shared_prefix) mark(parent, point);
    return point == prompt_end;
  }

  /// `bundle` is the last that has slid out of a sequence's window, or none once the sequence has ended.
  [[KVCACHE_NOINLINE]] void note_slid(int sequence, const layer_family& family, block_id bundle) noexcept {
    resume_points_.follow(tree_, sequence, family.index, bundle == no_block ? no_node : listings_[bundle].node,
                          need_updater{this});
  }

  /// No sequence holds the bundle any more.
  [[KVCACHE_NOINLINE]] void park(block_id bundle) noexcept {
    queue_.start_idling(bundle, listings_[bundle].need);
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
    if (listed.has_window) count_child(listed, -1);
    // The blocks before it keep their need, so that a prefix goes on shrinking from its tail.
    if (listed.family == 0) resume_points_.unmark(tree_, listed.node, ~0, [](node_id /*node*/, int /*family*/) {});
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
    block_need need = block_need::expected;
    block_need offered_as = block_need::expected;
    bool has_window = false;
    bool idle = false;
    bool offered = false;
  };

  struct need_updater {
    prefix_cache* cache;
    void operator()(node_id node, int family) const noexcept { cache->update_need(node, family); }
  };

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

  [[nodiscard]] bool can_serve(node_id node, std::int64_t now) const noexcept {
    return std::all_of(families_.begin(), families_.end(),
                       [&](const layer_family& family) { return loss_at(node, family, now) == miss_reason::none; });
  }

  /// The closest child after `from` has lost a block, but another may serve part of one. Empty unless that makes a hit
  /// of at least `min_tokens`.
  [[nodiscard, KVCACHE_NOINLINE]] prefix_hit hit_in_sibling(const prompt_ref& prompt, prefix_hit from, std::int64_t now,
                                                            std::int64_t min_tokens) const noexcept {
    if (families_.back().is_staging || from.tokens + block_size_ <= min_tokens) return {};
    const prefix_tree::match other = tree_.closest_child(from.last, prompt.block_at(from.tokens, block_size_),
                                                         [&](node_id child) { return can_serve(child, now); });
    const std::int32_t tokens = from.tokens + other.tokens;
    return other.tokens > 0 && tokens >= min_tokens ? prefix_hit{tokens, other.node} : prefix_hit{};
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
    if (idle || listed.offered) update_offer(bundle);

    shelf& above = shelves_[shelf_index(tree_.parent(listed.node), listed.family)];
    above.idle_children += change;
    if (const block_id parent{above.bundle_plus_one - 1}; parent != no_block && is_idle(parent)) update_offer(parent);
  }

  /// A bundle that is expected to be needed goes after its successors, which are of no use without it.
  [[KVCACHE_NOINLINE]] void update_offer(block_id bundle) noexcept {
    listing& listed = listings_[bundle];
    const std::int64_t own = shelf_index(listed.node, listed.family);
    const bool is_expected = listed.need == block_need::expected;
    const bool offered = listed.idle && (!is_expected || shelves_[own].idle_children == 0);
    if (!offered && !listed.offered) return;
    const block_need need =
        listed.has_window && is_expected && children_[own] > 0 ? block_need::precedes_held : listed.need;
    if (offered == listed.offered && need == listed.offered_as) return;
    if (listed.offered) queue_.withdraw(bundle, listed.offered_as);
    if (offered) queue_.offer(bundle, need);
    listed.offered = offered;
    listed.offered_as = need;
  }

  // These two are for families with a window. In any other, a sequence that holds a block holds its parent too.
  void count_child(const listing& child, int change) noexcept {
    const std::int64_t above = shelf_index(tree_.parent(child.node), child.family);
    children_[above] += change;
    if (shelves_[above].bundle_plus_one != 0) update_offer(block_id{shelves_[above].bundle_plus_one - 1});
  }

  void update_need(node_id node, int family_index) noexcept {
    const layer_family& family = families_[static_cast<std::size_t>(family_index)];
    const block_id bundle = bundle_at(node, family);
    if (bundle == no_block) return;
    const block_need need = resume_points_.need_at(tree_, node, family);
    if (need != std::exchange(listings_[bundle].need, need)) update_offer(bundle);
  }

  std::vector<layer_family> families_;
  std::int32_t block_size_;
  prefix_tree tree_;
  fixed_array<shelf> shelves_;     // [node][family]
  fixed_array<listing> listings_;  // [bundle]
  resume_points resume_points_;
  fixed_array<std::int32_t> children_;  // [node][family]: those with a bundle, idle or not
  reclaim_queue<Eviction> queue_;
  removal_log removals_;
  event_queue events_;
  std::int64_t idle_blocks_ = 0;
};

}  // namespace kvcache::detail
