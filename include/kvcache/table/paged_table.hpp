#pragma once

#include <cstdint>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/fixed_array.hpp"
#include "kvcache/core/host_device.hpp"
#include "kvcache/table/block_table.hpp"

namespace kvcache {

/// A two-level table, like a CPU's page table: a row is a short directory of pages, and all rows allocate their pages
/// from one pool. With many sequences that could each be long, this is far smaller than `flat_table`. There are enough
/// pages for every block to be shared by 16 sequences. Beyond that, a request is refused as if the cache were full.
class paged_table {
  static constexpr std::int32_t page_entries = 128;
  static constexpr std::int64_t sharing = 16;

 public:
  struct locator_type {
    std::int64_t row_pages;
    std::int64_t first_page_word;
    std::int32_t first_short_row = 0;
    std::int32_t saved_pages = 0;  ///< How many fewer pages a short row's directory lists.

    /// Where the row's directory starts.
    [[nodiscard]] KVCACHE_HOST_DEVICE constexpr std::int64_t directory(std::int32_t row) const noexcept {
      return row * row_pages - std::int64_t{detail::greater(row - first_short_row, 0)} * saved_pages;
    }

    KVCACHE_HOST_DEVICE std::int64_t operator()(const std::int32_t* words, std::int32_t row,
                                                std::int32_t index) const noexcept {
      const std::int64_t page = words[directory(row) + index / page_entries];
      return first_page_word + 2 * (page * page_entries + index % page_entries);
    }
  };

  explicit paged_table(table_shape shape)
      : paged_table(
            shape, detail::lesser(locator_for(shape).first_page_word, shape.rows + sharing * room_for(shape.blocks))) {}
  paged_table(table_shape shape, std::int64_t pages)
      : locator_(locator_for(shape)), pages_(static_cast<std::int32_t>(pages)) {}

  [[nodiscard]] static constexpr std::int64_t words_for(table_shape shape, std::int64_t pages) noexcept {
    return locator_for(shape).first_page_word + pages * 2 * page_entries;
  }

  /// The number of pages that fit in the shape's `max_words`, but at least enough to list every block once.
  [[nodiscard]] static constexpr std::int64_t pages_within_limit(table_shape shape) noexcept {
    const std::int64_t max_pages = locator_for(shape).first_page_word;
    const std::int64_t pages =
        detail::greater((shape.max_words - max_pages) / 2 / page_entries, shape.rows + room_for(shape.blocks));
    return detail::lesser(detail::lesser(pages, max_pages), INT32_MAX);
  }

  [[nodiscard]] std::int64_t words() const noexcept {
    return locator_.first_page_word + (pages_.available() + pages_.taken()) * 2 * page_entries;
  }
  [[nodiscard]] locator_type locator() const noexcept { return locator_; }
  [[nodiscard]] static constexpr std::int64_t room_for(std::int32_t size) noexcept {
    return detail::ceil_div(size, page_entries);
  }
  [[nodiscard]] std::int64_t room_left() const noexcept { return pages_.available(); }

  void resize(table_words& words, std::int32_t row, std::int32_t from, std::int32_t to) noexcept {
    const std::int64_t directory = locator_.directory(row);
    for (auto page = room_for(from); page < room_for(to); ++page) words.set(directory + page, pages_.take());
    for (auto page = room_for(to); page < room_for(from); ++page) pages_.give_back(words[directory + page]);
  }

 private:
  [[nodiscard]] static constexpr locator_type locator_for(table_shape shape) noexcept {
    locator_type locator{
        .row_pages = room_for(shape.row_entries),
        .first_page_word = 0,
        .first_short_row = shape.rows - shape.short_rows,
        .saved_pages = static_cast<std::int32_t>(room_for(shape.row_entries) - room_for(shape.short_row_entries))};
    locator.first_page_word = locator.directory(shape.rows);
    return locator;
  }

  locator_type locator_;
  detail::index_pool pages_;
};
static_assert(block_table<paged_table>);

}  // namespace kvcache
