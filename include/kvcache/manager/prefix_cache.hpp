#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/core/config.hpp"
#include "kvcache/core/fixed_array.hpp"
#include "kvcache/core/layer_groups.hpp"
#include "kvcache/core/visibility.hpp"
#include "kvcache/eviction/eviction_policy.hpp"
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
  prefix_cache(const manager_config& config, std::span<const layer_family> families, Eviction eviction)
      : families_(families.begin(), families.end()),
        block_size_(config.block_size),
        tree_(node_capacity(config, families), config.block_size),
        shelves_(std::int64_t{node_capacity(config, families)} * std::ssize(families)),
        listings_(static_cast<std::int64_t>(config.blocks)),
        eviction_(std::move(eviction)) {
    eviction_.resize(config.blocks);
  }

  [[nodiscard]] prefix_tree& tree() noexcept { return tree_; }
  [[nodiscard]] const prefix_tree& tree() const noexcept { return tree_; }
  [[nodiscard]] const Eviction& eviction() const noexcept { return eviction_; }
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
  [[nodiscard]] prefix_hit longest_hit(scope_ref scope, std::span<const token_id> tokens) const noexcept {
    prefix_hit best;
    std::int64_t shortest_valid = 0;  // the first length whose query sees none of the gaps so far
    std::int32_t length = 0;
    for (node_id node = tree_.find_root(scope); node != no_node && !tokens.empty();) {
      const auto key = tokens.first(std::min(tokens.size(), static_cast<std::size_t>(block_size_)));
      const prefix_tree::match child = tree_.closest_child(node, key);
      if (child.tokens < (families_.back().is_staging ? block_size_ : 1)) break;  // staged keys are not cached
      for (const layer_family& family : families_) {
        if (family.is_staging || bundle_at(child.node, family) != no_block) continue;
        if (family.window == 0) return best;
        shortest_valid = std::max(shortest_valid, std::int64_t{length} + block_size_ + family.window - 1);
      }
      length += child.tokens;
      if (length >= shortest_valid) best = {length, child.node};
      node = child.tokens == block_size_ ? child.node : no_node;
      tokens = tokens.subspan(key.size());
    }
    return best;
  }

  /// The node has no bundle of this family yet.
  void publish(block_id bundle, node_id node, const layer_family& family) noexcept {
    shelves_[shelf_index(node, family.index)].bundle_plus_one = index_of(bundle) + 1;
    listings_[bundle] = {.node = node, .family = static_cast<std::int16_t>(family.index)};
    tree_.hold(node);
    eviction_.record(bundle, block_event::stored);
  }

  void record_hit(block_id bundle) noexcept { eviction_.record(bundle, block_event::reused); }

  /// No sequence holds the bundle any more. One that `slid` out of a window may go before its
  /// successors, since a conversation continues from its tail; any other goes after them.
  void park(block_id bundle, bool slid) noexcept {
    eviction_.record(bundle, block_event::released);
    listings_[bundle].slid = slid;
    set_idle(bundle, true);
  }

  void unpark(block_id bundle) noexcept { set_idle(bundle, false); }

  /// Unpublishes and returns an idle bundle, of which there is at least one.
  [[nodiscard]] block_id evict() noexcept {
    const block_id bundle = eviction_.take();
    listing& listed = listings_[bundle];
    listed.offered = false;
    set_idle(bundle, false);
    shelves_[shelf_index(listed.node, listed.family)].bundle_plus_one = 0;
    tree_.let_go(std::exchange(listed.node, no_node));
    return bundle;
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

  void update_offer(block_id bundle) noexcept {
    listing& listed = listings_[bundle];
    const bool offered =
        listed.idle && (listed.slid || shelves_[shelf_index(listed.node, listed.family)].idle_children == 0);
    if (offered == std::exchange(listed.offered, offered)) return;
    if (offered) {
      eviction_.offer(bundle);
    } else {
      eviction_.withdraw(bundle);
    }
  }

  std::vector<layer_family> families_;
  std::int32_t block_size_;
  prefix_tree tree_;
  fixed_array<shelf> shelves_;     // [node][family]
  fixed_array<listing> listings_;  // [bundle]
  Eviction eviction_;
  std::int64_t idle_blocks_ = 0;
};

}  // namespace kvcache::detail
