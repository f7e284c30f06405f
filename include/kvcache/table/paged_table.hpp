#pragma once

#include <algorithm>
#include <cstdint>

#include "kvcache/core/arithmetic.hpp"
#include "kvcache/core/fixed_array.hpp"
#include "kvcache/core/host_device.hpp"
#include "kvcache/table/block_table.hpp"

namespace kvcache {

/// Two levels, like a CPU's page table: a row is a short directory of pages, which all rows draw
/// from one supply. For many sequences that could each be long, it is far smaller than `flat_table`.
/// The supply covers each block being shared 16 times over; past that, requests find no room.
class paged_table {
  static constexpr std::int32_t page_entries = 128;
  static constexpr std::int64_t sharing = 16;

 public:
  struct locator_type {
    std::int64_t row_pages;
    std::int64_t first_page_word;

    KVCACHE_HOST_DEVICE std::int64_t operator()(const std::int32_t* words, std::int32_t row,
                                                std::int32_t index) const noexcept {
      const std::int64_t page = words[row * row_pages + index / page_entries];
      return first_page_word + 2 * (page * page_entries + index % page_entries);
    }
  };

  explicit paged_table(table_shape shape)
      : locator_{room_for(shape.row_entries), shape.rows * room_for(shape.row_entries)},
        pages_(static_cast<std::int32_t>(
            detail::lesser(locator_.first_page_word, shape.rows + sharing * room_for(shape.blocks)))) {}

  [[nodiscard]] std::int64_t words() const noexcept {
    return locator_.first_page_word + (pages_.available() + pages_.taken()) * 2 * page_entries;
  }
  [[nodiscard]] locator_type locator() const noexcept { return locator_; }
  [[nodiscard]] static std::int64_t room_for(std::int32_t size) noexcept {
    return detail::ceil_div(size, page_entries);
  }
  [[nodiscard]] std::int64_t room_left() const noexcept { return pages_.available(); }

  void resize(table_words& words, std::int32_t row, std::int32_t from, std::int32_t to) noexcept {
    const std::int64_t directory = row * locator_.row_pages;
    for (auto page = room_for(from); page < room_for(to); ++page) words.set(directory + page, pages_.take());
    for (auto page = room_for(to); page < room_for(from); ++page) pages_.give_back(words[directory + page]);
  }

 private:
  locator_type locator_;
  detail::index_pool pages_;
};
static_assert(block_table<paged_table>);

}  // namespace kvcache
