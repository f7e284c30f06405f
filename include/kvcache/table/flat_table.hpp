#pragma once

#include <cstdint>
#include <optional>

#include "kvcache/core/host_device.hpp"
#include "kvcache/table/block_table.hpp"
#include "kvcache/table/paged_table.hpp"

namespace kvcache {

/// Reserves the maximum length for every row up front. A lookup is one multiplication and a row can always grow. The
/// cost is 8 bytes for each block that each sequence could hold.
///
/// If that would exceed the shape's `max_words`, as it can with very small blocks, the table falls back to a
/// `paged_table` whose rows share that many words.
class flat_table {
 public:
  struct locator_type {
    std::int64_t row_entries;
    paged_table::locator_type paged{};  ///< Used after the fallback, when its `row_pages` is not 0.

    KVCACHE_HOST_DEVICE std::int64_t operator()(const std::int32_t* words, std::int32_t row,
                                                std::int32_t index) const noexcept {
      return paged.row_pages == 0 ? 2 * (row * row_entries + index) : paged(words, row, index);
    }
  };

  explicit flat_table(table_shape shape) : words_(words_for(shape)), locator_{shape.row_entries} {
    if (words_ < flat_words(shape))
      locator_.paged = paged_.emplace(shape, paged_table::pages_within_limit(shape)).locator();
  }

  [[nodiscard]] static constexpr std::int64_t words_for(table_shape shape) noexcept {
    if (shape.max_words == 0 || flat_words(shape) <= shape.max_words) return flat_words(shape);
    return detail::lesser(flat_words(shape), paged_table::words_for(shape, paged_table::pages_within_limit(shape)));
  }

  [[nodiscard]] std::int64_t words() const noexcept { return words_; }
  [[nodiscard]] locator_type locator() const noexcept { return locator_; }
  [[nodiscard]] std::int64_t room_for(std::int32_t size) const noexcept {
    return paged_ ? paged_table::room_for(size) : 0;
  }
  [[nodiscard]] std::int64_t room_left() const noexcept { return paged_ ? paged_->room_left() : 0; }
  void resize(table_words& words, std::int32_t row, std::int32_t from, std::int32_t to) noexcept {
    if (paged_) paged_->resize(words, row, from, to);
  }

 private:
  [[nodiscard]] static constexpr std::int64_t flat_words(table_shape shape) noexcept {
    return std::int64_t{2} * shape.rows * shape.row_entries;
  }

  std::int64_t words_;
  locator_type locator_;
  std::optional<paged_table> paged_;
};
static_assert(block_table<flat_table>);

}  // namespace kvcache
