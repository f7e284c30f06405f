#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <span>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/step_plan.hpp"
#include "kvcache/manager/detail/block_scores.hpp"
#include "kvcache/manager/detail/retention.hpp"
#include "kvcache/table/table_view.hpp"

namespace kvcache::detail {

/// Asks for attention mass, scores blocks by it, and trims each layer kind of a sequence to its budget. Under
/// a policy that is no budget, it does nothing. `tables` are the `block_tables`.
template <eviction_policy Eviction>
class budget_keeper {
  /// Of a prefill chunk, only these last tokens are watched, which keeps the cost small.
  static constexpr std::int64_t watched_tokens = 16;

 public:
  budget_keeper(const Eviction& eviction, const manager_config& config, std::span<const layer_kind> kinds,
                const sequence_retention& widest)
      : block_size_(config.block_size), rewind_(config.limits.rewind) {
    if (!has_budget(eviction)) return;
    std::copy_if(kinds.begin(), kinds.end(), std::back_inserter(kinds_),
                 [](const layer_kind& kind) { return kind.layers > 0; });
    scores_.resize(static_cast<std::size_t>(config.limits.sequences) * kinds_.size());
    const auto blocks = static_cast<std::int64_t>(config.blocks);
    budget_blocks_ = std::min<std::int64_t>(widest.blocks, blocks / groups_with_rule(kinds, kinds.front().keeps));
    if (!watches_attention(eviction)) return;
    mass_groups_ = static_cast<int>(kinds_.size());  // each has one group
    max_masses_ = std::min<std::int64_t>(
        INT32_MAX, config.limits.sequences * max_entries(1) * mass_groups_ + watched_tokens * blocks);
  }

  [[nodiscard]] int mass_groups() const noexcept { return mass_groups_; }
  /// For any batch of up to `tokens`.
  [[nodiscard]] std::int64_t max_masses(std::int64_t tokens) const noexcept {
    tokens = std::clamp<std::int64_t>(tokens, 0, INT32_MAX);
    return lesser(max_masses_, lesser(max_masses_, tokens * max_entries(tokens)) * mass_groups_);
  }

  /// Before a sequence's table rows grow to `entries`. The one call that may throw.
  void make_room(int sequence, std::int64_t entries) {
    if (kinds_.empty()) return;
    const auto wanted = static_cast<std::size_t>(greater(entries, budget_blocks_ + 1));
    if (wanted > worths_.capacity()) worths_.reserve(2 * wanted);
    for (const layer_kind& kind : kinds_) scores_of(sequence, kind).make_room(wanted);
  }

  void fork(int parent, int child) noexcept {
    for (const layer_kind& kind : kinds_) scores_of(child, kind).copy(scores_of(parent, kind));
  }

  /// Null if no budget scores the kind.
  [[nodiscard]] block_scores* scores_if_any(int sequence, const layer_kind& kind) noexcept {
    return kind.index < std::ssize(kinds_) ? &scores_of(sequence, kind) : nullptr;
  }

  /// After a sequence's table rows have grown or shrunk.
  void sync(const auto& tables, int sequence) noexcept {
    for (const layer_kind& kind : kinds_) scores_of(sequence, kind).sync(tables.store.view(kind.first_group), sequence);
  }

  /// Gives each row of the plan its mass span.
  void ask_for_mass(const auto& tables, step_plan& plan) const {
    plan.masses = 0;
    plan.mass_positions.clear();
    if (mass_groups_ == 0) return;
    for (batch_row& row : plan.rows) {
      std::int64_t entries = 0;
      for (int group = 0; group < mass_groups_; ++group)
        entries = std::max<std::int64_t>(entries, tables.store.view(group).size(row.table_row));
      entries = lesser(entries, max_entries(row.tokens));
      const std::int64_t room = (max_masses_ - plan.masses) / (entries * mass_groups_);
      row.mass = {.first = plan.masses / mass_groups_,
                  .tokens = static_cast<std::int32_t>(lesser(lesser(std::int64_t{row.tokens}, watched_tokens), room)),
                  .entries = static_cast<std::int32_t>(entries)};
      plan.masses += row.mass.tokens * row.mass.entries * mass_groups_;
      for (int group = 0; group < mass_groups_; ++group) {
        const auto table = tables.store.view(group);
        for (std::int32_t index = 0, size = table.size(row.table_row); index < entries; ++index)
          plan.mass_positions.push_back(index < size ? table.entry(row.table_row, index).first_position : INT32_MAX);
      }
    }
  }

  /// Scores blocks by one row's mass. `starts` begins at the row's part of the plan's `mass_positions`.
  void observe(const auto& tables, const batch_row& row, std::span<const std::int32_t> starts,
               std::span<const float> block_mass) noexcept {
    if constexpr (budget_policy<Eviction>) {
      const auto entries = static_cast<std::size_t>(row.mass.entries);
      for (const layer_kind& kind : kinds_) {
        for (std::int32_t token = 0; token < row.mass.tokens; ++token) {
          const std::int32_t position = row.length - row.mass.tokens + token;
          const auto first = static_cast<std::size_t>(row.mass.first) + static_cast<std::size_t>(token) * entries;
          const auto mass_of = [&](std::size_t entry) {
            return block_mass[(first + entry) * kinds_.size() + static_cast<std::size_t>(kind.index)];
          };
          scores_of(row.table_row, kind)
              .observe(position, starts.first(entries), mass_of, droppable(tables.retention[row.table_row], position),
                       eviction_of(tables).allowance().half_life);
        }
        starts = starts.subspan(entries);
      }
    }
  }

  /// Drops blocks until the sequence's committed ones, and the next token's, are within its budget. Returns
  /// how many.
  std::int64_t trim(auto& tables, int sequence, std::int32_t length) noexcept {
    std::int64_t dropped = 0;
    if constexpr (budget_policy<Eviction>) {
      sequence_retention& retention = tables.retention[sequence];
      for (const layer_kind& kind : kinds_) {
        const auto table = tables.store.view(kind.first_group);
        const std::int32_t excess =
            find_entry(table, sequence, length - length % block_size_, block_size_) + 1 - retention.blocks;
        if (excess <= 0) continue;
        block_scores& scores = scores_of(sequence, kind);
        scores.drop_least(eviction_of(tables).ranking(), excess, droppable(retention, length), length, block_size_,
                          worths_);
        retention.has_holes = true;
        tables.remove(sequence, kind, INT32_MAX, [&](std::int32_t position) { return !scores.has(position); });
        dropped += std::int64_t{excess} * kind.groups;
      }
    }
    return dropped;
  }

 private:
  [[nodiscard]] static const Eviction& eviction_of(const auto& tables) noexcept {
    return tables.pool.prefixes().queue().eviction();
  }

  [[nodiscard]] block_scores& scores_of(int sequence, const layer_kind& kind) noexcept {
    return scores_[static_cast<std::size_t>(sequence * std::ssize(kinds_) + kind.index)];
  }

  /// The most entries that a row with so many new tokens has, if its earlier ones are committed. Any beyond go
  /// unwatched.
  [[nodiscard]] std::int64_t max_entries(std::int64_t tokens) const noexcept {
    return budget_blocks_ + ceil_div(tokens, block_size_) + 1;
  }

  /// The first positions of the blocks that may be dropped: they hold no sink, and no recent token even after a rewind.
  [[nodiscard]] position_range droppable(const sequence_retention& retention, std::int32_t length) const noexcept {
    return {retention.mask.sinks, length - rewind_ - retention.recent + 2 - block_size_};
  }

  std::int32_t block_size_;
  std::int32_t rewind_;
  std::vector<layer_kind> kinds_;     // none under another policy
  std::vector<block_scores> scores_;  // [sequence][kind]
  std::vector<double> worths_;
  std::int64_t budget_blocks_ = 0;
  std::int64_t max_masses_ = 0;
  int mass_groups_ = 0;
};

}  // namespace kvcache::detail
