#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "kvcache/table/table_words.hpp"

namespace kvcache {

struct table_shape {
  std::int32_t rows = 0;         ///< One for each sequence and layer group.
  std::int32_t row_entries = 0;  ///< The maximum number of entries in a row.
  std::int32_t blocks = 0;       ///< The number of blocks in the pool.

  // The remaining fields are hints for saving memory, which a table may ignore.
  std::int32_t short_rows = 0;  ///< This many rows at the end hold at most `short_row_entries` each.
  std::int32_t short_row_entries = 0;
  /// A limit on `words()` that the table should respect, even if rows may then fail to grow. 0 means no limit.
  std::int64_t max_words = 0;
};

/// Maps a row and an entry's index in that row to the offset of the entry's first word. Kernels call it, on the host
/// and on the device.
template <class Locator>
concept table_locator =
    std::is_trivially_copyable_v<Locator> &&
    requires(const Locator locator, const std::int32_t* words, std::int32_t row, std::int32_t index) {
      { locator(words, row, index) } -> std::same_as<std::int64_t>;
    };

/// Decides where block tables lie in one array of 32-bit words. A row is one sequence's table for one layer group, and
/// an entry is two words: a block id and the position of the block's first token. Rows start empty, and grow and shrink
/// only at their end.
template <class Table>
concept block_table =
    std::constructible_from<Table, table_shape> && std::movable<Table> &&
    requires(Table table, const Table& reader, table_words& words, std::int32_t row, std::int32_t size) {
      // The number of words that the array needs.
      { reader.words() } noexcept -> std::same_as<std::int64_t>;
      { reader.locator() } noexcept -> table_locator;
      // The capacity that a row of `size` entries uses, and the capacity that is still free. The table chooses the
      // unit, such as pages.
      { reader.room_for(size) } noexcept -> std::same_as<std::int64_t>;
      { reader.room_left() } noexcept -> std::same_as<std::int64_t>;
      // Resizes a row from the first size to the second. The caller has checked that there is room. The entries that
      // remain must not move.
      { table.resize(words, row, size, size) } noexcept;
    };

}  // namespace kvcache
