#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <tuple>

#include "kvcache/core/detail/fixed_array.hpp"
#include "kvcache/prefix/detail/prefix_hash.hpp"
#include "kvcache/prefix/detail/sibling_order.hpp"

namespace kvcache::detail {

/// A trie of the cached token prefixes, with one node for each block of tokens. Each scope (salt and adapter) has its
/// own root. Nodes are reference counted by `hold` and `let_go`, and a node is removed once it has neither references
/// nor children. A node with less than a full block of tokens is always a leaf.
class prefix_tree {
 public:
  struct match {
    node_id node = no_node;
    std::int32_t tokens = 0;  ///< How many leading tokens agree.
  };

  /// Node ids stay below `capacity`.
  prefix_tree(std::int32_t capacity, int block_size)
      : nodes_(capacity), siblings_(capacity, block_size), free_(capacity - 1), scopes_(capacity) {}

  /// How many more nodes can be added.
  [[nodiscard]] std::int64_t room() const noexcept { return free_.available(); }
  [[nodiscard]] node_id parent(node_id node) const noexcept { return nodes_[node].parent; }
  [[nodiscard]] std::span<const token_id> tokens(node_id node) const noexcept { return siblings_.tokens(node); }

  [[nodiscard]] bool has_children(node_id node) const noexcept { return nodes_[node].children != no_node; }
  /// The node's child if it has exactly one, and otherwise `no_node`.
  [[nodiscard]] node_id only_child(node_id node) const noexcept {
    return has_children(node) && siblings_.is_alone(nodes_[node].children) ? nodes_[node].children : no_node;
  }
  [[nodiscard]] std::uint64_t hash(node_id node) const noexcept { return nodes_[node].hash; }
  [[nodiscard]] node_id root_of(node_id node) const noexcept { return nodes_[node].root; }
  void allow_media() { siblings_.allow_media(); }

  [[nodiscard]] node_id find_root(scope_ref scope) const noexcept {
    const auto root = roots_.find(scope);
    return root == roots_.end() ? no_node : root->second;
  }

  /// Finds or creates the scope's root. Returns `no_node` if the tree is full. The caller must `hold` a new root at
  /// once, or it would never be removed.
  [[nodiscard]] node_id root(scope_ref scope) {
    if (const node_id found = find_root(scope); found != no_node || room() == 0) return found;
    const auto entry = roots_.emplace(scope, no_node).first;
    entry->second = make_node(no_node, hash_of(scope));
    scopes_[entry->second] = &entry->first;
    return entry->second;
  }

  /// Finds the child of `node` that shares the most leading tokens with `key`. A child equal to `key` wins any tie.
  [[nodiscard]] match closest_child(node_id node, const block_key& key) const noexcept {
    const auto [before, after] = siblings_.find(nodes_[node].children, key);
    const match first = compare(before, key);
    const match second = compare(after, key);
    return first.tokens > second.tokens ? first : second;
  }

  /// Finds the child that shares the most leading tokens with `key`, among those for which `is_usable(child)` is true.
  /// The search is cut short after 64 unusable children, since a partial match saves less than one block.
  [[nodiscard]] match closest_child(node_id node, const block_key& key, const auto& is_usable) const noexcept {
    match best;
    int tries = 64;
    siblings_.visit_outward(nodes_[node].children, key, [&](node_id child) {
      const match found = compare(child, key);
      if (found.tokens <= best.tokens) return false;
      if (!is_usable(child)) return --tries > 0;
      best = found;
      return false;
    });
    return best;
  }

  /// Adds a child with this `key`, which no other child of `node` may have. Requires `room() > 0`. The caller must
  /// `hold` the new node at once, or it would never be removed.
  [[nodiscard]] node_id add_child(node_id node, const block_key& key, const media_owner& owner) noexcept {
    const node_id child = make_node(node, hash_of(hash(node), key));
    siblings_.insert(nodes_[node].children, child, key, owner);
    return child;
  }

  void hold(node_id node) noexcept {
    if (node != no_node) ++nodes_[node].holders;
  }

  /// Drops one reference to `node`. If the node then has no references and no children, it is removed, and the same
  /// rule is applied to its ancestors.
  void let_go(node_id node) noexcept {
    if (node != no_node) --nodes_[node].holders;
    while (node != no_node && nodes_[node].holders == 0 && nodes_[node].children == no_node) {
      const node_id above = parent(node);
      if (above != no_node) {
        siblings_.erase(nodes_[above].children, node);
      } else {
        roots_.erase(roots_.find(*scopes_[node]));
      }
      free_.give_back(node - 1);
      node = above;
    }
  }

 private:
  struct node_state {
    node_id parent;
    node_id children;  // the root of the children's treap in `siblings_`
    std::int32_t holders;
    node_id root;
    std::uint64_t hash;
  };
  using scope_key = std::tuple<std::string, std::string>;
  struct scope_order {
    using is_transparent = void;
    bool operator()(const scope_ref& a, const scope_ref& b) const noexcept { return a < b; }
  };

  node_id make_node(node_id above, std::uint64_t hash) noexcept {
    const node_id node = free_.take() + 1;
    nodes_[node] = {.parent = above,
                    .children = no_node,
                    .holders = 0,
                    .root = above == no_node ? node : root_of(above),
                    .hash = hash};
    return node;
  }

  [[nodiscard]] match compare(node_id node, const block_key& key) const noexcept {
    if (node == no_node) return {};
    return {node, common_tokens(siblings_.key_of(node), key)};
  }

  fixed_array<node_state> nodes_;
  sibling_order siblings_;
  index_pool free_;
  std::map<scope_key, node_id, scope_order> roots_;
  fixed_array<const scope_key*> scopes_;  // [node], for roots
};

}  // namespace kvcache::detail
