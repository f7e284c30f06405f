#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/manager/detail/block_pool.hpp"
#include "kvcache/manager/detail/retention.hpp"
#include "kvcache/table/detail/table_store.hpp"

namespace kvcache::detail {

/// Every sequence's block tables, and the pool whose blocks they refer to. A sequence is named by its index. No call
/// checks its arguments or can fail: `block_costs` says beforehand whether there is room.
template <eviction_policy Eviction, block_allocator Allocator, block_table Table>
class block_tables {
 public:
  block_tables(const manager_config& config, const bookkeeping& sizes, Eviction eviction)
      : kinds(sizes.kinds.begin(), sizes.kinds.end()),
        block_size(config.block_size),
        rewind(config.limits.rewind),
        max_row_entries(sizes.tables().row_entries),
        retention(config.limits.sequences),
        pool(config, sizes, std::move(eviction)),
        store(sizes.tables(), config.limits.sequences) {}

  std::vector<layer_kind> kinds;
  std::int32_t block_size;
  std::int32_t rewind;
  std::int32_t max_row_entries;
  fixed_array<sequence_retention> retention;  ///< [sequence]
  block_pool<Eviction, Allocator> pool;
  table_store<Table> store;

  // A kind's tables all have the same positions, so these read its first.
  [[nodiscard]] std::int32_t size(int sequence, const layer_kind& kind) const noexcept {
    return store.size(kind.first_group, sequence);
  }
  [[nodiscard]] table_entry entry(int sequence, const layer_kind& kind, std::int32_t index) const noexcept {
    const table_entry stored = store.entry(kind.first_group, sequence, index);
    return {pool.frames().block_in(stored.block), stored.first_position};
  }
  [[nodiscard]] block_id last_block(int sequence, const layer_kind& kind) const noexcept {
    return entry(sequence, kind, size(sequence, kind) - 1).block;
  }

  [[nodiscard]] std::int64_t blocks_for(std::int64_t tokens) const noexcept {
    return (tokens + block_size - 1) >> std::countr_zero(static_cast<unsigned>(block_size));
  }
  [[nodiscard]] std::int32_t block_start(std::int32_t position) const noexcept { return position & -block_size; }
  [[nodiscard]] bool continues_block(position_range added) const noexcept {
    return !added.empty() && block_start(added.begin) != added.begin;
  }
  /// Whether the new positions begin in a block that is shared or cached, and so needs a copy on write.
  [[nodiscard]] bool must_copy(int sequence, const layer_kind& kind, position_range added) const noexcept {
    return continues_block(added) && !pool.is_writable(last_block(sequence, kind));
  }
  /// How many of a hit's last blocks the next query needs.
  [[nodiscard]] std::int32_t hit_entries(prefix_hit hit, const layer_kind& kind) const noexcept {
    return ceil_div(hit.tokens, block_size) - kind.keeps.first_needed(hit.tokens) / block_size;
  }

  /// Whether the sequence has a block for every position in the range.
  [[nodiscard]] bool holds(int sequence, const layer_kind& kind, position_range range) const noexcept {
    const std::int32_t end = round_up(range.end, block_size);
    return range.empty() ||
           find(sequence, kind, end) - find(sequence, kind, range.begin) == end / block_size - range.begin / block_size;
  }

  /// Whether the kinds that are not cached, such as staged keys, still have the start of the block that `length` ends
  /// in.
  [[nodiscard]] bool has_uncached_blocks(int sequence, std::int32_t length) const noexcept {
    return std::all_of(kinds.begin(), kinds.end(), [&](const layer_kind& kind) {
      return kind.keeps.is_cached() || holds(sequence, kind, {block_start(length), length});
    });
  }

  /// Whether the sequence could publish its partly filled block at `position`: a hit may end inside it, and no fork
  /// shares it.
  [[nodiscard]] bool can_publish_partial(int sequence, std::int32_t position) const noexcept {
    return pool.prefixes().hits_inside_blocks() && std::all_of(kinds.begin(), kinds.end(), [&](const layer_kind& kind) {
             return pool.is_writable(entry(sequence, kind, find(sequence, kind, position)).block);
           });
  }

  /// Gives a sequence the cached blocks that the query after a hit needs, beyond those that it has already.
  void attach(int sequence, prefix_hit hit, cache_hints hints, bool is_resumed) noexcept {
    auto& cached = pool.prefixes();
    const node_id partial = cached.last_whole(hit) == hit.last ? no_node : hit.last;
    for (const layer_kind& kind : kinds) {
      const std::int32_t kept = size(sequence, kind);
      const std::int32_t entries = hit_entries(hit, kind);
      resize(sequence, kind, entries);
      node_id node = hit.last;
      std::int32_t position = round_up(hit.tokens, block_size);
      for (std::int32_t index = entries - 1; index >= kept; --index, node = cached.tree().parent(node)) {
        const block_id block = cached.block_at(node, kind);
        pool.share(block);
        cached.record_hit(block, node == partial ? cached.queue().hints_of(block) : hints, is_resumed);
        position -= block_size;
        set(sequence, kind, index, {block, position});
      }
    }
  }

  /// Counts a hit on each of the sequence's cached blocks, as `attach` does.
  void record_hits(int sequence, cache_hints hints, bool is_resumed) noexcept {
    auto& cached = pool.prefixes();
    for (const layer_kind& kind : kinds) {
      for (std::int32_t index = size(sequence, kind) - 1; index >= 0; --index) {
        if (const block_id block = entry(sequence, kind, index).block; cached.is_published(block))
          cached.record_hit(block, hints, is_resumed);
      }
    }
  }

  /// Readies a sequence of `length` tokens to `attach` a longer hit. It keeps only the full blocks that will be needed.
  void clear_for(int sequence, std::int32_t length, prefix_hit hit) noexcept {
    truncate(sequence, block_start(length));
    for (const layer_kind& kind : kinds)
      remove(sequence, kind, kind.keeps.first_needed(hit.tokens), [](std::int32_t /*position*/) { return true; });
  }

  /// Makes the positions `added`, which follow the sequence's end, writable.
  void grow(int sequence, position_range added) noexcept {
    const auto fresh = static_cast<std::int32_t>(blocks_for(added.end) - blocks_for(added.begin));
    for (const layer_kind& kind : kinds) {
      const std::int32_t entries = size(sequence, kind);
      if (must_copy(sequence, kind, added)) {
        const table_entry last = entry(sequence, kind, entries - 1);
        set(sequence, kind, entries - 1, {pool.take_copy(last.block, kind), last.first_position});
      }
      if (fresh > 0) resize(sequence, kind, entries + fresh);
      for (std::int32_t index = 0; index < fresh; ++index)
        set(sequence, kind, entries + index, {pool.take(kind), round_up(added.begin, block_size) + index * block_size});
    }
  }

  /// Adds a block, on which the caller has taken a reference, after all the sequence's others.
  void append(int sequence, const layer_kind& kind, table_entry added) noexcept {
    const std::int32_t entries = size(sequence, kind);
    resize(sequence, kind, entries + 1);
    set(sequence, kind, entries, added);
  }

  void fork(int parent, int child) noexcept {
    retention[child] = retention[parent];
    for (const layer_kind& kind : kinds) {
      const std::int32_t entries = size(parent, kind);
      resize(child, kind, entries);
      for (std::int32_t index = 0; index < entries; ++index) {
        const table_entry shared = entry(parent, kind, index);
        pool.share(shared.block);
        set(child, kind, index, shared);
      }
    }
  }

  /// Releases the blocks that start at `length` or later. They go last position first, across all kinds, because a hit
  /// needs a position's block in every kind, and so they should be reclaimed together.
  void truncate(int sequence, std::int32_t length) noexcept {
    for (std::int32_t position = INT32_MAX; position >= length;) {
      std::int32_t next = -1;
      for (const layer_kind& kind : kinds) {
        std::int32_t entries = size(sequence, kind);
        if (entries == 0) continue;
        table_entry last = entry(sequence, kind, entries - 1);
        if (last.first_position == position) {
          pool.release(last.block);
          resize(sequence, kind, --entries);
          if (entries == 0) continue;
          last = entry(sequence, kind, entries - 1);
        }
        next = greater(next, last.first_position);
      }
      position = next;
    }
  }

  /// Releases all of a sequence's blocks. A policy that learns is first told how long its answer was.
  void clear(int sequence, [[maybe_unused]] std::int32_t answer_tokens) noexcept {
    auto& cached = pool.prefixes();
    if constexpr (learning_policy<Eviction>) {
      for (const layer_kind& kind : kinds) {
        std::int32_t end = size(sequence, kind);
        while (end > 0 && !cached.is_published(entry(sequence, kind, end - 1).block)) --end;
        if (end > 0) cached.queue().eviction().finish(entry(sequence, kind, end - 1).block, answer_tokens);
      }
    }
    truncate(sequence, 0);
    for (const layer_kind& kind : kinds) cached.note_passed(sequence, kind, no_block);
  }

  /// Releases the blocks that no query needs again, even after a rewind from `length`.
  void release_passed(int sequence, std::int32_t length) noexcept {
    const token_retention mask = retention[sequence].mask;
    for (const layer_kind& kind : kinds) {
      const visible_keys keys = visible_under(kind.keeps, greater(0, length - rewind), mask);
      const block_id last = remove(sequence, kind, keys.recent.begin, [&](std::int32_t position) {
        return intersect({position, position + block_size}, {keys.sinks.begin, mask.sinks}).empty();
      });
      if (last != no_block && pool.prefixes().is_published(last)) pool.prefixes().note_passed(sequence, kind, last);
    }
  }

  /// Releases the blocks that end by `limit`, if `is_unwanted` holds for their first position. Returns the last of
  /// them.
  block_id remove(int sequence, const layer_kind& kind, std::int32_t limit, const auto& is_unwanted) noexcept {
    const std::int32_t entries = size(sequence, kind);
    std::int32_t kept = 0;
    block_id last = no_block;
    for (std::int32_t index = 0; index < entries; ++index) {
      const table_entry held = entry(sequence, kind, index);
      const bool is_past = held.first_position + block_size > limit;
      if (is_past && kept == index) return no_block;
      if (!is_past && is_unwanted(held.first_position)) {
        pool.release(held.block);
        last = held.block;
      } else if (kept++ != index) {
        set(sequence, kind, kept - 1, held);
      }
    }
    resize(sequence, kind, kept);
    return last;
  }

  /// Caches the sequence's blocks at `position` under `node`. If an equal request has already cached its own there, the
  /// sequence switches to those, and frees its duplicates.
  void publish(int sequence, std::int32_t position, node_id node, cache_hints hints) noexcept {
    for (const layer_kind& kind : cached_kinds(kinds)) {
      const std::int32_t index = find(sequence, kind, position);
      const block_id own = entry(sequence, kind, index).block;
      if (const block_id published = pool.prefixes().block_at(node, kind); published == no_block) {
        pool.prefixes().publish(own, node, kind, hints);
      } else {
        pool.share(published);
        pool.prefixes().queue().raise(published, hints);
        set(sequence, kind, index, {published, position});
        pool.release(own);
      }
    }
  }

 private:
  [[nodiscard]] std::int32_t find(int sequence, const layer_kind& kind, std::int32_t position) const noexcept {
    return find_entry(store.view(kind.first_group), sequence, position, block_size);
  }
  void resize(int sequence, const layer_kind& kind, std::int32_t entries) noexcept {
    for (int group = 0; group < kind.groups; ++group) store.resize(kind.first_group + group, sequence, entries);
  }
  void set(int sequence, const layer_kind& kind, std::int32_t index, table_entry value) noexcept {
    block_frames& frames = pool.frames();
    for (int group = kind.first_group; value.block != no_block; ++group, value.block = pool.next(value.block)) {
      store.set(group, sequence, index, {frames.frame_of(value.block), value.first_position});
      if (!frames.is_on()) continue;
      frames[value.block].group = group;
      frames[value.block].position = value.first_position;
    }
  }
};

}  // namespace kvcache::detail
