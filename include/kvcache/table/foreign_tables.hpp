#pragma once

#include <cstdint>
#include <type_traits>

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

/// An engine's own table with one entry for each token, as in llama.cpp and SGLang. A *cell* is the slot that holds one
/// token, and a row's cells may lie anywhere in memory. The layer's `block_size` must be 1, its `blocks` is the number
/// of cells, and each plane's block and token strides must be equal. Kernels still process keys in tiles, and read
/// adjacent cells together. `attend` skips a position whose cell is negative.
struct cell_table_view {
  static constexpr std::int32_t block_size = 1;

  array_ref<const std::int32_t> cells{};  ///< [row][row_size]: the cell of the key at each position
  std::int32_t row_size = 0;

  [[nodiscard]] KVCACHE_HOST_DEVICE std::int32_t rows() const noexcept {
    return row_size > 0 ? static_cast<std::int32_t>(cells.size() / row_size) : 0;
  }
  [[nodiscard]] KVCACHE_HOST_DEVICE std::int32_t size(std::int32_t /*row*/) const noexcept { return row_size; }
  [[nodiscard]] KVCACHE_HOST_DEVICE const std::int32_t* cells_of(std::int32_t row) const noexcept {
    return cells.data() + std::int64_t{row} * row_size;
  }
  [[nodiscard]] KVCACHE_HOST_DEVICE table_entry entry(std::int32_t row, std::int32_t index) const noexcept {
    return {block_id{cells_of(row)[index]}, index};
  }
};
static_assert(table_view<cell_table_view>);

namespace detail {

template <class Table>
inline constexpr bool lists_cells = std::is_same_v<Table, cell_table_view>;

}  // namespace detail

}  // namespace kvcache
