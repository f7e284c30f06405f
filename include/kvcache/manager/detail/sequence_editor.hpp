#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "kvcache/manager/detail/manager_state.hpp"

namespace kvcache::detail {

/// The changes to one sequence that a manager's calls are made of. Each keeps the sequence's tables, states, scores and
/// place in the prefix tree in step.
template <eviction_policy Eviction, block_allocator Allocator, block_table Table>
struct sequence_editor : manager_state<Eviction, Allocator, Table> {
  using state = manager_state<Eviction, Allocator, Table>;
  using state::budgets, state::config, state::drafts, state::requests, state::sequences, state::states, state::tables;
  using state::has_room, state::prefixes, state::read_clock;
  using state::state;

  std::uint64_t dropped_blocks = 0;

  /// Opens a sequence on a hit for which there is room, and reserves its tokens up to `end`.
  sequence_id start(std::size_t prompt_tokens, prefix_hit hit, std::int32_t end, const request_options& options) {
    // All that can throw comes first.
    const auto cached_tokens = static_cast<std::size_t>(hit.tokens);
    request_record request{.prompt_tokens = prompt_tokens,
                           .cached_tokens = cached_tokens,
                           .cached_end = cached_tokens,
                           .cache_up_to = state::cache_limit(config.prompts, prompt_tokens, options),
                           .do_not_cache = options.do_not_cache,
                           .is_resumed = options.is_resumed,
                           .is_encoder = options.is_encoder,
                           .hints = prefixes().inherit({options.time_to_live.count(), options.priority}, hit),
                           .media = own(options.media),
                           .checkpoints = state::checkpoints_for(prompt_tokens, hit, options)};
    states.make_room(sequences.next_index());
    budgets.make_room(sequences.next_index(), tables.blocks_for(end));
    prefixes().queue().allow(request.hints);
    read_clock();
    if (request.media) prefixes().tree().allow_media();
    state::has_media = state::has_media || request.media;
    node_id root = no_node;
    if (hit.tokens == 0 && !options.do_not_cache) {
      tables.pool.make_room_for_node();
      root = prefixes().tree().root({options.salt, options.adapter});
    }

    const sequence_id id = sequences.open(hit.tokens);
    requests[id.index] = std::move(request);
    requests.cursors.move_to(prefixes().tree(), id.index, root);
    tables.retention[id.index] = state::retention_for(prompt_tokens, options);
    if (hit.tokens > 0) attach(id.index, hit);
    std::int64_t spare = tables.pool.available_blocks() - cost_to_grow(id, {hit.tokens, end}, false).blocks;
    grow(id, {hit.tokens, end}, false, spare);
    return id;
  }

  /// The positions of the sequence's next `tokens`. Throws if it may not add them.
  [[nodiscard]] position_range addition(sequence_id id, std::size_t tokens, bool is_chain) const {
    const sequence_progress& progress = sequences.at(id);
    const position_range added{progress.reserved, extended(progress.reserved, tokens)};
    if (added.empty()) return added;
    drafts.require_open(id.index, progress, is_chain);
    if (state::has_media) state::require_outside_spans(id.index, added.end);
    return added;
  }

  [[nodiscard]] block_cost cost_to_grow(sequence_id id, position_range added, bool are_drafts) const {
    block_cost cost = detail::cost_to_grow(tables, id.index, added);
    cost.blocks += states.cost_to_grow(tables.pool, id.index, sequences.at(id), added.end - added.begin, are_drafts);
    return cost;
  }

  /// As `has_room`, but a live sequence comes before the checkpoints that this step's reservations meant to keep.
  [[nodiscard]] bool has_room_to_grow(block_cost cost) {
    if (cost.blocks > tables.pool.available_blocks()) cost.blocks -= states.blocks_for_checkpoints(tables.pool);
    return has_room(cost);
  }

  /// After `has_room_to_grow`: makes the cost's blocks available, and returns how many more are.
  [[nodiscard]] std::int64_t spare_after(const block_cost& cost) noexcept {
    states.give_up_checkpoints(tables.pool, cost.blocks);
    return tables.pool.available_blocks() - cost.blocks;
  }

  bool try_to_grow(sequence_id id, position_range added, bool are_drafts) {
    const block_cost cost = cost_to_grow(id, added, are_drafts);
    if (!has_room_to_grow(cost)) return false;
    budgets.make_room(id.index, cost.longest_row);
    if (cost.blocks == 0 && !states.is_on()) {  // most steps
      sequences.reserve_up_to(id, added.end);
      return true;
    }
    states.make_room(id.index, are_drafts ? static_cast<std::size_t>(added.end - added.begin) : 0);
    read_clock();
    std::int64_t spare = spare_after(cost);
    grow(id, added, are_drafts, spare);
    return true;
  }

  /// `spare` is the available blocks that no reservation needs.
  void grow(sequence_id id, position_range added, bool are_drafts, std::int64_t& spare) {
    const sequence_progress& progress = sequences.at(id);
    tables.grow(id.index, added);
    budgets.sync(tables, id.index);
    states.grow(tables.pool, id.index, progress, added.end - added.begin, are_drafts,
                requests.awaits_checkpoint(id.index, progress), spare);
    sequences.reserve_up_to(id, added.end);
  }

  void attach(int sequence, prefix_hit hit) noexcept {
    tables.attach(sequence, hit, requests[sequence].hints, requests[sequence].is_resumed);
    states.attach(tables.pool, sequence, hit, requests[sequence].hints, requests[sequence].is_resumed);
    requests[sequence].hit_checkpoint = hit.last;
    requests.cursors.move_into(prefixes().tree(), sequence, hit.last, (hit.tokens - 1) % tables.block_size + 1);
  }

  [[nodiscard]] bool can_resume(int sequence, std::int32_t first, std::int32_t last) const noexcept {
    const auto holds = [&](const layer_kind& kind, position_range range) {
      return tables.holds(sequence, kind, range);
    };
    return tables.retention[sequence].can_resume(tables, first, last, holds);
  }

  /// Frees the blocks that the keep rules no longer need, and those that are over a budget.
  void trim(int sequence, std::int32_t length) noexcept {
    // Cross-attention reads an encoder's keys as its last token would, and so needs that token's staged keys.
    const bool is_encoder = requests[sequence].is_encoder;
    tables.release_passed(sequence, is_encoder ? length - 1 : length);
    budgets.sync(tables, sequence);
    if (is_encoder) return;
    if (const std::int64_t dropped = budgets.trim(tables, sequence, length); dropped > 0) {
      requests.stop(prefixes(), sequence);
      dropped_blocks += static_cast<std::uint64_t>(dropped);
    }
  }

  /// The tokens between two trims, or 0 for one at every commit. A trim moves the whole table row, so one for each
  /// small commit of a huge chunk would take quadratic time.
  [[nodiscard]] std::int32_t trim_interval(const sequence_progress& progress) const noexcept {
    const auto uncommitted = static_cast<std::uint32_t>(progress.reserved - progress.committed);
    return std::cmp_less_equal(uncommitted, 1024 * tables.block_size)
               ? 0
               : static_cast<std::int32_t>(std::bit_floor(uncommitted) / 8);
  }
};

}  // namespace kvcache::detail
