#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <tuple>

#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/core/detail/fixed_array.hpp"
#include "kvcache/prefix/detail/prefix_hash.hpp"
#include "kvcache/prefix/detail/sibling_order.hpp"

namespace kvcache::detail {

/// The token sequences that are cached, one node a block. Each scope has a root of its own. A node
/// lives while it has a child or a holder; a node shorter than a block never has children.
class prefix_tree {
 public:
  struct match {
    node_id node = no_node;
    std::int32_t tokens = 0;  ///< How many leading tokens agree.
  };

  /// Node ids stay below `capacity`.
  prefix_tree(std::int32_t capacity, int block_size)
      : nodes_(capacity), siblings_(capacity, block_size), free_(capacity - 1), scopes_(capacity) {}

  [[nodiscard]] std::int64_t room() const noexcept { return free_.available(); }
  [[nodiscard]] node_id parent(node_id node) const noexcept { return nodes_[node].parent; }
  [[nodiscard]] std::span<const token_id> tokens(node_id node) const noexcept { return siblings_.tokens(node); }

  [[nodiscard]] bool has_children(node_id node) const noexcept { return nodes_[node].children != no_node; }
  /// None unless it has exactly one.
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

  /// The scope's root, made if need be, or none if there is no room for it. Hold it at once.
  [[nodiscard, KVCACHE_COLD]] node_id root(scope_ref scope) {
    if (const node_id found = find_root(scope); found != no_node || room() == 0) return found;
    const auto entry = roots_.emplace(scope, no_node).first;
    entry->second = make_node(no_node, hash_of(scope));
    scopes_[entry->second] = &entry->first;
    return entry->second;
  }

  /// The child that shares the most leading tokens with `key`, and one equal to it if there is one.
  [[nodiscard, KVCACHE_NOINLINE]] match closest_child(node_id node, const block_key& key) const noexcept {
    const auto [before, after] = siblings_.find(nodes_[node].children, key);
    const match first = compare(before, key);
    const match second = compare(after, key);
    return first.tokens > second.tokens ? first : second;
  }

  /// The same among the children for which `is_usable` holds. Less than a block is at stake, so it gives up once 64
  /// closer ones were not.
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

  /// Needs room, and no child with the same tokens. Hold the new node at once.
  [[nodiscard]] node_id add_child(node_id node, const block_key& key, const media_owner& owner) noexcept {
    const node_id child = make_node(node, hash_of(hash(node), key));
    siblings_.insert(nodes_[node].children, child, key, owner);
    return child;
  }

  void hold(node_id node) noexcept {
    if (node != no_node) ++nodes_[node].holders;
  }

  /// Removes the node, and then its ancestors, as far as nothing else keeps them.
  [[KVCACHE_NOINLINE]] void let_go(node_id node) noexcept {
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
    node_id children;  // the top of their treap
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

  [[nodiscard, KVCACHE_NOINLINE]] match compare(node_id node, const block_key& key) const noexcept {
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
