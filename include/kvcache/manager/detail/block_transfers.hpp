#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/manager/manager.hpp"

namespace kvcache::detail {

/// One position's bundles, of all families with one window, held for a transfer. Nothing else writes to them or
/// reclaims them until they are given back.
struct lease {
  std::int32_t position = 0;
  std::int32_t window = 0;
  std::int64_t time_to_live = 0;    ///< In nanoseconds.
  std::vector<block_id> bundles{};  ///< [family]
  std::vector<block_id> blocks{};   ///< [group]
};

/// All that the manager knows of a sequence whose tokens are committed.
struct sequence_image {
  struct family_image {
    std::int32_t last_query = 0;
    std::vector<saved_entry> entries{};
    std::vector<block_id> blocks{};  ///< [entry][group]
  };

  std::int32_t length = 0;
  retention_rule rule{};
  std::vector<family_image> families{};
};

/// What the tiers may do to a manager, whatever its policies.
class prefix_port {
 public:
  virtual ~prefix_port() = default;

  [[nodiscard]] virtual std::uint64_t invalidations() const = 0;
  /// How often a call has found too little room.
  [[nodiscard]] virtual std::uint64_t shortages() const = 0;
  [[nodiscard]] virtual std::int64_t available_blocks() const = 0;
  /// How many of a prompt's tokens the pool could serve, if it had them.
  [[nodiscard]] virtual std::int32_t reusable(std::size_t tokens, const request_options& options) const = 0;
  /// Leases all that is cached of the prompt's full blocks, in order.
  virtual void pin(const prompt_ref& prompt, std::vector<lease>& leases) = 0;
  /// The same, but blocks that a window has passed and no request is expected to need are leased only as far as free
  /// blocks can stand in for them. Otherwise the pool would have to reclaim needed ones while they are being stored.
  virtual void pin_to_store(const prompt_ref& prompt, std::vector<lease>& leases) = 0;
  /// Gives the lease new bundles. The pool has room.
  virtual void fill(lease& empty) = 0;
  /// Publishes leases of new bundles, which are in order and now hold the prompt's blocks.
  virtual void publish(const prompt_ref& prompt, const media_owner& media, caching_terms terms,
                       std::span<const lease* const> loaded) = 0;
  virtual void give_back(std::span<const lease> leases) = 0;
  /// The last of the prompt's full blocks that is still in the prefix tree, or `no_node`. It does not count as a use.
  [[nodiscard]] virtual node_id last_cached(const prompt_ref& prompt) const = 0;
};

template <class Manager>
class transfer_port final : public prefix_port {
 public:
  explicit transfer_port(Manager& manager) noexcept : manager_(manager) {}

  [[nodiscard]] const model_shape& model() const noexcept { return manager_.config_.model; }
  [[nodiscard]] std::span<const layer_family> families() const noexcept { return manager_.held_.families(); }
  [[nodiscard]] std::uint64_t invalidations() const override { return manager_.invalidations_; }
  [[nodiscard]] std::uint64_t shortages() const override { return manager_.shortages_; }
  [[nodiscard]] std::int64_t available_blocks() const override { return pool().available_blocks(); }

  [[nodiscard]] std::int32_t reusable(std::size_t tokens, const request_options& options) const override {
    const std::int32_t longest = manager_.rules_.rule_for(options.budget).longest_hit(block_size()) + 1;
    return tokens < manager_.config_.prompts.min_tokens
               ? 0
               : static_cast<std::int32_t>(lesser(tokens, static_cast<std::size_t>(longest)));
  }

  void pin(const prompt_ref& prompt, std::vector<lease>& leases) override { pin_within(INT64_MAX, prompt, leases); }
  void pin_to_store(const prompt_ref& prompt, std::vector<lease>& leases) override {
    pin_within(pool().free_blocks(), prompt, leases);
  }

  void fill(lease& empty) override {
    for_families(empty.window, [&](const layer_family& family) {
      block_id& bundle = empty.bundles.emplace_back();
      bundle = pool().take(family);
      list_blocks(bundle, empty.blocks);
    });
  }

  void publish(const prompt_ref& prompt, const media_owner& media, caching_terms terms,
               std::span<const lease* const> loaded) override {
    auto& prefixes = pool().prefixes();
    for (const lease* each : loaded)
      prefixes.queue().expect({greater(terms.time_to_live, each->time_to_live), terms.priority});
    drop_expired();
    prefix_tree& tree = prefixes.tree();
    if (media) tree.allow_media();
    pool().make_room_for_node();
    node_id node = tree.root(prompt.scope);
    tree.hold(node);
    for (std::int32_t position = 0; node != no_node && !loaded.empty(); position += block_size()) {
      const node_id child = pool().node_to_publish(node, prompt.block_at(position, block_size()), media, terms);
      tree.hold(child);
      tree.let_go(std::exchange(node, child));
      for (; node != no_node && !loaded.empty() && loaded[0]->position == position; loaded = loaded.subspan(1)) {
        const std::int64_t time =
            loaded[0]->time_to_live == 0 ? 0 : greater(loaded[0]->time_to_live, terms.time_to_live);
        auto bundle = loaded[0]->bundles.begin();
        for_families(loaded[0]->window, [&](const layer_family& family) {
          if (prefixes.bundle_at(node, family) == no_block)
            prefixes.publish(*bundle, node, family, {time, terms.priority});
          ++bundle;
        });
      }
    }
    prefixes.mark(node, sequence_end);
    tree.let_go(node);
  }

  /// Last first, as a sequence does.
  void give_back(std::span<const lease> leases) override {
    manager_.read_clock();
    for (auto each = leases.rbegin(); each != leases.rend(); ++each) {
      for (const block_id bundle : each->bundles) pool().release(bundle);
    }
  }

  [[nodiscard]] node_id last_cached(const prompt_ref& prompt) const override {
    const prefix_tree& tree = manager_.tree();
    const node_id root = tree.find_root(prompt.scope);
    node_id node = root;
    for (std::int32_t position = 0; node != no_node; position += block_size()) {
      const prefix_tree::match child = tree.closest_child(node, prompt.block_at(position, block_size()));
      if (child.tokens < block_size()) break;
      node = child.node;
    }
    return node == root ? no_node : node;
  }

  [[nodiscard]] sequence_image image_of(sequence_id id) const {
    const sequence_progress progress = manager_.sequences_.at(id);
    require(progress.reserved == progress.committed, "cannot save sequence ", id.index, ": commit or truncate its ",
            progress.reserved - progress.committed, " uncommitted tokens first");
    require(!manager_.request_of(id.index).do_not_cache, "cannot save sequence ", id.index,
            ": its request is do_not_cache");
    sequence_image image{progress.committed, manager_.held_.rule(id.index)};
    for (const layer_family& family : families()) {
      auto& part = image.families.emplace_back();
      const auto table = manager_.table(family.first_group);
      for (std::int32_t index = 0; index < table.size(id.index); ++index) {
        part.entries.push_back({table.entry(id.index, index).first_position});
        list_blocks(pool().contents_of(table.entry(id.index, index).block), part.blocks);
      }
      if (const block_scores* scores = manager_.budgets_.scores_if_any(id.index, family))
        part.last_query = scores->save(part.entries);
    }
    return image;
  }

  /// Starts a sequence like the image, whose entries ascend, and lists its new blocks there. Empty if there is no room.
  template <class Error>
  [[nodiscard]] std::optional<sequence_id> open(sequence_image& image) {
    check<Error>(image);
    demand wanted;
    for (const layer_family& family : families()) {
      auto& part = image.families[static_cast<std::size_t>(family.index)];
      wanted = manager_.held_.to_hold(family, std::ssize(part.entries), wanted);
      part.blocks.reserve(part.entries.size() * static_cast<std::size_t>(family.groups));
    }
    const bool has_room = manager_.grant(wanted) && !manager_.sequences_.full();
    if (!has_room) return std::nullopt;
    manager_.budgets_.make_room(manager_.sequences_.next_index(), wanted.longest_row);
    manager_.read_clock();

    const sequence_id id = manager_.sequences_.open(image.length);
    manager_.held_.rule(id.index) = image.rule;
    manager_.request_of(id.index).prompt_tokens = static_cast<std::size_t>(image.length);
    for (const layer_family& family : families()) {
      auto& part = image.families[static_cast<std::size_t>(family.index)];
      for (const saved_entry& entry : part.entries) {
        const block_id bundle = pool().take(family);
        manager_.held_.append(id.index, family, {bundle, entry.position});
        list_blocks(bundle, part.blocks);
      }
      if (block_scores* scores = manager_.budgets_.scores_if_any(id.index, family))
        scores->restore(part.entries, part.last_query);
    }
    return id;
  }

 private:
  [[nodiscard]] auto& pool() const noexcept { return manager_.held_.pool(); }
  [[nodiscard]] std::int32_t block_size() const noexcept { return manager_.config_.block_size; }

  void for_families(std::int32_t window, const auto& visit) const {
    for (const layer_family& family : families()) {
      if (family.window == window && !family.is_staging) visit(family);
    }
  }

  void pin_within(std::int64_t max_unneeded_blocks, const prompt_ref& prompt, std::vector<lease>& leases) {
    drop_expired();
    const prefix_tree& tree = manager_.tree();
    node_id node = tree.find_root(prompt.scope);
    for (std::int32_t position = 0; node != no_node; position += block_size()) {
      const prefix_tree::match child = tree.closest_child(node, prompt.block_at(position, block_size()));
      if (child.tokens < block_size()) return;
      node = child.node;
      for (const layer_family& first : families()) {
        if (first.is_staging ||
            (first.index > 0 && families()[static_cast<std::size_t>(first.index - 1)].window == first.window))
          continue;
        lease found{.position = position, .window = first.window};
        for_families(first.window, [&](const layer_family& family) {
          found.bundles.push_back(manager_.prefixes().bundle_at(node, family));
        });
        if (std::count(found.bundles.begin(), found.bundles.end(), no_block) > 0) continue;
        found.time_to_live = manager_.prefixes().queue().terms_of(found.bundles[0]).time_to_live;
        for (const block_id bundle : found.bundles) list_blocks(bundle, found.blocks);
        // A load of this prompt ends on a full block, or on the one before, and needs the window there.
        const bool is_behind =
            std::ssize(prompt.tokens) - position >= std::int64_t{first.window} + std::int64_t{3} * block_size();
        if (is_behind && manager_.prefixes().is_unneeded(found.bundles[0])) {
          max_unneeded_blocks -= std::ssize(found.blocks);
          if (max_unneeded_blocks < 0) continue;
        }
        for (const block_id bundle : leases.emplace_back(std::move(found)).bundles) pool().share(bundle);
      }
    }
  }

  void list_blocks(block_id bundle, std::vector<block_id>& blocks) const {
    for (; bundle != no_block; bundle = pool().next(bundle)) blocks.push_back(bundle);
  }

  void drop_expired() {
    manager_.read_clock();
    while (pool().expire_one()) {
    }
  }

  template <class Error>
  void check(const sequence_image& image) const {
    require<Error>(manager_.rules_.allows(image.rule),
                   "the sequence was saved under another eviction policy, or with a larger budget");
    const auto has = [&](const layer_family& family, position_range range) {
      const auto& entries = image.families[static_cast<std::size_t>(family.index)].entries;
      const auto held = std::count_if(entries.begin(), entries.end(), [&](const saved_entry& entry) {
        return entry.position < range.end && range.begin - entry.position < block_size();
      });
      return range.empty() || held == ceil_div(range.end, block_size()) - range.begin / block_size();
    };
    require<Error>(manager_.held_.has_needs(image.rule, image.length, image.length, has),
                   "the saved sequence lacks blocks that its next token needs");
  }

  Manager& manager_;
};

}  // namespace kvcache::detail
