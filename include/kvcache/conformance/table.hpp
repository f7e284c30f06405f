#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kvcache/conformance/support.hpp"
#include "kvcache/table/block_table.hpp"

namespace kvcache::conformance {

/// Grows and shrinks rows at random, and checks that every entry keeps its own two words. Throws `failure`.
template <block_table Table>
void check_table() {
  using detail::expect;
  detail::seeded_random random;
  for (const table_shape shape : {table_shape{1, 1, 1}, table_shape{5, 300, 300}, table_shape{48, 700, 700},
                                  table_shape{48, 700, 700, 40, 200, 1000}}) {
    Table table(shape);
    table_words words(table.words());
    const auto locator = table.locator();
    const std::int64_t room = table.room_left();
    expect(table.room_for(0) == 0 && table.room_for(shape.row_entries) <= room,
           "an empty table must have room for one full row, and an empty row take none");

    std::vector<std::int32_t> sizes(static_cast<std::size_t>(shape.rows));
    const auto locate = [&](std::int32_t row, std::int32_t index) {
      const std::int64_t word = locator(words.data(), row, index);
      expect(0 <= word && word + 2 <= table.words(), "entry ", index, " of row ", row, " is at word ", word, " of ",
             table.words());
      return word;
    };
    std::int64_t used = 0;
    for (int step = 0; step < 300; ++step) {
      const std::int32_t row = random.below(shape.rows);
      std::int32_t& size = sizes[static_cast<std::size_t>(row)];
      const std::int32_t longest = row < shape.rows - shape.short_rows ? shape.row_entries : shape.short_row_entries;
      const std::int32_t wanted = random.below(5) == 0 ? 0 : random.below(longest + 1);
      const std::int64_t needed = table.room_for(wanted) - table.room_for(size);
      if (needed > table.room_left()) continue;
      table.resize(words, row, size, wanted);
      used += needed;
      expect(table.room_left() == room - used, "room_left() is ", table.room_left(), ", but room_for() implies ",
             room - used);
      for (std::int32_t index = size; index < wanted; ++index) {
        words.set(locate(row, index), row);
        words.set(locate(row, index) + 1, index);
      }
      size = wanted;

      for (std::int32_t other = 0; other < shape.rows; ++other) {
        for (std::int32_t index = 0; index < sizes[static_cast<std::size_t>(other)]; ++index) {
          const std::int64_t word = locate(other, index);
          expect(words[word] == other && words[word + 1] == index, "entry ", index, " of row ", other,
                 " was lost when row ", row, " changed");
        }
      }
    }
  }
}

}  // namespace kvcache::conformance
