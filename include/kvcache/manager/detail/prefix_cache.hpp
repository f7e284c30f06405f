#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/core/config.hpp"
#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/fixed_array.hpp"
#include "kvcache/core/layer_groups.hpp"
#include "kvcache/core/visibility.hpp"
#include "kvcache/manager/detail/checkpoint_rule.hpp"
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
  /// With states: a later block's end at which the prompt leaves the cached tokens, but which has no checkpoint.
  std::int32_t branch = 0;
};

/// Maps token prefixes to the cached blocks that hold their keys and values: a node of the prefix tree has a block for
/// each layer kind, and may have a checkpoint, which is treated as one more kind's block. A block that no sequence uses
/// is *idle*, and stays here until it is reclaimed or expires.
template <eviction_policy Eviction>
class prefix_cache {
 public:
  prefix_cache(const manager_config& config, const bookkeeping& sizes, Eviction eviction)
      : kinds_(cached_kinds(sizes.kinds).begin(), cached_kinds(sizes.kinds).end()),
        state_kind_{.index = static_cast<int>(kinds_.size()), .groups = config.state_parts},
        node_links_(state_kind_.index + (has_states() ? 1 : 0)),
        hits_inside_blocks_(kinds_.size() == sizes.kinds.size() && !has_states()),
        block_size_(config.block_size),
        tree_(sizes.nodes(), config.block_size),
        links_(sizes.nodes() * node_links_),
        blocks_(sizes.blocks),
        resume_points_(config, kinds_, sizes.nodes()),
        children_(resume_points_.has_windows() ? links_.size() : 0),
        queue_(config.blocks, resume_points_.has_windows() || has_states(), std::move(eviction)),
        removals_(sizes.removals()),
        events_(config.prompts.events) {}

  [[nodiscard]] prefix_tree& tree() noexcept { return tree_; }
  [[nodiscard]] const prefix_tree& tree() const noexcept { return tree_; }
  [[nodiscard]] reclaim_queue<Eviction>& queue() noexcept { return queue_; }
  [[nodiscard]] const reclaim_queue<Eviction>& queue() const noexcept { return queue_; }
  [[nodiscard]] std::uint64_t lost_events() const noexcept { return events_.lost(); }
  [[nodiscard]] std::int64_t idle_blocks() const noexcept { return idle_blocks_; }
  [[nodiscard]] bool is_published(block_id block) const noexcept { return blocks_[block].node != no_node; }
  [[nodiscard]] bool is_idle(block_id block) const noexcept { return blocks_[block].idle; }
  /// It is idle, and among the first to be reclaimed.
  [[nodiscard]] bool is_unneeded(block_id block) const noexcept {
    return is_idle(block) && blocks_[block].need != block_need::expected;
  }

  [[nodiscard]] block_id block_at(node_id node, const layer_kind& kind) const noexcept {
    return block_id{links_[link_index(node, kind.index)].block_plus_one - 1};
  }

  [[nodiscard]] bool hits_inside_blocks() const noexcept { return hits_inside_blocks_; }
  [[nodiscard]] bool has_states() const noexcept { return state_kind_.groups > 0; }
  [[nodiscard]] const layer_kind& state_kind() const noexcept { return state_kind_; }
  /// The node's checkpoint, or `no_block`.
  [[nodiscard]] block_id state_at(node_id node) const noexcept {
    return has_states() ? block_at(node, state_kind_) : no_block;
  }
  /// The checkpoint that goes when this published block does, or `no_block`. The eviction policy thus ranks a prefix
  /// and its checkpoint as one, and never sees a checkpoint itself.
  [[nodiscard]] block_id state_behind(block_id block) const noexcept {
    const cached_block& cached = blocks_[block];
    return cached.kind == 0 ? state_at(cached.node) : no_block;
  }

  /// Whether the node has all its blocks, and keeps them at least as long as `hints` would.
  [[nodiscard]] bool outlasts(node_id node, cache_hints hints) const noexcept {
    return std::all_of(kinds_.begin(), kinds_.end(), [&](const layer_kind& kind) {
      const block_id block = block_at(node, kind);
      return block != no_block && queue_.hints_of(block).time_to_live == 0 &&
             queue_.hints_of(block).priority >= hints.priority;
    });
  }

  /// The longest prefix that every layer can serve, and that does not end inside a bidirectional span. The search
  /// starts at `from`: the prompt's root, or a sequence's last full block. Empty if nothing after that is cached.
  [[nodiscard]] prefix_hit longest_hit(prompt_ref prompt, prefix_hit from, std::int64_t now) const noexcept {
    prefix_hit hit = longest_served(prompt, from, now);
    while (const media_range* span = span_around(prompt.media, hit.tokens)) {
      prompt.tokens = prompt.tokens.first(static_cast<std::size_t>(span->begin));
      hit = longest_served(prompt, from, now);
    }
    return hit;
  }

  /// The last node whose tokens a hit covers completely. Hints pass only between such nodes and a request, because
  /// nearly all prompts share a first token, and would otherwise change each other's time to live.
  [[nodiscard]] node_id last_whole(prefix_hit hit) const noexcept {
    return std::ssize(tree_.tokens(hit.last)) == (hit.tokens - 1) % block_size_ + 1 ? hit.last : tree_.parent(hit.last);
  }

  /// A request that asks for no time to live takes that of its hit.
  [[nodiscard]] cache_hints inherit(cache_hints hints, prefix_hit hit) const noexcept {
    const block_id last =
        hints.time_to_live != 0 || hit.tokens == 0 ? no_block : block_at(last_whole(hit), kinds_.front());
    return last == no_block ? hints : cache_hints{queue_.hints_of(last).time_to_live, hints.priority};
  }

  /// Why `longest_hit`, which leaves out the prompt's last token, is only `hit` tokens.
  [[nodiscard]] cache_miss explain(const prompt_ref& prompt, std::int32_t hit, std::int64_t now) const noexcept {
    const auto at = [](miss_reason reason, std::int32_t position) {
      return cache_miss{reason, static_cast<std::size_t>(position)};
    };
    if (has_states() && lacks_only_state(prompt, hit, now)) return at(miss_reason::no_state, hit);
    std::uint64_t hash = hash_of(prompt.scope);
    node_id node = tree_.find_root(prompt.scope);
    miss_reason loss = miss_reason::none;
    for (std::int32_t length = 0; hit + 1 < std::ssize(prompt.tokens); length += block_size_) {
      const block_key key = prompt.block_at(length, block_size_);
      const prefix_tree::match child = node == no_node ? prefix_tree::match{} : tree_.closest_child(node, key);
      for (const layer_kind& kind : kinds_) {
        if (child.tokens == 0 || loss_at(child.node, kind, now) == miss_reason::none) continue;
        const miss_reason noted = removals_.find(prompt, length, block_size_, hash, 0);
        loss = block_at(child.node, kind) == no_block && noted != miss_reason::none ? noted
                                                                                    : loss_at(child.node, kind, now);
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

  /// As `manager::take_events`.
  [[nodiscard]] bool take_events(std::vector<cache_event>& events) {
    require(events_.is_on(), "take_events needs prompts.events, which is 0");
    if (events_.take(events)) return true;
    events.clear();
    for (const cached_block& cached : std::span(blocks_.data(), static_cast<std::size_t>(blocks_.size()))) {
      if (has_events(cached)) events.push_back(event_for(cache_event::stored, cached.node));
    }
    return false;
  }

  /// The node must have no block of this kind yet.
  void publish(block_id block, node_id node, const layer_kind& kind, cache_hints hints) noexcept {
    links_[link_index(node, kind.index)].block_plus_one = index_of(block) + 1;
    blocks_[block] = {
        .node = node,
        .kind = static_cast<std::int16_t>(kind.index),
        .need = kind.index == state_kind_.index ? block_need::precedes_held : resume_points_.need_at(tree_, node, kind),
        .offered_as = block_need::expected,
        .has_window = kind.keeps.tokens() != 0};
    tree_.hold(node);
    queue_.store(block, hints);
    if (is_state(block)) return;
    if (kind.keeps.tokens() != 0) count_child(blocks_[block], 1);
    if constexpr (learning_policy<Eviction>) {
      queue_.eviction().introduce(block, {.hash = hashed(tree_.hash(node), static_cast<std::uint64_t>(kind.index)),
                                          .parent = block_at(tree_.parent(node), kind),
                                          .tokens = static_cast<std::int32_t>(tree_.tokens(node).size())});
    }
    queue_.eviction().record(block, block_event::stored);
    if (events_.is_on() && has_events(blocks_[block])) events_.push(event_for(cache_event::stored, node));
  }

  /// For a block that is not idle.
  void record_hit(block_id block, cache_hints hints, bool is_resumed) noexcept {
    queue_.raise(block, hints);
    if (const cached_block& cached = blocks_[block]; cached.has_window) update_need(cached.node, cached.kind);
    if (is_resumed) return;
    queue_.renew(block);
    if (!is_state(block)) return queue_.eviction().record(block, block_event::reused);
    // A checkpoint that is hit again after it was superseded serves more than one conversation.
    if (std::exchange(blocks_[block].need, block_need::precedes_held) == block_need::possible)
      blocks_[block].is_shared = true;
  }

  /// A conversation has gone on from this checkpoint to a later one. Unless others share it, it is now reclaimed first.
  void supersede(block_id state) noexcept {
    if (blocks_[state].is_shared) return;
    blocks_[state].need = block_need::possible;
    update_offer(state);
  }

  /// Many requests are expected to go on from this checkpoint.
  void keep_shared(block_id state) noexcept {
    blocks_[state].is_shared = true;
    mark(blocks_[state].node, shared_prefix);
  }

  /// A later request is expected to go on from the node. The mark lasts as long as the node's first block.
  void mark(node_id node, resume_point point) noexcept {
    if (resume_points_.has_windows() && node != no_node && block_at(node, kinds_.front()) != no_block)
      resume_points_.mark(tree_, node, point, need_updater{this});
  }

  /// Called before a request publishes the block `key` after `parent`. If the request branches off the cached tokens
  /// there, this updates the marks. Returns whether the request is a conversation's next turn without the last turn's
  /// answer.
  bool note_branch(node_id parent, const block_key& key, bool is_resumed) noexcept {
    if (!resume_points_.has_windows()) return false;
    const prefix_tree::match closest = tree_.closest_child(parent, key);
    if (closest.tokens == key.size()) return false;
    const resume_point point =
        resume_points_.branch(tree_, parent, closest, is_resumed ? sequence_end : ~shared_prefix, need_updater{this});
    if (point == shared_prefix) mark(parent, point);
    return point == prompt_end;
  }

  /// `block` is the last that a sequence's window has passed, or none once the sequence has ended.
  void note_passed(int sequence, const layer_kind& kind, block_id block) noexcept {
    resume_points_.move_margin(tree_, sequence, kind.index, block == no_block ? no_node : blocks_[block].node,
                               need_updater{this});
  }

  /// No sequence holds the block any more.
  void start_idling(block_id block) noexcept {
    if (!is_state(block)) queue_.eviction().record(block, block_event::released);
    queue_.start_idling(block, blocks_[block].need);
    set_idle(block, true);
  }

  void stop_idling(block_id block) noexcept {
    queue_.stop_idling(block);
    set_idle(block, false);
  }

  /// The idle block to reclaim next, of which there is at least one. The caller must unpublish it.
  [[nodiscard]] block_id take_victim() noexcept {
    const block_id block = queue_.take();
    blocks_[block].offered = false;
    return block;
  }

  void unpublish(block_id block, miss_reason reason) noexcept {
    cached_block& cached = blocks_[block];
    if (cached.idle) stop_idling(block);
    if (!is_state(block)) removals_.note(tree_.hash(tree_.root_of(cached.node)), tree_.hash(cached.node), reason);
    if (events_.is_on() && has_events(cached)) events_.push(event_for(cache_event::removed, cached.node));
    links_[link_index(cached.node, cached.kind)].block_plus_one = 0;
    if (cached.has_window) count_child(cached, -1);
    // Earlier blocks are not told that the mark is gone, so a prefix goes on being reclaimed from its end.
    if (cached.kind == 0) resume_points_.unmark(tree_, cached.node, ~0, [](node_id /*node*/, int /*kind*/) {});
    tree_.let_go(std::exchange(cached.node, no_node));
  }

 private:
  /// A node's block of one kind, plus one so that zeroed memory means none, and how many of its children's are idle.
  struct node_link {
    std::int32_t block_plus_one;
    std::int32_t idle_children;
  };

  struct cached_block {
    node_id node = no_node;
    std::int16_t kind = 0;
    block_need need = block_need::expected;
    block_need offered_as = block_need::expected;
    bool has_window = false;
    bool idle = false;
    bool offered = false;
    bool is_shared = false;  // of a checkpoint
  };

  struct need_updater {
    prefix_cache* cache;
    void operator()(node_id node, int kind) const noexcept { cache->update_need(node, kind); }
  };

  [[nodiscard]] bool is_state(block_id block) const noexcept { return blocks_[block].kind == state_kind_.index; }

  [[nodiscard]] std::int64_t link_index(node_id node, int kind) const noexcept { return node * node_links_ + kind; }

  /// The longest prefix for which every kind still has all that the next query needs, and which has a checkpoint if
  /// that is needed. A kind with a window may serve a long prefix but not a shorter one, so the search goes on past a
  /// lost block.
  [[nodiscard]] prefix_hit longest_served(const prompt_ref& prompt, prefix_hit from, std::int64_t now,
                                          bool needs_state = true) const noexcept {
    needs_state = needs_state && has_states();
    prefix_hit best;
    std::int32_t min_length = 0;  // the shortest hit that needs none of the lost blocks so far
    std::int32_t length = from.tokens;
    for (node_id node = from.last; node != no_node && length < std::ssize(prompt.tokens);) {
      const prefix_tree::match child = tree_.closest_child(node, prompt.block_at(length, block_size_));
      if (child.tokens < (hits_inside_blocks_ ? 1 : block_size_)) {
        if (needs_state && length > best.tokens && tree_.has_children(node)) best.branch = length;
        break;
      }
      if (!can_serve(child.node, now)) {
        if (const prefix_hit part = hit_in_sibling(prompt, {length, node}, now, min_length); part.tokens > 0)
          best = part;
        min_length = greater(min_length, first_length_past(child.node, length + block_size_, now));
        if (min_length > std::ssize(prompt.tokens)) break;
      }
      length += child.tokens;
      if (length >= min_length && (!needs_state || loss_at(child.node, state_kind_, now) == miss_reason::none))
        best = {length, child.node};
      node = child.tokens == block_size_ ? child.node : no_node;
    }
    return best;
  }

  /// The shortest hit that needs none of the blocks that the node, which ends at `end`, has lost.
  [[nodiscard]] std::int32_t first_length_past(node_id node, std::int32_t end, std::int64_t now) const noexcept {
    std::int32_t length = 0;
    for (const layer_kind& kind : kinds_) {
      if (loss_at(node, kind, now) != miss_reason::none) length = greater(length, kind.keeps.first_query_past(end));
    }
    return length;
  }

  [[nodiscard]] bool lacks_only_state(prompt_ref prompt, std::int32_t hit, std::int64_t now) const noexcept {
    prompt.tokens = prompt.tokens.first(greater(prompt.tokens.size(), 1) - 1);
    const std::int32_t served = longest_served(prompt, {.last = tree_.find_root(prompt.scope)}, now, false).tokens;
    return checkpoint_rule::boundary(served, block_size_, prompt.media) > hit;
  }

  /// Why the node has no usable block of the kind, or none if it has one.
  [[nodiscard]] miss_reason loss_at(node_id node, const layer_kind& kind, std::int64_t now) const noexcept {
    const block_id block = block_at(node, kind);
    if (block == no_block) return miss_reason::evicted;
    return queue_.has_expired(block, now) && is_idle(block) ? miss_reason::expired : miss_reason::none;
  }

  [[nodiscard]] bool can_serve(node_id node, std::int64_t now) const noexcept {
    return std::all_of(kinds_.begin(), kinds_.end(),
                       [&](const layer_kind& kind) { return loss_at(node, kind, now) == miss_reason::none; });
  }

  /// When the closest child of `from` has lost a block, a sibling may still share some of its tokens. Empty unless that
  /// makes a hit of at least `min_tokens`.
  [[nodiscard]] prefix_hit hit_in_sibling(const prompt_ref& prompt, prefix_hit from, std::int64_t now,
                                          std::int64_t min_tokens) const noexcept {
    if (!hits_inside_blocks_ || from.tokens + block_size_ <= min_tokens) return {};
    const prefix_tree::match other = tree_.closest_child(from.last, prompt.block_at(from.tokens, block_size_),
                                                         [&](node_id child) { return can_serve(child, now); });
    const std::int32_t tokens = from.tokens + other.tokens;
    return other.tokens > 0 && tokens >= min_tokens ? prefix_hit{tokens, other.node} : prefix_hit{};
  }

  /// Only full blocks of the first kind, which keeps the most tokens, have events.
  [[nodiscard]] bool has_events(const cached_block& cached) const noexcept {
    return cached.node != no_node && cached.kind == 0 && std::ssize(tree_.tokens(cached.node)) == block_size_;
  }

  [[nodiscard]] cache_event event_for(cache_event::kind_type kind, node_id node) const noexcept {
    const node_id parent = tree_.parent(node);
    return {kind, tree_.hash(node), parent == tree_.root_of(node) ? 0 : tree_.hash(parent)};
  }

  void set_idle(block_id block, bool idle) noexcept {
    cached_block& cached = blocks_[block];
    const int change = idle ? 1 : -1;
    cached.idle = idle;
    idle_blocks_ +=
        std::int64_t{change} * (is_state(block) ? state_kind_ : kinds_[static_cast<std::size_t>(cached.kind)]).groups;
    if (idle || cached.offered) update_offer(block);

    node_link& above = links_[link_index(tree_.parent(cached.node), cached.kind)];
    above.idle_children += change;
    if (const block_id parent{above.block_plus_one - 1}; parent != no_block && is_idle(parent)) update_offer(parent);
  }

  /// Offers a block for reclaim, or withdraws it. An expected block waits until its idle children have gone, since they
  /// are of no use without it.
  void update_offer(block_id block) noexcept {
    cached_block& cached = blocks_[block];
    const std::int64_t own = link_index(cached.node, cached.kind);
    const bool is_expected = cached.need == block_need::expected;
    const bool offered = cached.idle && (!is_expected || links_[own].idle_children == 0);
    if (!offered && !cached.offered) return;
    const block_need need =
        cached.has_window && is_expected && children_[own] > 0 ? block_need::precedes_held : cached.need;
    if (offered == cached.offered && need == cached.offered_as) return;
    if (cached.offered) queue_.withdraw(block, cached.offered_as);
    if (offered) queue_.offer(block, need);
    cached.offered = offered;
    cached.offered_as = need;
  }

  // Only kinds with a window need these two. In the others, a sequence that holds a block also holds its parent.
  void count_child(const cached_block& child, int change) noexcept {
    const std::int64_t above = link_index(tree_.parent(child.node), child.kind);
    children_[above] += change;
    if (links_[above].block_plus_one != 0) update_offer(block_id{links_[above].block_plus_one - 1});
  }

  void update_need(node_id node, int kind_index) noexcept {
    const layer_kind& kind = kinds_[static_cast<std::size_t>(kind_index)];
    const block_id block = block_at(node, kind);
    if (block == no_block) return;
    const block_need need = resume_points_.need_at(tree_, node, kind);
    if (need != std::exchange(blocks_[block].need, need)) update_offer(block);
  }

  std::vector<layer_kind> kinds_;  // those that are cached
  layer_kind state_kind_;
  std::int64_t node_links_;  // one for each of those
  bool hits_inside_blocks_;  // only if all kinds are cached and there are no states, which would lack the block's start
  std::int32_t block_size_;
  prefix_tree tree_;
  fixed_array<node_link> links_;      // [node][kind]
  fixed_array<cached_block> blocks_;  // [block]
  resume_points resume_points_;
  fixed_array<std::int32_t> children_;  // [node][kind]: those with a block, idle or not
  reclaim_queue<Eviction> queue_;
  removal_log removals_;
  event_queue events_;
  std::int64_t idle_blocks_ = 0;
};

}  // namespace kvcache::detail
