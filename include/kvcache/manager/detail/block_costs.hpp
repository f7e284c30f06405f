#pragma once

// What an operation on `block_tables` would take. The manager asks first and acts after, so a refusal changes nothing.

#include <algorithm>
#include <cstdint>
#include <span>

#include "kvcache/manager/detail/block_tables.hpp"
#include "kvcache/manager/detail/sequence_states.hpp"

namespace kvcache::detail {

struct block_cost {
  std::int64_t blocks = 0;  ///< To be taken from those that are free or idle.
  std::int64_t table_room = 0;
  std::int64_t longest_row = 0;  ///< In table entries.

  /// Adds a kind whose table rows go from one size to another, while it takes blocks for `taken` positions.
  void add(const auto& tables, const layer_kind& kind, std::int32_t from, std::int64_t to,
           std::int64_t taken) noexcept {
    const auto& table = tables.store.policy();
    blocks += taken * kind.groups;
    table_room += (table.room_for(static_cast<std::int32_t>(to)) - table.room_for(from)) * kind.groups;
    longest_row = greater(longest_row, to);
  }

  [[nodiscard]] bool fits(const auto& tables) const noexcept {
    return blocks <= tables.pool.available_blocks() && table_room <= tables.store.policy().room_left() &&
           longest_row <= tables.max_row_entries;
  }
};

[[nodiscard]] std::int64_t state_blocks(const auto& tables) noexcept {
  return tables.pool.prefixes().state_kind().groups;
}

/// How many of the blocks that a hit needs are idle, and so count as available until it takes them.
[[nodiscard]] std::int64_t idle_entries(const auto& tables, prefix_hit hit, const layer_kind& kind) noexcept {
  const auto& cached = tables.pool.prefixes();
  std::int64_t idle = 0;
  node_id node = hit.last;
  for (std::int32_t left = tables.hit_entries(hit, kind); left > 0; --left, node = cached.tree().parent(node))
    idle += cached.is_idle(cached.block_at(node, kind)) ? 1 : 0;
  return idle;
}

/// How many of a sequence's blocks nothing else uses.
[[nodiscard]] std::int64_t unshared_entries(const auto& tables, int sequence, const layer_kind& kind) noexcept {
  std::int64_t unshared = 0;
  for (std::int32_t index = 0; index < tables.size(sequence, kind); ++index)
    unshared += tables.pool.has_one_user(tables.entry(sequence, kind, index).block) ? 1 : 0;
  return unshared;
}

/// To start a sequence on a hit, and reserve the tokens up to `end`. It takes one state: a new one, an idle checkpoint,
/// or the copy of one that is in use.
[[nodiscard]] block_cost cost_to_admit(const auto& tables, prefix_hit hit, std::int32_t end) noexcept {
  const std::int64_t fresh = tables.blocks_for(end) - tables.blocks_for(hit.tokens);
  const int copies = hit.tokens % tables.block_size != 0 ? 1 : 0;
  block_cost cost{.blocks = end > 0 ? state_blocks(tables) : 0};
  for (const layer_kind& kind : tables.kinds)
    cost.add(tables, kind, 0, tables.hit_entries(hit, kind) + fresh, idle_entries(tables, hit, kind) + copies + fresh);
  return cost;
}

/// To move a sequence ahead to a hit. The hit's blocks exist already, so only the tables can lack room.
[[nodiscard]] block_cost cost_to_catch_up(const auto& tables, int sequence, prefix_hit hit) noexcept {
  block_cost cost;
  for (const layer_kind& kind : tables.kinds)
    cost.add(tables, kind, tables.size(sequence, kind), tables.hit_entries(hit, kind), 0);
  return cost;
}

[[nodiscard]] block_cost cost_to_fork(const auto& tables, int parent) noexcept {
  block_cost cost;
  for (const layer_kind& kind : tables.kinds) cost.add(tables, kind, 0, tables.size(parent, kind), 0);
  return cost;
}

/// To reserve the positions `added`, on top of `cost`.
[[nodiscard]] block_cost cost_to_grow(const auto& tables, int sequence, position_range added,
                                      block_cost cost = {}) noexcept {
  const std::int64_t fresh = tables.blocks_for(added.end) - tables.blocks_for(added.begin);
  for (const layer_kind& kind : tables.kinds) {
    const std::int32_t entries = tables.size(sequence, kind);
    cost.add(tables, kind, entries, entries + fresh, fresh + (tables.must_copy(sequence, kind, added) ? 1 : 0));
  }
  return cost;
}

/// To grow different sequences, each by its reservation. If forks all write to the block that they share, the last
/// needs no copy. So this drops each one's reference as it goes, and then puts them all back.
[[nodiscard]] block_cost cost_to_grow_all(auto& tables, const sequence_states& states, const sequence_slots& sequences,
                                          std::span<const reservation> wanted) {
  const auto added = [&](const reservation& each) {
    const std::int32_t reserved = sequences.at(each.id).reserved;
    return position_range{reserved, reserved + static_cast<std::int32_t>(each.tokens)};
  };
  const auto add_owners = [&](const reservation& each, std::int32_t change) {
    if (const auto held = states.of(each.id.index); each.tokens > 0 && !held.empty())
      tables.pool.suppose_owners(held.back().block, change);
    if (!tables.continues_block(added(each))) return;
    for (const layer_kind& kind : tables.kinds)
      tables.pool.suppose_owners(tables.last_block(each.id.index, kind), change);
  };
  block_cost cost;
  for (const reservation& each : wanted) {
    cost = cost_to_grow(tables, each.id.index, added(each), cost);
    cost.blocks += states.cost_to_grow(tables.pool, each.id.index, sequences.at(each.id),
                                       static_cast<std::int64_t>(each.tokens), false);
    add_owners(each, -1);
  }
  for (const reservation& each : wanted) add_owners(each, 1);
  return cost;
}

// The rest give the peak on the way to some length, for a sequence that commits after every `chunk` tokens.

/// For a sequence that starts with nothing.
[[nodiscard]] block_cost peak_cost(const auto& tables, const sequence_retention& retention, std::int64_t length,
                                   std::int64_t chunk) noexcept {
  block_cost cost{.blocks = length > 0 ? state_blocks(tables) : 0};
  for (const layer_kind& kind : tables.kinds) {
    const std::int64_t entries = lesser(tables.blocks_for(length), retention.max_entries(tables, kind, chunk));
    cost.add(tables, kind, 0, entries, entries);
  }
  return cost;
}

/// For a sequence that starts on a hit, once its first `prepare` has made any copy. Idle blocks of the hit count.
[[nodiscard]] std::int64_t peak_blocks(const auto& tables, prefix_hit hit, const sequence_retention& retention,
                                       std::int32_t length, std::int64_t chunk) noexcept {
  const auto& cached = tables.pool.prefixes();
  std::int64_t blocks = length > 0 ? state_blocks(tables) : 0;
  for (const layer_kind& kind : tables.kinds) {
    std::int64_t taken = idle_entries(tables, hit, kind) + tables.blocks_for(length) - tables.blocks_for(hit.tokens);
    // A partly hit block is copied. If it was idle it is counted above, and becomes idle again.
    if (hit.tokens % tables.block_size != 0 && !cached.is_idle(cached.block_at(hit.last, kind))) ++taken;
    blocks += lesser(taken, retention.max_entries(tables, kind, chunk)) * kind.groups;
  }
  return blocks;
}

/// For a live sequence that adds the positions `added`, beyond the blocks that it has.
[[nodiscard]] std::int64_t peak_blocks(const auto& tables, int sequence, position_range added,
                                       std::int64_t chunk) noexcept {
  std::int64_t blocks = 0;
  for (const layer_kind& kind : tables.kinds) {
    std::int64_t taken = tables.blocks_for(added.end) - tables.blocks_for(added.begin);
    // At its limit the sequence drops old blocks, and can reuse those that nothing else holds.
    const std::int64_t limit = tables.retention[sequence].max_entries(tables, kind, chunk);
    if (tables.size(sequence, kind) + taken > limit)
      taken = std::clamp<std::int64_t>(limit - unshared_entries(tables, sequence, kind), 0, taken);
    blocks += (taken + (tables.must_copy(sequence, kind, added) ? 1 : 0)) * kind.groups;
  }
  return blocks;
}

}  // namespace kvcache::detail
