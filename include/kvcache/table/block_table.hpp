#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "kvcache/table/table_words.hpp"

namespace kvcache {

struct table_shape {
  std::int32_t rows = 0;         ///< One for each sequence and layer group.
  std::int32_t row_entries = 0;  ///< The most that one row will hold.
  std::int32_t blocks = 0;       ///< In the pool.

  // A table may ignore the rest.
  std::int32_t short_rows = 0;  ///< So many of the last rows hold at most `short_row_entries`.
  std::int32_t short_row_entries = 0;
  std::int64_t max_words = 0;  ///< What the table should stay within, even if its room can then run out. 0 is no limit.
};

/// Finds the first of an entry's two words. Kernels call it, on the device too.
template <class Locator>
concept table_locator =
    std::is_trivially_copyable_v<Locator> &&
    requires(const Locator locator, const std::int32_t* words, std::int32_t row, std::int32_t index) {
      { locator(words, row, index) } -> std::same_as<std::int64_t>;
    };

/// Lays rows of two-word entries out in one array of words. Rows start empty and change at their end.
template <class Table>
concept block_table =
    std::constructible_from<Table, table_shape> && std::movable<Table> &&
    requires(Table table, const Table& reader, table_words& words, std::int32_t row, std::int32_t size) {
      // The size of the array.
      { reader.words() } noexcept -> std::same_as<std::int64_t>;
      { reader.locator() } noexcept -> table_locator;
      // The room that a row of `size` entries takes, and the room left, in a unit of the table's choice.
      { reader.room_for(size) } noexcept -> std::same_as<std::int64_t>;
      { reader.room_left() } noexcept -> std::same_as<std::int64_t>;
      // From the first size to the second. Called only when there is room. Kept entries stay where they are.
      { table.resize(words, row, size, size) } noexcept;
    };

}  // namespace kvcache
