#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "kvcache/core/host_device.hpp"
#include "kvcache/core/ids.hpp"
#include "kvcache/core/visibility.hpp"

namespace kvcache {

/// A block, and the position of its first token, which is a multiple of the block size. Positions increase along a row,
/// and have gaps where blocks were dropped.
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

/// Returns the index of the entry whose block holds `position`. If that block was dropped, returns the index of the
/// next entry, or the row's size if there is none.
template <table_view View>
[[nodiscard]] KVCACHE_HOST_DEVICE std::int32_t find_entry(const View& table, std::int32_t row, std::int32_t position,
                                                          std::int32_t block_size) noexcept {
  std::int32_t high = table.size(row);
  if (high == 0) return 0;
  // Counting blocks back from the row's end gives a lower bound on the index. The bound is exact unless a later block
  // was dropped, so the binary search tries it first.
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

/// Counts the keys that the row stores before `position`. This count is the position's *key number*: unlike positions,
/// key numbers have no gaps where blocks were dropped.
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

  /// A view of the table of another layer group in the same cache.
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
