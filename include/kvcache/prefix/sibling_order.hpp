#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "kvcache/core/fixed_array.hpp"
#include "kvcache/core/ids.hpp"

namespace kvcache::detail {

/// A node of the prefix tree. Zero is none, so zeroed memory is a valid empty tree.
using node_id = std::int32_t;
inline constexpr node_id no_node = 0;

/// Holds each node's tokens and keeps the children of a node sorted by them, as a treap. The child
/// that shares the most tokens with a prompt is then one of the prompt's two neighbours.
class sibling_order {
 public:
  struct neighbours {
    node_id before = no_node;
    node_id at_or_after = no_node;
  };

  sibling_order(std::int32_t nodes, int block_size)
      : links_(nodes), tokens_(std::int64_t{nodes} * block_size), block_size_(block_size) {}

  [[nodiscard]] std::span<const token_id> tokens(node_id node) const noexcept {
    return {&tokens_[node * block_size_], static_cast<std::size_t>(links_[node].tokens)};
  }

  [[nodiscard]] neighbours find(node_id top, std::span<const token_id> key) const noexcept {
    neighbours found;
    while (top != no_node) {
      const bool earlier = less(tokens(top), key);
      (earlier ? found.before : found.at_or_after) = top;
      top = earlier ? links_[top].right : links_[top].left;
    }
    return found;
  }

  /// No sibling has the same `key`.
  void insert(node_id& top, node_id node, std::span<const token_id> key) noexcept {
    std::copy(key.begin(), key.end(), &tokens_[node * block_size_]);
    links_[node].tokens = static_cast<std::int32_t>(key.size());
    node_id* link = &top;
    while (*link != no_node && priority(*link) > priority(node)) link = &toward(*link, key);

    // The node takes this place, and what hung there is split around it.
    node_id* left = &links_[node].left;
    node_id* right = &links_[node].right;
    for (node_id rest = *link; rest != no_node;) {
      node_id*& side = less(tokens(rest), key) ? left : right;
      *side = rest;
      side = &toward(rest, key);
      rest = *side;
    }
    *left = *right = no_node;
    *link = node;
  }

  void erase(node_id& top, node_id node) noexcept {
    node_id* link = &top;
    while (*link != node) link = &toward(*link, tokens(node));

    // Its two subtrees are zipped together in its place.
    node_id left = links_[node].left;
    node_id right = links_[node].right;
    while (left != no_node && right != no_node) {
      const bool left_rises = priority(left) > priority(right);
      node_id& risen = left_rises ? left : right;
      *link = risen;
      link = left_rises ? &links_[risen].right : &links_[risen].left;
      risen = *link;
    }
    *link = left != no_node ? left : right;
  }

 private:
  struct links {
    node_id left;
    node_id right;
    std::int32_t tokens;
  };

  static bool less(std::span<const token_id> a, std::span<const token_id> b) noexcept {
    return std::lexicographical_compare(a.begin(), a.end(), b.begin(), b.end());
  }

  /// A scramble of the node's number: tokens have no say in it, so no prompt order unbalances it.
  static std::uint64_t priority(node_id node) noexcept {
    std::uint64_t bits = static_cast<std::uint64_t>(node) * 0x9E37'79B9'7F4A'7C15U;
    bits ^= bits >> 32U;
    return bits * 0xD6E8'FEB8'6659'FD93U;
  }

  node_id& toward(node_id node, std::span<const token_id> key) noexcept {
    return less(tokens(node), key) ? links_[node].right : links_[node].left;
  }

  fixed_array<links> links_;
  fixed_array<token_id> tokens_;  // [node][block_size]
  std::int64_t block_size_;
};

}  // namespace kvcache::detail
