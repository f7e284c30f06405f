#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "kvcache/core/host_device.hpp"
#include "kvcache/core/ids.hpp"
#include "kvcache/core/visibility.hpp"

namespace kvcache {

/// A block and the position of its first token, a multiple of the block size. A row's positions
/// ascend, and skip where blocks were dropped.
struct table_entry {
  block_id block;
  std::int32_t first_position;
};

/// How a kernel reads a layer's block table.
template <class View>
concept table_view =
    std::is_trivially_copyable_v<View> && requires(const View view, std::int32_t row, std::int32_t index) {
      { view.rows() } -> std::same_as<std::int32_t>;
      { view.size(row) } -> std::same_as<std::int32_t>;
      { view.entry(row, index) } -> std::same_as<table_entry>;
    };

/// The index of the entry that holds `position`, or else of the first one after it, or else the
/// row's size.
template <table_view View>
[[nodiscard]] KVCACHE_HOST_DEVICE std::int32_t find_entry(const View& table, std::int32_t row, std::int32_t position,
                                                          std::int32_t block_size) noexcept {
  std::int32_t high = table.size(row);
  if (high == 0) return 0;
  // Counting back from the row's end gives a lower bound, which is the answer unless a hole follows.
  const std::int32_t last = table.entry(row, high - 1).first_position;
  if (position - last >= block_size) return high;
  std::int32_t low = high - 1 - (last / block_size - position / block_size);
  if (low < 0) low = 0;
  for (std::int32_t middle = low; low < high; middle = low + (high - low) / 2) {
    if (position - table.entry(row, middle).first_position >= block_size) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

namespace detail {

/// The *key number* of a position. Those count the tokens of a row's blocks in order, and so skip no hole.
template <table_view View>
[[nodiscard]] KVCACHE_HOST_DEVICE std::int32_t keys_before(const View& table, std::int32_t row, std::int32_t position,
                                                           std::int32_t block_size) noexcept {
  const std::int32_t index = find_entry(table, row, position, block_size);
  return index * block_size +
         (index == table.size(row) ? 0 : greater(position - table.entry(row, index).first_position, 0));
}

template <table_view View>
[[nodiscard]] KVCACHE_HOST_DEVICE position_range key_numbers(const View& table, std::int32_t row,
                                                             position_range positions,
                                                             std::int32_t block_size) noexcept {
  return {keys_before(table, row, positions.begin, block_size), keys_before(table, row, positions.end, block_size)};
}

}  // namespace detail

/// One layer group's table in a cache or a manager. A row is a `sequence_id::index`.
template <class Locator>
class group_table {
 public:
  group_table() = default;
  KVCACHE_HOST_DEVICE group_table(const std::int32_t* words, const std::int32_t* sizes, Locator locator,
                                  std::int32_t rows) noexcept
      : words_(words), sizes_(sizes), locator_(locator), rows_(rows) {}

  /// The same tables, seen from another group.
  [[nodiscard]] KVCACHE_HOST_DEVICE group_table of_group(std::int32_t group) const noexcept {
    group_table other = *this;
    other.first_row_ = group * rows_;
    return other;
  }

  [[nodiscard]] KVCACHE_HOST_DEVICE std::int32_t rows() const noexcept { return rows_; }
  [[nodiscard]] KVCACHE_HOST_DEVICE std::int32_t size(std::int32_t row) const noexcept {
    return sizes_[first_row_ + row];
  }
  [[nodiscard]] KVCACHE_HOST_DEVICE table_entry entry(std::int32_t row, std::int32_t index) const noexcept {
    const std::int32_t* words = words_ + locator_(words_, first_row_ + row, index);
    return {block_id{words[0]}, words[1]};
  }

 private:
  const std::int32_t* words_ = nullptr;
  const std::int32_t* sizes_ = nullptr;  // [group][row]
  Locator locator_{};
  std::int32_t rows_ = 0;
  std::int32_t first_row_ = 0;
};

}  // namespace kvcache
