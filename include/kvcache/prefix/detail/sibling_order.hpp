#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "kvcache/core/detail/fixed_array.hpp"
#include "kvcache/prefix/block_key.hpp"

namespace kvcache::detail {

/// The index of a node of the prefix tree. 0 means no node, so zeroed memory is a valid empty tree.
using node_id = std::int32_t;
inline constexpr node_id no_node = 0;

/// Stores the key of every node of the prefix tree, and keeps each node's children sorted by key in a treap (a
/// randomized binary search tree). In sorted order, the child that shares the most tokens with a given key is just
/// before or just after that key. A parameter named `top` is the root of one such treap.
class sibling_order {
 public:
  struct neighbours {
    node_id before = no_node;
    node_id at_or_after = no_node;
  };

  sibling_order(std::int32_t nodes, int block_size)
      : words_(std::int64_t{nodes} * (3 + block_size)), stride_(3 + block_size) {}

  /// Allocates the storage for media. Call it before inserting a key that has media.
  void allow_media() {
    if (media_.empty()) media_ = std::vector<held_media>(static_cast<std::size_t>(words_.size() / stride_));
  }

  [[nodiscard]] std::span<const token_id> tokens(node_id node) const noexcept {
    return {&words_[node * stride_ + 3], static_cast<std::size_t>(words_[node * stride_ + 2])};
  }
  /// The node's key. Its `position` is left at 0, because nodes do not store one.
  [[nodiscard]] block_key key_of(node_id node) const noexcept {
    return {tokens(node),
            media_.empty() ? std::span<const media_range>() : media_[static_cast<std::size_t>(node)].ranges};
  }

  [[nodiscard]] neighbours find(node_id top, const block_key& key) const noexcept {
    neighbours found;
    while (top != no_node) {
      const bool earlier = is_before(top, key);
      (earlier ? found.before : found.at_or_after) = top;
      top = words_[top * stride_ + (earlier ? 1 : 0)];
    }
    return found;
  }

  [[nodiscard]] bool is_alone(node_id top) const noexcept {
    return words_[top * stride_] == no_node && words_[top * stride_ + 1] == no_node;
  }

  /// Calls `visit(node)` for the siblings that sort before and after `key`, on each side from the nearest outward. When
  /// `visit` returns false, the siblings in the subtree beyond that node are skipped.
  void visit_outward(node_id top, const block_key& key, const auto& visit) const noexcept {
    if (top == no_node) return;
    const bool earlier = is_before(top, key);
    visit_outward(words_[top * stride_ + (earlier ? 1 : 0)], key, visit);
    if (visit(top)) visit_outward(words_[top * stride_ + (earlier ? 0 : 1)], key, visit);
  }

  /// Inserts `node` with this `key`, which no sibling may have. `owner` keeps the key's media alive.
  void insert(node_id& top, node_id node, const block_key& key, const media_owner& owner) noexcept {
    words_[node * stride_ + 2] = key.size();
    std::copy(key.tokens.begin(), key.tokens.end(), &words_[node * stride_ + 3]);
    if (!key.media.empty()) media_[static_cast<std::size_t>(node)] = {key.media, owner};
    node_id* link = &top;
    while (*link != no_node && priority(*link) > priority(node)) link = &toward(*link, key);

    // The new node replaces the subtree at `link`, which is split by key into the node's left and right subtrees.
    node_id* left = &left_of(node);
    node_id* right = &right_of(node);
    for (node_id rest = *link; rest != no_node;) {
      node_id*& side = is_before(rest, key) ? left : right;
      *side = rest;
      side = &toward(rest, key);
      rest = *side;
    }
    *left = *right = no_node;
    *link = node;
  }

  void erase(node_id& top, node_id node) noexcept {
    node_id* link = &top;
    while (*link != node) link = &toward(*link, key_of(node));
    if (!media_.empty()) media_[static_cast<std::size_t>(node)] = {};

    // The node's two subtrees are merged by priority, and the result takes its place.
    node_id left = left_of(node);
    node_id right = right_of(node);
    while (left != no_node && right != no_node) {
      const bool left_rises = priority(left) > priority(right);
      node_id& risen = left_rises ? left : right;
      *link = risen;
      link = left_rises ? &right_of(risen) : &left_of(risen);
      risen = *link;
    }
    *link = left != no_node ? left : right;
  }

 private:
  struct held_media {
    std::span<const media_range> ranges;
    media_owner owner;
  };

  [[nodiscard]] node_id& left_of(node_id node) noexcept { return words_[node * stride_]; }
  [[nodiscard]] node_id& right_of(node_id node) noexcept { return words_[node * stride_ + 1]; }

  [[nodiscard]] bool is_before(node_id node, const block_key& key) const noexcept {
    return detail::is_before(key_of(node), key, static_cast<std::int32_t>(stride_ - 3));
  }

  /// The treap priority, a hash of the node's index. It does not depend on tokens, so no choice of prompts unbalances
  /// the treap.
  static std::uint64_t priority(node_id node) noexcept {
    std::uint64_t bits = static_cast<std::uint64_t>(node) * 0x9E37'79B9'7F4A'7C15U;
    bits ^= bits >> 32U;
    return bits * 0xD6E8'FEB8'6659'FD93U;
  }

  node_id& toward(node_id node, const block_key& key) noexcept {
    return is_before(node, key) ? right_of(node) : left_of(node);
  }

  // [node][left child, right child, token count, tokens...], in one array because a search reads all of them.
  fixed_array<std::int32_t> words_;
  std::int64_t stride_;
  std::vector<held_media> media_;  // [node], or empty until a request has media
};

}  // namespace kvcache::detail
