#pragma once

#include <cstdint>

#include "kvcache/core/array_ref.hpp"
#include "kvcache/table/table_view.hpp"

namespace kvcache {

/// An engine's own table of block ids, one padded row a sequence, as in vLLM and FlashAttention.
/// Entries that no query sees may hold anything.
struct dense_table_view {
  array_ref<const std::int32_t> blocks{};  ///< [row][row_size]
  std::int32_t row_size = 0;
  std::int32_t block_size = 0;

  [[nodiscard]] KVCACHE_HOST_DEVICE std::int32_t rows() const noexcept {
    return row_size > 0 ? static_cast<std::int32_t>(blocks.size() / row_size) : 0;
  }
  [[nodiscard]] KVCACHE_HOST_DEVICE std::int32_t size(std::int32_t /*row*/) const noexcept { return row_size; }
  [[nodiscard]] KVCACHE_HOST_DEVICE table_entry entry(std::int32_t row, std::int32_t index) const noexcept {
    return {block_id{blocks[std::int64_t{row} * row_size + index]}, index * block_size};
  }
};
static_assert(table_view<dense_table_view>);

/// An engine's own table with its rows packed end to end, as in FlashInfer.
struct ragged_table_view {
  array_ref<const std::int32_t> row_starts{};  ///< [rows + 1]: FlashInfer's `indptr`
  array_ref<const std::int32_t> blocks{};      ///< FlashInfer's `indices`
  std::int32_t block_size = 0;

  [[nodiscard]] KVCACHE_HOST_DEVICE std::int32_t rows() const noexcept {
    return row_starts.empty() ? 0 : static_cast<std::int32_t>(row_starts.size() - 1);
  }
  /// A row that reaches outside `blocks` is empty.
  [[nodiscard]] KVCACHE_HOST_DEVICE std::int32_t size(std::int32_t row) const noexcept {
    const std::int32_t begin = row_starts[row];
    const std::int32_t end = row_starts[row + 1];
    return 0 <= begin && begin <= end && end <= blocks.size() ? end - begin : 0;
  }
  [[nodiscard]] KVCACHE_HOST_DEVICE table_entry entry(std::int32_t row, std::int32_t index) const noexcept {
    return {block_id{blocks[row_starts[row] + index]}, index * block_size};
  }
};
static_assert(table_view<ragged_table_view>);

}  // namespace kvcache
