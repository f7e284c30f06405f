#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/fixed_array.hpp"
#include "kvcache/prefix/detail/prefix_tree.hpp"

namespace kvcache::detail {

/// The committed tokens of each live sequence, in constant space: a hold on the tree node of its last
/// full block (its *tip*), and the tokens since (its *tail*). A sequence whose blocks must no longer be
/// published has its trail closed.
class token_trails {
 public:
  token_trails(int sequences, int block_size)
      : trails_(sequences), tails_(std::int64_t{sequences} * block_size), block_size_(block_size) {}

  [[nodiscard]] bool is_open(int sequence) const noexcept { return tip(sequence) != no_node; }
  [[nodiscard]] node_id tip(int sequence) const noexcept { return trails_[sequence].tip; }
  [[nodiscard]] std::span<const token_id> tail(int sequence) const noexcept {
    return {&tails_[sequence * block_size_], static_cast<std::size_t>(trails_[sequence].tail_tokens)};
  }

  /// Whether the tail and the full block before it are the last of `tokens`. The trail is open.
  [[nodiscard]] bool ends_like(const prefix_tree& tree, int sequence, std::span<const token_id> tokens) const noexcept {
    const auto full = tokens.first(tokens.size() - tail(sequence).size());
    return std::equal(tail(sequence).rbegin(), tail(sequence).rend(), tokens.rbegin()) &&
           (full.empty() ||
            std::equal(tree.tokens(tip(sequence)).rbegin(), tree.tokens(tip(sequence)).rend(), full.rbegin()));
  }

  void move_to(prefix_tree& tree, int sequence, node_id node, std::span<const token_id> tail = {}) noexcept {
    trails_[sequence].tail_tokens = 0;
    fill_tail(sequence, tail);
    tree.hold(node);
    tree.let_go(tip(sequence));
    trails_[sequence].tip = node;
  }

  /// Moves to the first `tokens` tokens of `node`, which may be all of a full block.
  void move_into(prefix_tree& tree, int sequence, node_id node, std::int32_t tokens) noexcept {
    if (tokens == block_size_) {
      move_to(tree, sequence, node);
    } else {
      move_to(tree, sequence, tree.parent(node), tree.tokens(node).first(static_cast<std::size_t>(tokens)));
    }
  }

  void close(prefix_tree& tree, int sequence) noexcept { move_to(tree, sequence, no_node); }

  /// Appends tokens until the tail is a full block, and returns the rest.
  std::span<const token_id> fill_tail(int sequence, std::span<const token_id> tokens) noexcept {
    std::int32_t& size = trails_[sequence].tail_tokens;
    const std::size_t taken = lesser(tokens.size(), static_cast<std::size_t>(block_size_ - size));
    std::copy_n(tokens.begin(), taken, &tails_[sequence * block_size_] + size);
    size += static_cast<std::int32_t>(taken);
    return tokens.subspan(taken);
  }

  /// Forgets the tokens from `length` up to `committed`.
  void rewind(prefix_tree& tree, int sequence, std::int32_t committed, std::int32_t length) noexcept {
    if (!is_open(sequence)) return;
    const auto tail_tokens = static_cast<std::int32_t>(length % block_size_);
    const std::int64_t blocks_back = committed / block_size_ - length / block_size_;
    if (blocks_back == 0) {
      trails_[sequence].tail_tokens = tail_tokens;
      return;
    }
    node_id node = tip(sequence);
    for (std::int64_t step = 1; step < blocks_back; ++step) node = tree.parent(node);
    move_into(tree, sequence, node, tail_tokens);
  }

 private:
  struct trail {
    node_id tip;
    std::int32_t tail_tokens;
  };

  fixed_array<trail> trails_;
  fixed_array<token_id> tails_;  // [sequence][block_size]
  std::int64_t block_size_;
};

}  // namespace kvcache::detail
