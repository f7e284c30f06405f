#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kvcache/core/config.hpp"
#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/layer_groups.hpp"
#include "kvcache/core/step_plan.hpp"
#include "kvcache/table/flat_table.hpp"

namespace kvcache::detail {

/// The sizes of all that a cache allocates besides its pool. The manager allocates by them, and the sizing calls add
/// them up. The tables get what the rest leaves of 3% of the pool.
struct bookkeeping {
  std::span<const layer_kind> kinds;
  std::int64_t blocks = 0;
  std::int64_t block_bytes = 0;
  std::int64_t block_size = 0;
  sequence_limits limits{};

  [[nodiscard]] static bookkeeping of(const manager_config& config, const layer_groups& groups) noexcept {
    // The smallest among published models, in 16 bits: two layers of one head of 256 channels.
    const std::int64_t smallest_block = std::int64_t{1024} * greater(groups.layers_per_group(), 2) * config.block_size;
    return {kinds_of(groups), static_cast<std::int64_t>(config.blocks),
            config.block_bytes != 0 ? static_cast<std::int64_t>(config.block_bytes) : smallest_block, config.block_size,
            config.limits};
  }

  /// How many blocks of tokens the pool could hold for the layers that keep the most.
  [[nodiscard]] constexpr std::int64_t cached_positions() const noexcept {
    return ceil_div(blocks, groups_with_rule(kinds, kinds.front().keeps));
  }

  /// The prefix tree's capacity. With full attention, a node is of use only while it has those layers' blocks, and a
  /// root only while it has a child with all layers' blocks. If every layer has a window, most nodes on the path to a
  /// cached tail have lost their blocks, so many more are needed.
  [[nodiscard]] constexpr std::int32_t nodes() const noexcept {
    const std::int64_t cached_groups = cached_kinds(kinds).back().first_group + cached_kinds(kinds).back().groups;
    const std::int64_t useful = kinds.front().keeps.tokens() == 0
                                    ? greater(cached_positions(), 2 * ceil_div(blocks, cached_groups))
                                    : 16 * cached_positions();
    return static_cast<std::int32_t>(useful + limits.sequences + 1);
  }

  /// For the log of removals.
  [[nodiscard]] constexpr std::int64_t removals() const noexcept {
    return static_cast<std::int64_t>(
        std::bit_ceil(static_cast<std::uint64_t>(greater(cached_positions() * 3 / 2, 1024))));
  }

  [[nodiscard]] constexpr table_shape tables() const noexcept {
    int min_groups = INT32_MAX;  // that grow together
    int min_later_groups = INT32_MAX;
    for (const layer_kind& kind : kinds) {
      if (kind.keeps.is_cached()) min_groups = lesser(min_groups, groups_with_rule(kinds, kind.keeps));
      if (kind.index > 0) min_later_groups = lesser(min_later_groups, kind.groups);
    }
    const std::int64_t row_entries = lesser(
        ceil_div<std::int64_t>(limits.tokens != 0 ? limits.tokens : longest_sequence, block_size), blocks / min_groups);
    const std::int64_t pool_bytes = blocks * block_bytes;
    const std::int64_t max_words =
        lesser(pool_bytes / 512, (pool_bytes / 1000 * 29 - other_bytes()) * 16 / bytes_for_16_words);
    return {.rows = groups() * limits.sequences,
            .row_entries = static_cast<std::int32_t>(row_entries),
            .blocks = static_cast<std::int32_t>(blocks),
            .short_rows = (groups() - kinds.front().groups) * limits.sequences,
            .short_row_entries = static_cast<std::int32_t>(lesser(row_entries, blocks / min_later_groups)),
            .max_words = limits.tokens != 0 ? 0 : greater(max_words, std::int64_t{1} << 20U)};
  }

  /// With the default policies on CUDA, in host and device memory together. The CPU's back end takes less.
  [[nodiscard]] constexpr std::int64_t bytes() const noexcept {
    const table_shape shape = tables();
    return other_bytes() + ceil_div(flat_table::words_for(shape) + shape.rows, 16) * bytes_for_16_words;
  }

 private:
  /// The manager's copy, the back end's, and the record of what changed.
  static constexpr std::int64_t bytes_for_16_words = 64 + 64 + 9;

  [[nodiscard]] constexpr int groups() const noexcept { return kinds.back().first_group + kinds.back().groups; }

  /// A test compares these figures with what a cache allocates.
  [[nodiscard]] constexpr std::int64_t other_bytes() const noexcept {
    std::int64_t windows = 0;
    for (const layer_kind& kind : cached_kinds(kinds)) windows += kind.keeps.tokens() != 0 ? 1 : 0;
    const auto cached = static_cast<std::int64_t>(cached_kinds(kinds).size());
    const std::int64_t per_block = windows > 0 ? 128 : 100;
    const std::int64_t per_node = 48 + 4 * block_size + 8 * cached + (windows > 0 ? 1 + 4 * cached + 8 * windows : 0);
    const std::int64_t per_sequence = 272 + 4 * block_size + 4 * windows;
    constexpr std::int64_t cuda_row = 8 * max_tree_drafts + 2 * sizeof(batch_row);
    const std::int64_t cuda_batch = blocks / groups() * block_size * (8 * groups() + 12) + limits.sequences * cuda_row;
    constexpr std::int64_t cuda_uploads = 4'850'000;
    return blocks * per_block + nodes() * per_node + removals() * 16 + limits.sequences * per_sequence + cuda_batch +
           cuda_uploads;
  }
};

}  // namespace kvcache::detail
