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
#include "kvcache/manager/detail/reclaim_queue.hpp"
#include "kvcache/prefix/detail/prefix_tree.hpp"

namespace kvcache::detail {

/// Why a later request is expected to go on from a node of the prefix tree. These are bits.
enum resume_point : std::uint8_t {
  sequence_end = 1,          ///< A conversation's next turn goes on from here.
  shared_prefix = 2,         ///< Requests have gone different ways from here.
  prompt_end = 4,            ///< The next turn may rewrite the answer. This is only a possibility.
  rewritten_prompt_end = 8,  ///< The same, in a conversation whose last answer was rewritten.
};

/// A layer with a window, or any rule that keeps a limited number of tokens, serves a hit only if it has the whole
/// window before the hit's end. This class marks the nodes where hits are expected, and counts for each node the marks
/// whose windows include it. The blocks that no mark needs are reclaimed first. For a model without windows it
/// allocates nothing and does nothing.
///
/// `on_change(node, kind)` is called wherever `need_at` may have a new answer.
class resume_points {
 public:
  resume_points(const manager_config& config, std::span<const layer_kind> kinds, std::int32_t nodes)
      : block_size_(config.block_size) {
    for (const layer_kind& kind : kinds) {
      const std::int32_t tokens = kind.keeps.tokens();
      if (tokens == 0) continue;
      // A chat template may rewrite so many of a turn's last tokens, and the next turn still hits.
      const std::int32_t margin = greater(config.limits.rewind, std::clamp(tokens / 4, 4, 32));
      margin_blocks_ = greater(margin_blocks_, ceil_div(margin, block_size_));
      windows_.push_back({.kind = kind.index,
                          .blocks = std::int64_t{ceil_div(tokens - 1, block_size_)} + ceil_div(margin, block_size_),
                          .passed_blocks = ceil_div(margin - config.limits.rewind, block_size_) + 1});
    }
    if (windows_.empty()) return;
    marks_ = fixed_array<std::uint8_t>(nodes);
    counts_ = fixed_array<counts>(nodes * std::ssize(windows_));
    last_passed_ = fixed_array<node_id>(config.limits.sequences * std::ssize(windows_));
  }

  [[nodiscard]] bool has_windows() const noexcept { return !windows_.empty(); }

  /// The blocks right after a shared prefix are kept too, since a hit may end inside one of them.
  [[nodiscard]] block_need need_at(const prefix_tree& tree, node_id node, const layer_kind& kind) const noexcept {
    if (kind.keeps.tokens() == 0) return block_need::expected;
    const counts& found = counts_[place_of(node, kind.index)];
    if (found.expected > 0 || (marks_[tree.parent(node)] & shared_prefix) != 0) return block_need::expected;
    return found.possible > 0 ? block_need::possible : block_need::none;
  }

  /// Remove a node's marks before it leaves the tree.
  void mark(const prefix_tree& tree, node_id node, resume_point point, const auto& on_change) noexcept {
    set_marks(tree, node, marks_[node] | point, on_change);
  }
  void unmark(const prefix_tree& tree, node_id node, int points, const auto& on_change) noexcept {
    if (has_windows() && (marks_[node] & points) != 0) set_marks(tree, node, marks_[node] & ~points, on_change);
  }

  /// Marks as needed the blocks just behind a live sequence's window, in case its next turn rewrites a few tokens.
  /// `node` is the last that the window has passed, or none when the sequence ends.
  void move_margin(prefix_tree& tree, int sequence, int kind, node_id node, const auto& on_change) noexcept {
    for (const window& each : windows_) {
      if (each.kind != kind) continue;
      const node_id before = std::exchange(last_passed_[place_of(sequence, kind)], node);
      tree.hold(node);
      count(tree, node, kind, each.passed_blocks, {.expected = 1}, on_change);
      count(tree, before, kind, each.passed_blocks, {.expected = -1}, on_change);
      tree.let_go(before);
    }
  }

  /// Called before a request adds a child to `parent`, whose `closest` child has other tokens. Returns which kind of
  /// point the request goes on from. If it is the next turn of a conversation, the earlier turns' marks are of no more
  /// use, and those in the bit set `replaced` are removed.
  resume_point branch(const prefix_tree& tree, node_id parent, prefix_tree::match closest, int replaced,
                      const auto& on_change) noexcept {
    if (!tree.has_children(parent) && (marks_[parent] & sequence_end) == 0) return sequence_end;
    const bool extends_child = closest.tokens > 0 && closest.tokens == std::ssize(tree.tokens(closest.node));
    node_id next = extends_child ? closest.node : tree.only_child(parent);
    if (tree.has_children(parent) && (next == no_node || (!extends_child && parent == tree.root_of(parent))))
      return shared_prefix;

    // Walk along the cached tokens that the request does not share, as far as a chat template might have rewritten
    // them.
    node_id last = parent;
    int seen = marks_[parent];
    for (int steps = 0; next != no_node && steps <= margin_blocks_; ++steps, next = tree.only_child(last)) {
      last = next;
      seen |= marks_[last];
    }
    const bool is_at_end = !tree.has_children(last) && (marks_[last] & sequence_end) != 0;
    if (!is_at_end && (seen & (prompt_end | rewritten_prompt_end)) == 0) return shared_prefix;
    for (; last != no_node; last = tree.parent(last)) unmark(tree, last, replaced, on_change);
    return is_at_end ? sequence_end : prompt_end;
  }

 private:
  struct window {
    int kind;
    std::int64_t blocks;         // those that one mark protects: the window and the margin
    std::int64_t passed_blocks;  // those of the margin that a live sequence no longer holds
  };
  struct counts {
    std::int32_t expected = 0;
    std::int32_t possible = 0;
  };

  /// In an array [row][window]. Kinds with a limit are adjacent.
  [[nodiscard]] std::int64_t place_of(std::int32_t row, int kind) const noexcept {
    return row * std::ssize(windows_) + kind - windows_.front().kind;
  }

  [[nodiscard]] static counts weight_of(int marks) noexcept {
    return {(marks & ~prompt_end) != 0 ? 1 : 0, (marks & prompt_end) != 0 ? 1 : 0};
  }

  void set_marks(const prefix_tree& tree, node_id node, int marks, const auto& on_change) noexcept {
    const counts before = weight_of(std::exchange(marks_[node], static_cast<std::uint8_t>(marks)));
    const counts change{weight_of(marks).expected - before.expected, weight_of(marks).possible - before.possible};
    if (change.expected == 0 && change.possible == 0) return;
    const int partial = std::ssize(tree.tokens(node)) < block_size_ ? 1 : 0;
    for (const window& each : windows_) count(tree, node, each.kind, each.blocks + partial, change, on_change);
  }

  /// Adds `change` to `node` and its ancestors, `blocks` in all.
  void count(const prefix_tree& tree, node_id node, int kind, std::int64_t blocks, counts change,
             const auto& on_change) noexcept {
    for (; blocks > 0 && node != no_node; --blocks, node = tree.parent(node)) {
      counts& found = counts_[place_of(node, kind)];
      found = {found.expected + change.expected, found.possible + change.possible};
      on_change(node, kind);
    }
  }

  std::int32_t block_size_;
  std::int32_t margin_blocks_ = 0;  // the widest
  std::vector<window> windows_;
  fixed_array<std::uint8_t> marks_;   // [node]
  fixed_array<counts> counts_;        // [node][window]
  fixed_array<node_id> last_passed_;  // [sequence][window]
};

}  // namespace kvcache::detail
