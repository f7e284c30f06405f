#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "kvcache/manager/detail/block_costs.hpp"
#include "kvcache/manager/detail/budget_keeper.hpp"
#include "kvcache/manager/detail/publisher.hpp"
#include "kvcache/manager/detail/sequence_slots.hpp"

namespace kvcache::detail {

/// All that a manager knows. An engine changes it through `manager`, and the tiers through `block_transfers`.
template <eviction_policy Eviction, block_allocator Allocator, block_table Table>
struct manager_state {
  manager_state(const manager_config& given, Eviction eviction)
      : config(validated(given)),
        groups(config.model, config.staging_parts, layers_apart(eviction), config.interleaves_layers),
        limits(eviction, config),
        budgets(eviction, config, kinds_of(groups), limits.usual()),
        tables(config, bookkeeping::of(config, groups), std::move(eviction)),
        sequences(config.limits.sequences),
        requests(config, limits.usual()) {}

  manager_config config;
  layer_groups groups;
  retention_limits limits;
  budget_keeper<Eviction> budgets;
  block_tables<Eviction, Allocator, Table> tables;
  sequence_slots sequences;
  publisher requests;
  std::uint64_t invalidations = 0;
  std::uint64_t shortages = 0;  ///< How often a call has found no room. It tells the tiers to unpin blocks.

  [[nodiscard]] prefix_cache<Eviction>& prefixes() noexcept { return tables.pool.prefixes(); }
  [[nodiscard]] const prefix_cache<Eviction>& prefixes() const noexcept { return tables.pool.prefixes(); }

  /// In nanoseconds. The clock is not read until some request has asked for a time to live.
  [[nodiscard]] std::int64_t now() const {
    if (!prefixes().queue().needs_time()) return 0;
    const auto& clock = config.prompts.clock;
    return std::chrono::nanoseconds(clock ? clock() : std::chrono::steady_clock::now().time_since_epoch()).count();
  }
  void read_clock() { prefixes().queue().set_time(now()); }

  void free_expired() {
    read_clock();
    while (tables.pool.expire_one()) {
    }
  }

  [[nodiscard]] bool is_within_token_limit(const block_cost& cost) const noexcept {
    return config.limits.tokens == 0 || cost.longest_row <= tables.blocks_for(config.limits.tokens);
  }

  /// Throws if the cost is over `limits.tokens`, since no amount of waiting would make room for it.
  [[nodiscard]] bool has_room(const block_cost& cost) {
    require(is_within_token_limit(cost), "the sequence would hold ", cost.longest_row, " blocks of ", config.block_size,
            " tokens, which is more than limits.tokens (", config.limits.tokens, ")");
    const bool fits = cost.fits(tables);
    shortages += fits ? 0 : 1;
    return fits;
  }

  /// The sequence's length. Throws, starting with `refusal`, unless all its tokens are committed.
  [[nodiscard]] std::int32_t committed_length(sequence_id id, const char* refusal) const {
    const sequence_progress& progress = sequences.at(id);
    require(progress.reserved == progress.committed, refusal, id.index, ": commit or truncate its ",
            progress.reserved - progress.committed, " uncommitted tokens first");
    return progress.committed;
  }
};

}  // namespace kvcache::detail
