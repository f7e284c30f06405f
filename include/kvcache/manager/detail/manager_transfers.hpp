#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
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
    const auto longest = static_cast<std::size_t>(state_.retention_for(tokens, options).longest_hit(block_size_)) + 1;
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
        found.time_to_live = cached.queue().hints_of(block_in(found, 0)).time_to_live;
        // A load of this prompt ends on its last full block or the one before, and needs the window that ends there.
        const bool is_passed =
            std::ssize(prompt.tokens) - position >= first.keeps.tokens() + std::int64_t{3} * block_size_;
        if (is_passed && cached.is_unneeded(block_in(found, 0))) {
          spare_blocks -= std::ssize(found.blocks);
          if (spare_blocks < 0) continue;
        }
        share(leases.emplace_back(std::move(found)));
      }
      if (const block_id checkpoint = cached.state_at(node); checkpoint != no_block) {
        lease found{position, lease::checkpoint, cached.queue().hints_of(checkpoint).time_to_live};
        list(checkpoint, found.blocks);
        share(leases.emplace_back(std::move(found)));
      }
    });
  }

  [[nodiscard]] int blocks_in(const lease& held) const override {
    int blocks = 0;
    for_each_kind(held, [&](const layer_kind& kind, std::size_t) { blocks += kind.groups; });
    return blocks;
  }

  void allocate(lease& empty) override {
    empty.blocks.reserve(static_cast<std::size_t>(blocks_in(empty)));
    for_each_kind(empty, [&](const layer_kind& kind, std::size_t) { list(pool().take(kind), empty.blocks); });
    pin_frames(empty, 1);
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
            cached.publish(block_in(each, group), node, kind, {time, hints.priority});
        });
      }
    }
    cached.mark(node, sequence_end);
    tree.let_go(node);
  }

  /// Last first, as a sequence's blocks are, so that a prefix is reclaimed from its end.
  void release(std::span<const lease> leases) override {
    state_.read_clock();
    for (auto each = leases.rbegin(); each != leases.rend(); ++each) {
      pin_frames(*each, -1);
      for_each_kind(*each, [&](const layer_kind&, std::size_t group) { pool().release(block_in(*each, group)); });
    }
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
    if (const block_id state = state_.states.at(id.index, saved.length); state != no_block)
      list(pool().contents_of(state), saved.state);
    saved.reading = state_.config.reading;
    saved.is_encoder = state_.requests[id.index].is_encoder;
    for (const media_range& range : state_.requests[id.index].ranges()) {
      if (range.is_bidirectional) saved.spans.push_back({range.begin, range.end});
    }
    return saved;
  }

  [[nodiscard]] const char* mismatch(const sequence_snapshot& saved) const override {
    const sequence_retention& kept = saved.retention;
    const bool keeps_all = (kept.mask.sinks | kept.mask.window | kept.blocks | kept.recent) == 0 && !kept.has_holes;
    if (!(saved.is_encoder ? keeps_all : state_.retentions.allows(kept)))
      return "the sequence was saved under another eviction policy, or with a larger budget";
    const selective_reading reading = state_.config.reading;
    if (saved.reads_selectively() &&
        (!reading.is_on() || reading.share != saved.reading.share || reading.min_tokens != saved.reading.min_tokens))
      return "the sequence was saved with selective reading, and this cache has another share or min_tokens";
    const auto holds = [&](const layer_kind& kind, position_range range) {
      const auto& entries = saved.kinds[static_cast<std::size_t>(kind.index)].entries;
      const auto held = std::count_if(entries.begin(), entries.end(), [&](const saved_entry& entry) {
        return entry.position < range.end && range.begin - entry.position < block_size_;
      });
      return range.empty() || held == ceil_div(range.end, block_size_) - range.begin / block_size_;
    };
    // Cross-attention reads an encoder's keys as its last token would.
    const std::int32_t query = saved.is_encoder ? greater(saved.length - 1, 0) : saved.length;
    const bool is_whole = kept.can_resume(state_.tables, query, saved.length, holds);
    return is_whole ? nullptr : "the saved sequence lacks blocks that its next token needs";
  }

  [[nodiscard]] std::optional<sequence_id> restore(sequence_snapshot& saved) override {
    block_cost cost;
    for (const layer_kind& kind : kinds()) {
      auto& part = saved.kinds[static_cast<std::size_t>(kind.index)];
      cost.add(state_.tables, kind, 0, std::ssize(part.entries), std::ssize(part.entries));
      part.blocks.reserve(part.entries.size() * static_cast<std::size_t>(kind.groups));
    }
    const int parts = saved.length > 0 ? state_.states.parts() : 0;
    cost.blocks += parts;
    saved.state.reserve(static_cast<std::size_t>(parts));
    if (!state_.has_room(cost) || state_.sequences.full()) return std::nullopt;
    state_.budgets.make_room(state_.sequences.next_index(), cost.longest_row);
    state_.states.make_room(state_.sequences.next_index());
    media_owner media = media_of(saved);
    state_.read_clock();

    const sequence_id id = state_.sequences.open(saved.length);
    state_.tables.retention[id.index] = saved.retention;
    state_.has_media = state_.has_media || media;
    request_record& request = state_.requests[id.index] = request_record();
    request.prompt_tokens = static_cast<std::size_t>(saved.length);
    request.is_encoder = saved.is_encoder;
    request.media = std::move(media);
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
    if (parts > 0) {
      const block_id state = pool().take(state_.prefixes().state_kind());
      state_.states.append(id.index, {saved.length, state});
      list(state, saved.state);
    }
    return id;
  }

 private:
  [[nodiscard]] auto& pool() const noexcept { return state_.tables.pool; }
  [[nodiscard]] std::span<const layer_kind> kinds() const noexcept { return state_.tables.kinds; }

  /// A restored sequence caches nothing, so its media need no digests.
  [[nodiscard]] static media_owner media_of(const sequence_snapshot& saved) {
    std::vector<media_range> ranges;
    ranges.reserve(saved.spans.size() + 1);
    for (const position_range& span : saved.spans) ranges.push_back({span.begin, span.end, {}, true});
    if (saved.is_encoder && ranges.empty()) ranges.push_back({0, saved.length});  // an encoder always has one
    return own(ranges);
  }

  [[nodiscard]] block_id block_in(const lease& held, std::size_t group) const noexcept {
    return pool().frames().block_in(held.blocks[group]);
  }

  void pin_frames(const lease& held, std::int32_t change) noexcept {
    for_each_kind(held,
                  [&](const layer_kind&, std::size_t group) { pool().frames().pin(block_in(held, group), change); });
  }

  void share(const lease& held) noexcept {
    for_each_kind(held, [&](const layer_kind&, std::size_t group) { pool().share(block_in(held, group)); });
    pin_frames(held, 1);
  }

  /// Calls `visit(kind, group)` for each kind of a lease, where `group` is the index of the kind's first block in it.
  void for_each_kind(const lease& held, const auto& visit) const {
    if (held.kind == lease::checkpoint) return visit(state_.prefixes().state_kind(), std::size_t{0});
    const auto rest = kinds().subspan(static_cast<std::size_t>(held.kind));
    for (auto kind = rest.begin(); kind != rest.end() && kind->keeps == rest[0].keeps; ++kind)
      visit(*kind, static_cast<std::size_t>(kind->first_group - rest[0].first_group));
  }

  /// Calls `visit(node, position)` for the prompt's full blocks, or all if it `may_hit_all`, as far as they are in the
  /// prefix tree.
  void for_each_node(const prompt_ref& prompt, const auto& visit) const {
    const prefix_tree& tree = state_.prefixes().tree();
    node_id node = tree.find_root(prompt.scope);
    for (std::int32_t position = 0; node != no_node; position += block_size_) {
      const block_key key = prompt.block_at(position, block_size_);
      if (key.size() < (prompt.may_hit_all ? 1 : block_size_)) return;
      const prefix_tree::match child = tree.closest_child(node, key);
      if (child.tokens < key.size()) return;
      visit(node = child.node, position);
    }
  }

  /// Appends the frames of a block and of those that are linked to it.
  void list(block_id block, std::vector<block_id>& blocks) const {
    for (; block != no_block; block = pool().next(block)) blocks.push_back(pool().frames().frame_of(block));
  }

  State& state_;
  std::int32_t block_size_;
};

}  // namespace kvcache::detail
