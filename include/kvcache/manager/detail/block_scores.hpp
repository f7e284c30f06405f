#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/float16.hpp"
#include "kvcache/core/visibility.hpp"
#include "kvcache/eviction/block_ranking.hpp"

namespace kvcache::detail {

/// What a saved sequence keeps of one table entry.
struct saved_entry {
  std::int32_t position = 0;
  std::int32_t attended_at = 0;
  std::int32_t queries = 0;
  std::int32_t attended = 0;
  float mass = 0;
  float weight = 0;
};

/// The attention that each block of one table row has received, by which a budget chooses blocks to drop. Forks share
/// blocks but not scores, so that no request changes another's answer.
class block_scores {
 public:
  /// The one call that may allocate.
  void make_room(std::size_t wanted) {
    if (wanted > blocks_.capacity()) blocks_.reserve(greater(wanted, 2 * blocks_.capacity()));
  }

  void copy(const block_scores& other) noexcept {
    blocks_.assign(other.blocks_.begin(), other.blocks_.end());
    last_query_ = other.last_query_;
  }

  /// Drops the scores of blocks that have left the table row, and adds scores for those that were appended to it.
  template <class Table>
  void sync(const Table& table, std::int32_t row) noexcept {
    const std::int32_t size = table.size(row);
    if (size == std::ssize(blocks_)) return;
    std::int32_t kept = 0;
    for (const scored& block : blocks_) {
      if (kept < size && table.entry(row, kept).first_position == block.position)
        blocks_[static_cast<std::size_t>(kept++)] = block;
    }
    blocks_.resize(static_cast<std::size_t>(kept));
    for (; kept < size; ++kept) {
      const std::int32_t position = table.entry(row, kept).first_position;
      blocks_.push_back({{.position = position, .attended_at = position}});
    }
  }

  /// Takes in the attention that the query at `position` paid to the blocks that start at `starts`, some of
  /// which may be gone by now. `droppable` is where a block must start for the budget to drop it.
  void observe(std::int32_t position, std::span<const std::int32_t> starts, const auto& masses,
               position_range droppable, std::int32_t half_life) noexcept {
    float total = 0;
    float droppable_total = 0;
    int droppable_count = 0;
    for (std::size_t index = 0; index < starts.size() && starts[index] <= position; ++index) {
      total += masses(index);
      if (!droppable.contains(starts[index])) continue;
      droppable_total += masses(index);
      ++droppable_count;
    }
    if (!is_finite(total) || total <= 0) return;  // the step was not run, or its numbers are broken

    const float decay =
        std::exp2(static_cast<float>(lesser(0, last_query_ - position)) / static_cast<float>(half_life));
    last_query_ = position;
    auto block = blocks_.begin();
    for (std::size_t index = 0; index < starts.size() && starts[index] <= position; ++index) {
      while (block != blocks_.end() && block->position < starts[index]) ++block;
      if (block == blocks_.end()) return;
      if (block->position != starts[index]) continue;
      block->weight = block->weight * decay + 1;
      block->mass += (masses(index) / total - block->mass) / block->weight;
      block->queries += block->queries < INT32_MAX ? 1 : 0;
      if (masses(index) * static_cast<float>(droppable_count) < droppable_total) continue;
      block->attended += block->attended < INT32_MAX ? 1 : 0;
      block->attended_at = position;
    }
  }

  /// Removes the `count` blocks that are worth least of those that start in `droppable`, which are enough.
  /// `worths` is scratch memory, with room for all blocks.
  template <block_ranking Ranking>
  void drop_least(const Ranking& ranking, std::ptrdiff_t count, position_range droppable, std::int32_t length,
                  std::int32_t block_size, std::vector<double>& worths) noexcept {
    const auto worth_of = [&](std::size_t index, std::size_t kept_before) {
      scored& block = blocks_[index];
      block.age = length - block.position;
      block.gap = (index + 1 < blocks_.size() ? blocks_[index + 1].position : length) -
                  (kept_before > 0 ? blocks_[kept_before - 1].position + block_size : 0);
      const double worth = ranking.worth(block);
      return is_nan(worth) ? std::numeric_limits<double>::lowest() : worth;
    };
    // Dropping a block widens the next one's gap, which may raise its worth and spare it. Another round then makes up
    // the count.
    while (count > 0) {
      worths.clear();
      for (std::size_t index = 0; index < blocks_.size(); ++index) {
        if (droppable.contains(blocks_[index].position))
          worths.push_back(blocks_[index].worth = worth_of(index, index));
      }
      const auto last = worths.begin() + count - 1;
      std::nth_element(worths.begin(), last, worths.end());
      auto ties = std::count(worths.begin(), last + 1, *last);

      std::size_t kept = 0;
      bool follows_drop = false;
      for (std::size_t index = 0; index < blocks_.size(); ++index) {
        const bool may_go = count > 0 && droppable.contains(blocks_[index].position);
        const double worth = may_go && follows_drop ? worth_of(index, kept) : blocks_[index].worth;
        follows_drop = may_go && (worth < *last || (worth == *last && ties-- > 0));
        if (follows_drop) {
          --count;
        } else {
          blocks_[kept++] = blocks_[index];
        }
      }
      blocks_.resize(kept);
    }
  }

  /// Returns the position of the last query that was observed.
  [[nodiscard]] std::int32_t save(std::span<saved_entry> entries) const noexcept {
    for (auto entry = entries.begin(); const scored& block : blocks_)
      *entry++ = {block.position, block.attended_at, block.queries, block.attended, block.mass, block.weight};
    return last_query_;
  }

  void restore(std::span<const saved_entry> entries, std::int32_t last_query) noexcept {
    blocks_.clear();
    for (const saved_entry& entry : entries)
      blocks_.push_back(
          {{entry.position, 0, 0, entry.attended_at, entry.queries, entry.attended, entry.mass}, entry.weight});
    last_query_ = last_query;
  }

  [[nodiscard]] bool has(std::int32_t position) const noexcept {
    const auto block = std::partition_point(blocks_.begin(), blocks_.end(),
                                            [&](const scored& other) { return other.position < position; });
    return block != blocks_.end() && block->position == position;
  }

 private:
  struct scored : held_block {
    float weight = 0;  // the decayed count of the queries in `mass`
    double worth = 0;
  };

  std::vector<scored> blocks_;  // [table entry]
  std::int32_t last_query_ = 0;
};

}  // namespace kvcache::detail
