#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/fixed_array.hpp"
#include "kvcache/prefix/detail/prefix_tree.hpp"

namespace kvcache::detail {

/// Where each live sequence is in the prefix tree: the node of its last full block, which the cursor keeps alive, and
/// the committed tokens since, its *tail*. The cursor is closed once the sequence must publish nothing more.
class prefix_cursors {
 public:
  prefix_cursors(int sequences, int block_size)
      : cursors_(sequences), tails_(std::int64_t{sequences} * block_size), block_size_(block_size) {}

  [[nodiscard]] bool is_open(int sequence) const noexcept { return node(sequence) != no_node; }
  [[nodiscard]] node_id node(int sequence) const noexcept { return cursors_[sequence].node; }
  [[nodiscard]] std::span<const token_id> tail(int sequence) const noexcept {
    return {&tails_[sequence * block_size_], static_cast<std::size_t>(cursors_[sequence].tail_tokens)};
  }

  /// Whether the tail and the full block before it are the last of `tokens`. The cursor must be open.
  [[nodiscard]] bool ends_like(const prefix_tree& tree, int sequence, std::span<const token_id> tokens) const noexcept {
    const auto full = tokens.first(tokens.size() - tail(sequence).size());
    return std::equal(tail(sequence).rbegin(), tail(sequence).rend(), tokens.rbegin()) &&
           (full.empty() ||
            std::equal(tree.tokens(node(sequence)).rbegin(), tree.tokens(node(sequence)).rend(), full.rbegin()));
  }

  void move_to(prefix_tree& tree, int sequence, node_id target, std::span<const token_id> tail = {}) noexcept {
    cursors_[sequence].tail_tokens = 0;
    fill_tail(sequence, tail);
    tree.hold(target);
    tree.let_go(node(sequence));
    cursors_[sequence].node = target;
  }

  /// Moves to the first `tokens` tokens of `target`, which may be all of a full block.
  void move_into(prefix_tree& tree, int sequence, node_id target, std::int32_t tokens) noexcept {
    if (tokens == block_size_) return move_to(tree, sequence, target);
    move_to(tree, sequence, tree.parent(target), tree.tokens(target).first(static_cast<std::size_t>(tokens)));
  }

  void fork(prefix_tree& tree, int parent, int child) noexcept { move_to(tree, child, node(parent), tail(parent)); }
  void close(prefix_tree& tree, int sequence) noexcept { move_to(tree, sequence, no_node); }

  /// Appends tokens until the tail is a full block, and returns the rest.
  std::span<const token_id> fill_tail(int sequence, std::span<const token_id> tokens) noexcept {
    std::int32_t& size = cursors_[sequence].tail_tokens;
    const std::size_t taken = lesser(tokens.size(), static_cast<std::size_t>(block_size_ - size));
    std::copy_n(tokens.begin(), taken, &tails_[sequence * block_size_] + size);
    size += static_cast<std::int32_t>(taken);
    return tokens.subspan(taken);
  }

  /// Forgets the tokens from `length` up to `committed`.
  void rewind(prefix_tree& tree, int sequence, std::int32_t committed, std::int32_t length) noexcept {
    if (!is_open(sequence)) return;
    const auto kept = static_cast<std::int32_t>(length % block_size_);
    const std::int64_t blocks_back = committed / block_size_ - length / block_size_;
    node_id target = node(sequence);
    for (std::int64_t step = 1; step < blocks_back; ++step) target = tree.parent(target);
    if (blocks_back > 0) move_into(tree, sequence, target, kept);
    cursors_[sequence].tail_tokens = kept;
  }

 private:
  struct cursor {
    node_id node;
    std::int32_t tail_tokens;
  };

  fixed_array<cursor> cursors_;
  fixed_array<token_id> tails_;  // [sequence][block_size]
  std::int64_t block_size_;
};

}  // namespace kvcache::detail
