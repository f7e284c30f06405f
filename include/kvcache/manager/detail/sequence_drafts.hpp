#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kvcache/core/detail/fixed_array.hpp"
#include "kvcache/core/error.hpp"
#include "kvcache/core/step_plan.hpp"
#include "kvcache/manager/detail/sequence_slots.hpp"

namespace kvcache::detail {

/// Which of each sequence's last tokens are drafts, and how those of a tree descend from each other. A tree stays until
/// a path is accepted or all of it is truncated, since its tokens are no sequence. A chain is ordinary tokens once it
/// is in a batch.
class sequence_drafts {
 public:
  explicit sequence_drafts(int sequences) : runs_(sequences) {}

  /// Throws if the sequence cannot take more tokens, or more drafts for a chain.
  void require_open(int sequence, const sequence_progress& progress, bool continues_chain) const {
    const run& drafts = runs_[sequence];
    require(!drafts.is_tree, "sequence ", sequence, " ends in a tree of drafts: accept a path first");
    require(continues_chain || drafts.positions.end <= progress.prepared, "sequence ", sequence,
            " has reserved drafts, which must come last in its batch");
  }

  /// Throws if `length` would keep part of a tree.
  void require_before_tree(int sequence, std::int64_t length, const char* verb) const {
    const run& drafts = runs_[sequence];
    require(!drafts.is_tree || length <= drafts.positions.begin, "cannot ", verb, " sequence ", sequence, " to ",
            length, " tokens: a tree of drafts follows the first ", drafts.positions.begin,
            ", so accept a path instead");
  }

  /// Before `add_tree`. Throws unless `parents` is a tree.
  void allow_tree(std::span<const std::int32_t> parents) {
    require_between("a tree's drafts", std::ssize(parents), 1, max_tree_drafts);
    for (int draft = 0; const std::int32_t parent : parents) {
      require(-1 <= parent && parent < draft, "draft ", draft, " has the parent ", parent,
              ", which must be an earlier draft or -1");
      ++draft;
    }
    if (ancestors_.size() == 0) ancestors_ = fixed_array<std::uint64_t>(runs_.size() * max_tree_drafts);
  }

  /// A chain that continues another is one with it, so truncating it leaves the other's drafts as drafts.
  void add_chain(int sequence, position_range positions) noexcept {
    if (const position_range last = runs_[sequence].positions; last.end == positions.begin)
      positions.begin = last.begin;
    runs_[sequence] = {positions, false};
  }

  void add_tree(int sequence, position_range positions, std::span<const std::int32_t> parents) noexcept {
    runs_[sequence] = {positions, true};
    std::uint64_t* const ancestors = &ancestors_[std::int64_t{sequence} * max_tree_drafts];
    for (std::size_t draft = 0; draft < parents.size(); ++draft)
      ancestors[draft] = (parents[draft] < 0 ? 0 : ancestors[parents[draft]]) | std::uint64_t{1} << draft;
  }

  /// Throws unless `drafts` lead down the sequence's tree from its root, and the tree has been in a batch.
  [[nodiscard]] draft_path path_of(int sequence, const sequence_progress& progress,
                                   std::span<const std::int32_t> drafts) const {
    const run& tree = runs_[sequence];
    require(tree.is_tree && tree.positions.end <= progress.prepared, "sequence ", sequence,
            " has no prepared tree of drafts to accept a path from");
    draft_path path{.table_row = sequence, .first = tree.positions.begin};
    std::uint64_t taken = 0;
    for (const std::int32_t draft : drafts) {
      require_between("an accepted draft", draft, 0, tree.positions.end - tree.positions.begin - 1);
      const std::uint64_t own = std::uint64_t{1} << static_cast<unsigned>(draft);
      require((ancestors_of(sequence, draft) ^ own) == taken, "the path's draft ", draft,
              " is not a child of the token before it");
      taken |= own;
      path.drafts[path.count++] = static_cast<std::uint8_t>(draft);
    }
    return path;
  }

  /// The sequence now has `length` tokens, of which none is in a tree.
  void truncate(int sequence, std::int32_t length) noexcept {
    const position_range kept = intersect(runs_[sequence].positions, {0, length});
    runs_[sequence] = {runs_[sequence].is_tree || kept.empty() ? position_range{} : kept, false};
  }

  /// Gives the rows that end in trees their ancestors, and those tokens their positions by depth.
  void list_trees(step_plan& plan) const {
    if (ancestors_.size() == 0) return;
    plan.ancestors.clear();
    for (batch_row& row : plan.rows) {
      const auto [positions, is_tree] = runs_[row.table_row];
      if (!is_tree) continue;
      row.tree = {static_cast<std::int32_t>(plan.ancestors.size()), positions.end - positions.begin};
      auto token = static_cast<std::size_t>(row.first_token + row.tokens - row.tree.count);
      for (std::int32_t draft = 0; draft < row.tree.count; ++draft, ++token) {
        plan.ancestors.push_back(ancestors_of(row.table_row, draft));
        plan.positions[token] = positions.begin + std::popcount(plan.ancestors.back()) - 1;
        plan.sink_positions[token] = row.retention.sink_position(plan.positions[token]);
      }
    }
  }

 private:
  struct run {
    position_range positions;
    bool is_tree;
  };

  [[nodiscard]] std::uint64_t ancestors_of(int sequence, std::int32_t draft) const noexcept {
    return ancestors_[std::int64_t{sequence} * max_tree_drafts + draft];
  }

  fixed_array<run> runs_;                 // [sequence]
  fixed_array<std::uint64_t> ancestors_;  // [sequence][draft], from the first tree on
};

}  // namespace kvcache::detail
