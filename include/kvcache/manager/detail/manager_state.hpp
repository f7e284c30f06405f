#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "kvcache/manager/detail/block_costs.hpp"
#include "kvcache/manager/detail/budget_keeper.hpp"
#include "kvcache/manager/detail/publisher.hpp"
#include "kvcache/manager/detail/sequence_slots.hpp"

namespace kvcache::detail {

/// All that a manager knows, and the questions that it asks of that. An engine changes it through `manager`, and the
/// tiers through `block_transfers`.
template <eviction_policy Eviction, block_allocator Allocator, block_table Table>
struct manager_state {
  manager_state(const manager_config& given, Eviction eviction)
      : config(validated(given)),
        groups(config.model, config.staging_parts, layers_apart(eviction), config.interleaves_layers),
        retentions(eviction, config),
        budgets(eviction, config, kinds_of(groups), retentions.widest()),
        tables(config, bookkeeping::of(config, groups), std::move(eviction)),
        sequences(config.limits.sequences),
        requests(config, retentions.widest()) {}

  manager_config config;
  layer_groups groups;
  retention_limits retentions;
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

  /// The hit that a new request may use.
  [[nodiscard]] prefix_hit look_up(std::span<const token_id> prompt, const request_options& options) const {
    return unless_too_short(longest_hit(prompt, options, now()), prompt.size());
  }

  [[nodiscard]] prefix_hit longest_hit(std::span<const token_id> prompt, const request_options& options,
                                       std::int64_t time) const {
    const prompt_ref asked = prompt_of(reusable(prompt, retentions.for_budget(options.budget)), options);
    return prefixes().longest_hit(asked, {.last = prefixes().tree().find_root(asked.scope)}, time);
  }

  /// The longest hit that continues a live sequence, which has `length` tokens of the prompt. It ends inside a block
  /// only if there is room to copy that block and read the rest: unlike `admit`, a later `reserve` cannot fall back to
  /// a shorter hit.
  [[nodiscard]] prefix_hit look_ahead(int sequence, std::span<const token_id> prompt, std::int32_t length) const {
    prompt_ref asked{{}, reusable(prompt, tables.retention[sequence]), {}};
    if (requests[sequence].media) asked.media = requests[sequence].media->ranges;
    const prefix_hit from{tables.block_start(length), requests.cursors.node(sequence)};
    prefix_hit hit = prefixes().longest_hit(asked, from, now());
    if (hit.tokens > length && hit.tokens != tables.block_start(hit.tokens) &&
        cost_to_admit(tables, hit, extended(0, prompt.size())).blocks > tables.pool.available_blocks()) {
      asked.tokens = asked.tokens.first(static_cast<std::size_t>(tables.block_start(hit.tokens)));
      hit = prefixes().longest_hit(asked, from, now());
    }
    return unless_too_short(hit, prompt.size());
  }

 private:
  /// The part of a prompt that a hit may cover. The last token is left out, since its logits must be computed.
  [[nodiscard]] std::span<const token_id> reusable(std::span<const token_id> prompt,
                                                   const sequence_retention& kept) const noexcept {
    return prompt.first(
        lesser(greater(prompt.size(), 1) - 1, static_cast<std::size_t>(kept.longest_hit(config.block_size))));
  }

  /// No hit, if it is under `min_tokens`. A hit of all but the prompt's last token counts as the whole prompt.
  [[nodiscard]] prefix_hit unless_too_short(prefix_hit hit, std::size_t prompt_tokens) const noexcept {
    const auto tokens = static_cast<std::size_t>(hit.tokens);
    return tokens + (tokens + 1 == prompt_tokens ? 1 : 0) >= config.prompts.min_tokens ? hit : prefix_hit{};
  }
};

}  // namespace kvcache::detail
