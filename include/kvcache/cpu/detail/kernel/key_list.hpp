#pragma once

#include <algorithm>
#include <cstdint>

#include "kvcache/core/array_ref.hpp"
#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/cpu/detail/kernel/key_tile.hpp"

namespace kvcache::detail::cpu {

/// The runs of keys that one token reads in one KV head. Like a row with holes, a list is walked by *key numbers*,
/// which count only its own keys, so its tiles are full.
struct key_list {
  array_ref<const std::int32_t> runs{};  ///< They increase, and each begins inside the row.
  int run_tokens = 0;                    ///< 0 if there is no list, and every key is read.

  [[nodiscard]] bool is_given() const noexcept { return run_tokens != 0; }

  [[nodiscard]] std::int32_t position_of(std::int32_t number) const noexcept {
    return runs[number / run_tokens] * run_tokens + number % run_tokens;
  }

  /// The numbers of the listed keys in a range of positions.
  [[nodiscard]] position_range numbers(position_range positions) const noexcept {
    return positions.empty() ? position_range{} : position_range{before(positions.begin), before(positions.end)};
  }

 private:
  [[nodiscard]] std::int32_t before(std::int32_t position) const noexcept {
    const std::int32_t* const run = std::lower_bound(runs.begin(), runs.end(), position / run_tokens);
    const bool is_inside = run != runs.end() && *run == position / run_tokens;
    return static_cast<std::int32_t>(run - runs.begin()) * run_tokens + (is_inside ? position % run_tokens : 0);
  }
};

/// The block that holds a position. Negative if a budget has dropped it, or the cell is padding.
template <table_view Table>
[[nodiscard]] block_id block_at(const Table& table, std::int32_t row, std::int32_t position, int block_size) noexcept {
  // This entry is the one unless an earlier block is gone.
  if (const std::int32_t usual = position / block_size; usual < table.size(row)) {
    const table_entry entry = table.entry(row, usual);
    if (entry.first_position == usual * block_size) return entry.block;
  }
  const std::int32_t index = find_entry(table, row, position, block_size);
  if (index == table.size(row)) return no_block;
  const table_entry entry = table.entry(row, index);
  return entry.first_position <= position ? entry.block : no_block;
}

/// Cuts a range of a work item's keys into tiles: those of its list if it has one, and else those of its row.
template <table_view Table>
class key_walker {
 public:
  key_walker(const Table& table, const batch_row& row, int block_size, key_list list, position_range range) noexcept
      : whole_(table, row, block_size, range),
        table_(table),
        row_(row.table_row),
        block_size_(block_size),
        list_(list),
        rest_(range) {}

  void next(key_tile& tile) noexcept { list_.is_given() ? next_listed(tile) : whole_.next(tile); }

 private:
  [[KVCACHE_NOINLINE]] void next_listed(key_tile& tile) noexcept {
    tile.clear();
    tile.order = list_.run_tokens % subtile_tokens == 0 ? tile_order::subtiles : tile_order::scattered;
    const std::int32_t* run = list_.runs.begin() + rest_.begin / list_.run_tokens;
    for (int place = rest_.begin % list_.run_tokens; !rest_.empty();) {
      if (tile.empty()) tile.first_position = rest_.begin - rest_.begin % tile_tokens;
      const int column = rest_.begin - tile.first_position;
      if (column == tile_tokens) return;
      const std::int32_t position = *run * list_.run_tokens + place;
      const int offset = position % block_size_;
      const int tokens = lesser(lesser(rest_.end - rest_.begin, list_.run_tokens - place),
                                lesser(block_size_ - offset, subtile_tokens - column % subtile_tokens));
      rest_.begin += tokens;
      place += tokens;
      if (place == list_.run_tokens) {
        place = 0;
        ++run;
      }
      const block_id block = block_at(table_, row_, position, block_size_);
      if (index_of(block) >= 0) tile.add({block, offset, column, tokens, position});
    }
  }

  tile_walker<Table> whole_;
  Table table_;
  std::int32_t row_;
  int block_size_;
  key_list list_;
  position_range rest_;
};

}  // namespace kvcache::detail::cpu
