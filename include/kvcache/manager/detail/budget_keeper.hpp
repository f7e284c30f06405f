#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/step_plan.hpp"
#include "kvcache/manager/detail/block_scores.hpp"
#include "kvcache/manager/detail/retention.hpp"
#include "kvcache/table/table_view.hpp"

namespace kvcache::detail {

/// Asks for attention mass, scores blocks by it, and trims each layer family of a sequence to its budget. Under
/// a policy that is no budget, it does nothing. `held` is the manager's `holdings`.
template <eviction_policy Eviction>
class budget_keeper {
  /// Of a prefill chunk, only these last tokens are watched, which keeps the cost small.
  static constexpr std::int64_t watched_tokens = 16;

 public:
  budget_keeper(const Eviction& eviction, const manager_config& config, std::span<const layer_family> families,
                const retention_rule& usual)
      : block_size_(config.block_size), rewind_(config.limits.rewind) {
    if (!budget_policy<Eviction>) return;
    families_.assign(families.begin(), families.end() - (families.back().is_staging ? 1 : 0));
    scores_.resize(static_cast<std::size_t>(config.limits.sequences) * families_.size());
    const auto blocks = static_cast<std::int64_t>(config.blocks);
    budget_blocks_ =
        std::min<std::int64_t>(usual.blocks, blocks / groups_with_window(families, families.front().window));
    if (!watches_attention(eviction)) return;
    mass_groups_ = static_cast<int>(families_.size());  // each has one group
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
    if constexpr (budget_policy<Eviction>) {
      const auto wanted = static_cast<std::size_t>(greater(entries, budget_blocks_ + 1));
      if (wanted > worths_.capacity()) worths_.reserve(2 * wanted);
      for (const layer_family& family : families_) scores_of(sequence, family).make_room(wanted);
    }
  }

  void fork(int parent, int child) noexcept {
    for (const layer_family& family : families_) scores_of(child, family).copy(scores_of(parent, family));
  }

  /// Null if no budget scores the family.
  [[nodiscard]] block_scores* scores_if_any(int sequence, const layer_family& family) noexcept {
    return family.index < std::ssize(families_) ? &scores_of(sequence, family) : nullptr;
  }

  /// After a sequence's table rows have grown or shrunk.
  void follow(const auto& held, int sequence) noexcept {
    if constexpr (budget_policy<Eviction>) {
      for (const layer_family& family : families_)
        scores_of(sequence, family).follow(held.tables().view(family.first_group), sequence);
    }
  }

  /// Gives each row of the plan its mass span.
  void ask(const auto& held, step_plan& plan) const {
    plan.masses = 0;
    plan.mass_positions.clear();
    if constexpr (budget_policy<Eviction>) {
      if (mass_groups_ != 0) add_spans(held, plan);
    }
  }

  /// Takes in one row's mass. Its part of the plan's `mass_positions` begins `starts`.
  void observe(const auto& held, const batch_row& row, std::span<const std::int32_t> starts,
               std::span<const float> block_mass) noexcept {
    if constexpr (budget_policy<Eviction>) {
      const auto entries = static_cast<std::size_t>(row.mass.entries);
      for (const layer_family& family : families_) {
        for (std::int32_t token = 0; token < row.mass.tokens; ++token) {
          const std::int32_t position = row.length - row.mass.tokens + token;
          const auto first = static_cast<std::size_t>(row.mass.first) + static_cast<std::size_t>(token) * entries;
          const auto mass_of = [&](std::size_t entry) {
            return block_mass[(first + entry) * families_.size() + static_cast<std::size_t>(family.index)];
          };
          scores_of(row.table_row, family)
              .observe(position, starts.first(entries), mass_of, droppable(held.rules()[row.table_row], position),
                       held.eviction().allowance().half_life);
        }
        starts = starts.subspan(entries);
      }
    }
  }

  /// Drops blocks until the sequence's committed ones, and the next token's, are within its budget. Returns
  /// how many.
  std::int64_t trim(auto& held, int sequence, std::int32_t length) noexcept {
    std::int64_t dropped = 0;
    if constexpr (budget_policy<Eviction>) {
      const retention_rule& rule = held.rule(sequence);
      for (const layer_family& family : families_) {
        const auto table = held.tables().view(family.first_group);
        const std::int32_t excess =
            find_entry(table, sequence, length - length % block_size_, block_size_) + 1 - rule.blocks;
        if (excess <= 0) continue;
        block_scores& scores = scores_of(sequence, family);
        scores.drop_least(held.eviction().ranking(), excess, droppable(rule, length), length, block_size_, worths_);
        held.drop(sequence, family, [&](std::int32_t position) { return !scores.has(position); });
        dropped += std::int64_t{excess} * family.groups;
      }
    }
    return dropped;
  }

 private:
  void add_spans(const auto& held, step_plan& plan) const {
    for (batch_row& row : plan.rows) {
      std::int64_t entries = 0;
      for (int group = 0; group < mass_groups_; ++group)
        entries = std::max<std::int64_t>(entries, held.tables().view(group).size(row.table_row));
      entries = lesser(entries, max_entries(row.tokens));
      const std::int64_t room = (max_masses_ - plan.masses) / (entries * mass_groups_);
      row.mass = {.first = plan.masses / mass_groups_,
                  .tokens = static_cast<std::int32_t>(lesser(lesser(std::int64_t{row.tokens}, watched_tokens), room)),
                  .entries = static_cast<std::int32_t>(entries)};
      plan.masses += row.mass.tokens * row.mass.entries * mass_groups_;
      for (int group = 0; group < mass_groups_; ++group) {
        const auto table = held.tables().view(group);
        for (std::int32_t index = 0, size = table.size(row.table_row); index < entries; ++index)
          plan.mass_positions.push_back(index < size ? table.entry(row.table_row, index).first_position : INT32_MAX);
      }
    }
  }

  [[nodiscard]] block_scores& scores_of(int sequence, const layer_family& family) noexcept {
    return scores_[static_cast<std::size_t>(sequence * std::ssize(families_) + family.index)];
  }

  /// What a row has when its earlier tokens are committed. Any more are its newest, and go unwatched.
  [[nodiscard]] std::int64_t max_entries(std::int64_t tokens) const noexcept {
    return budget_blocks_ + ceil_div(tokens, block_size_) + 1;
  }

  /// Where the blocks start that hold no sink, and none of the tail even after a rewind.
  [[nodiscard]] position_range droppable(const retention_rule& rule, std::int32_t length) const noexcept {
    return {rule.mask.sinks, length - rewind_ - rule.recent + 2 - block_size_};
  }

  std::int32_t block_size_;
  std::int32_t rewind_;
  std::vector<layer_family> families_;  // none under another policy
  std::vector<block_scores> scores_;    // [sequence][family]
  std::vector<double> worths_;
  std::int64_t budget_blocks_ = 0;
  std::int64_t max_masses_ = 0;
  int mass_groups_ = 0;
};

}  // namespace kvcache::detail
