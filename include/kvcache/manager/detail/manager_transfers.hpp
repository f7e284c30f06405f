#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kvcache/manager/detail/block_transfers.hpp"
#include "kvcache/manager/detail/manager_state.hpp"

namespace kvcache::detail {

template <class State>
class manager_transfers final : public block_transfers {
 public:
  explicit manager_transfers(State& state) noexcept : state_(state), block_size_(state.config.block_size) {}

  [[nodiscard]] std::uint64_t invalidations() const override { return state_.invalidations; }
  [[nodiscard]] std::uint64_t shortages() const override { return state_.shortages; }
  [[nodiscard]] std::int64_t available_blocks() const override { return pool().available_blocks(); }

  [[nodiscard]] std::int32_t reusable(std::size_t tokens, const request_options& options) const override {
    const auto longest =
        static_cast<std::size_t>(state_.retentions.for_budget(options.budget).longest_hit(block_size_)) + 1;
    return tokens < state_.config.prompts.min_tokens ? 0 : static_cast<std::int32_t>(lesser(tokens, longest));
  }

  [[nodiscard]] node_id last_cached(const prompt_ref& prompt) const override {
    node_id last = no_node;
    for_each_node(prompt, [&](node_id node, std::int32_t /*position*/) { last = node; });
    return last;
  }

  void pin(const prompt_ref& prompt, std::vector<lease>& leases, bool spares_pool) override {
    std::int64_t spare_blocks = spares_pool ? pool().free_blocks() : INT64_MAX;
    state_.free_expired();
    const auto& cached = state_.prefixes();
    for_each_node(prompt, [&](node_id node, std::int32_t position) {
      for (const layer_kind& first : cached_kinds(kinds())) {
        if (first.index > 0 && kinds()[static_cast<std::size_t>(first.index - 1)].keeps == first.keeps) continue;
        lease found{.position = position, .kind = first.index};
        for_each_kind(found,
                      [&](const layer_kind& kind, std::size_t) { list(cached.block_at(node, kind), found.blocks); });
        if (std::ssize(found.blocks) < groups_with_rule(kinds(), first.keeps)) continue;
        found.time_to_live = cached.queue().hints_of(found.blocks[0]).time_to_live;
        // A load of this prompt ends on its last full block or the one before, and needs the window that ends there.
        const bool is_passed =
            std::ssize(prompt.tokens) - position >= first.keeps.tokens() + std::int64_t{3} * block_size_;
        if (is_passed && cached.is_unneeded(found.blocks[0])) {
          spare_blocks -= std::ssize(found.blocks);
          if (spare_blocks < 0) continue;
        }
        const lease& added = leases.emplace_back(std::move(found));
        for_each_kind(added, [&](const layer_kind&, std::size_t group) { pool().share(added.blocks[group]); });
      }
    });
  }

  void allocate(lease& empty) override {
    empty.blocks.reserve(
        static_cast<std::size_t>(groups_with_rule(kinds(), kinds()[static_cast<std::size_t>(empty.kind)].keeps)));
    for_each_kind(empty, [&](const layer_kind& kind, std::size_t) { list(pool().take(kind), empty.blocks); });
  }

  void publish(const prompt_ref& prompt, const media_owner& media, cache_hints hints,
               std::span<const lease* const> loaded) override {
    auto& cached = state_.prefixes();
    for (const lease* each : loaded)
      cached.queue().allow({greater(hints.time_to_live, each->time_to_live), hints.priority});
    state_.free_expired();
    prefix_tree& tree = cached.tree();
    if (media) tree.allow_media();
    pool().make_room_for_node();
    node_id node = tree.root(prompt.scope);
    tree.hold(node);
    for (std::int32_t position = 0; node != no_node && !loaded.empty(); position += block_size_) {
      const node_id child = pool().node_to_publish(node, prompt.block_at(position, block_size_), media, hints);
      tree.hold(child);
      tree.let_go(std::exchange(node, child));
      for (; node != no_node && !loaded.empty() && loaded[0]->position == position; loaded = loaded.subspan(1)) {
        const lease& each = *loaded[0];
        const std::int64_t time = each.time_to_live == 0 ? 0 : greater(each.time_to_live, hints.time_to_live);
        for_each_kind(each, [&](const layer_kind& kind, std::size_t group) {
          if (cached.block_at(node, kind) == no_block)
            cached.publish(each.blocks[group], node, kind, {time, hints.priority});
        });
      }
    }
    cached.mark(node, sequence_end);
    tree.let_go(node);
  }

  /// Last first, as a sequence's blocks are, so that a prefix is reclaimed from its end.
  void release(std::span<const lease> leases) override {
    state_.read_clock();
    for (auto each = leases.rbegin(); each != leases.rend(); ++each)
      for_each_kind(*each, [&](const layer_kind&, std::size_t group) { pool().release(each->blocks[group]); });
  }

  [[nodiscard]] sequence_snapshot snapshot(sequence_id id) const override {
    const auto& tables = state_.tables;
    sequence_snapshot saved{state_.committed_length(id, "cannot save sequence "), tables.retention[id.index]};
    require(!state_.requests[id.index].do_not_cache, "cannot save sequence ", id.index,
            ": its request is do_not_cache");
    for (const layer_kind& kind : kinds()) {
      auto& part = saved.kinds.emplace_back();
      for (std::int32_t index = 0; index < tables.size(id.index, kind); ++index) {
        const table_entry entry = tables.entry(id.index, kind, index);
        part.entries.push_back({entry.first_position});
        list(pool().contents_of(entry.block), part.blocks);
      }
      if (const block_scores* scores = state_.budgets.scores_if_any(id.index, kind))
        part.last_query = scores->save(part.entries);
    }
    return saved;
  }

  [[nodiscard]] const char* mismatch(const sequence_snapshot& saved) const override {
    if (!state_.retentions.allows(saved.retention))
      return "the sequence was saved under another eviction policy, or with a larger budget";
    const auto holds = [&](const layer_kind& kind, position_range range) {
      const auto& entries = saved.kinds[static_cast<std::size_t>(kind.index)].entries;
      const auto held = std::count_if(entries.begin(), entries.end(), [&](const saved_entry& entry) {
        return entry.position < range.end && range.begin - entry.position < block_size_;
      });
      return range.empty() || held == ceil_div(range.end, block_size_) - range.begin / block_size_;
    };
    const bool is_whole = saved.retention.can_resume(state_.tables, saved.length, saved.length, holds);
    return is_whole ? nullptr : "the saved sequence lacks blocks that its next token needs";
  }

  [[nodiscard]] std::optional<sequence_id> restore(sequence_snapshot& saved) override {
    block_cost cost;
    for (const layer_kind& kind : kinds()) {
      auto& part = saved.kinds[static_cast<std::size_t>(kind.index)];
      cost.add(state_.tables, kind, 0, std::ssize(part.entries), std::ssize(part.entries));
      part.blocks.reserve(part.entries.size() * static_cast<std::size_t>(kind.groups));
    }
    if (!state_.has_room(cost) || state_.sequences.full()) return std::nullopt;
    state_.budgets.make_room(state_.sequences.next_index(), cost.longest_row);
    state_.read_clock();

    const sequence_id id = state_.sequences.open(saved.length);
    state_.tables.retention[id.index] = saved.retention;
    state_.requests[id.index].prompt_tokens = static_cast<std::size_t>(saved.length);
    for (const layer_kind& kind : kinds()) {
      auto& part = saved.kinds[static_cast<std::size_t>(kind.index)];
      for (const saved_entry& entry : part.entries) {
        const block_id block = pool().take(kind);
        state_.tables.append(id.index, kind, {block, entry.position});
        list(block, part.blocks);
      }
      if (block_scores* scores = state_.budgets.scores_if_any(id.index, kind))
        scores->restore(part.entries, part.last_query);
    }
    return id;
  }

 private:
  [[nodiscard]] auto& pool() const noexcept { return state_.tables.pool; }
  [[nodiscard]] std::span<const layer_kind> kinds() const noexcept { return state_.tables.kinds; }

  /// Calls `visit(kind, group)` for each kind of a lease, where `group` is the index of the kind's first block in it.
  void for_each_kind(const lease& held, const auto& visit) const {
    const auto rest = kinds().subspan(static_cast<std::size_t>(held.kind));
    for (auto kind = rest.begin(); kind != rest.end() && kind->keeps == rest[0].keeps; ++kind)
      visit(*kind, static_cast<std::size_t>(kind->first_group - rest[0].first_group));
  }

  /// Calls `visit(node, position)` for the prompt's full blocks, as far as they are in the prefix tree.
  void for_each_node(const prompt_ref& prompt, const auto& visit) const {
    const prefix_tree& tree = state_.prefixes().tree();
    node_id node = tree.find_root(prompt.scope);
    for (std::int32_t position = 0; node != no_node; position += block_size_) {
      const prefix_tree::match child = tree.closest_child(node, prompt.block_at(position, block_size_));
      if (child.tokens < block_size_) return;
      visit(node = child.node, position);
    }
  }

  /// Appends a block and those that are linked to it.
  void list(block_id block, std::vector<block_id>& blocks) const {
    for (; block != no_block; block = pool().next(block)) blocks.push_back(block);
  }

  State& state_;
  std::int32_t block_size_;
};

}  // namespace kvcache::detail
