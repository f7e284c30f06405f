#pragma once

// The steps of `write_index` and `gather_index` that the CPU and CUDA back ends share.

#include <cstdint>

#include "kvcache/storage/fp8.hpp"
#include "kvcache/view/detail/store.hpp"

namespace kvcache::detail {

/// A layer's index plane and its table, in a type that is the same for every storage.
template <class Table>
using index_layer = layer_view<kv<f16>, Table>;

template <class Storage, class Table>
[[nodiscard]] index_layer<Table> checked_index(const layer_view<Storage, Table>& layer, memory_space space) {
  require_space(layer.space, space);
  require(!layer.index.empty(), "this layer has no index plane: give its layer_spec an index");
  return {.table = layer.table,
          .blocks = layer.blocks,
          .block_size = layer.block_size,
          .group = layer.group,
          .space = space,
          .index = layer.index};
}

/// Checks the batch for `write_index`, and applies the plane's shape to the tensor.
template <class Table>
[[nodiscard]] shaped_tensor<const void> check_index_rows(const index_layer<Table>& layer, const batch_view& batch,
                                                         const input_tensor& rows) {
  validate(batch, layer.group);
  require(layer.index.tokens == 1 || batch.positions.size() >= batch.tokens(), "with index.tokens (",
          layer.index.tokens, ") above 1, the batch needs a position for each token");
  return shaped(rows, "the index tensor", batch.tokens(), 1, layer.index.width);
}

/// The same for `gather_index`.
template <class Table>
[[nodiscard]] shaped_tensor<void> check_entries(const index_layer<Table>& layer, std::int32_t table_row,
                                                position_range entries, const output_tensor& rows) {
  require_between("table_row", table_row, 0, layer.table.rows() - 1);
  require_between("entries.end", entries.end, 0, longest_sequence / layer.index.tokens);
  require_between("entries.begin", entries.begin, 0, entries.end);
  return shaped(rows, "the index tensor", entries.end - entries.begin, 1, layer.index.width);
}

[[nodiscard]] KVCACHE_HOST_DEVICE inline bool ends_entry(const index_view& index, const batch_view& batch,
                                                         std::int64_t token) noexcept {
  return index.tokens == 1 || (batch.positions[token] + 1) % index.tokens == 0;
}

/// The largest `magnitude_rank` among the worker's channels of a token, if the format has a scale.
[[nodiscard]] KVCACHE_HOST_DEVICE inline std::uint32_t entry_rank(const index_view& index,
                                                                  const shaped_tensor<const void>& rows,
                                                                  std::int64_t token, work_share share) noexcept {
  std::uint32_t rank = 0;
  for (int i = share.first; i < index.width && index.format == index_format::fp8; i += share.step)
    rank = greater(rank, magnitude_rank(rows.get(token, 0, i)));
  return rank;
}

/// Stores the worker's channels of an entry. `rank` is the largest of all workers' `entry_rank`.
KVCACHE_HOST_DEVICE inline void store_entry(const index_view& index, token_place place,
                                            const shaped_tensor<const void>& rows, std::int64_t token,
                                            std::uint32_t rank, work_share share) noexcept {
  const auto store = [&]<class Format>(Format /*format*/, float scale) {
    auto* const codes = index.row<typename Format::code>(place.block, place.offset);
    for (int i = share.first; i < index.width; i += share.step)
      codes[i] = quantize<Format>(rows.get(token, 0, i), scale);
  };
  if (index.format == index_format::f32) return store(f32(), 1);
  if (index.format == index_format::f16) return store(f16(), 1);
  if (index.format == index_format::bf16) return store(bf16(), 1);
  const bfloat16 scale = scale_for<fp8_e4m3>(rank);
  if (share.first == 0) index.scale(place.block, place.offset) = scale;
  store(fp8_e4m3(), static_cast<float>(scale));
}

KVCACHE_HOST_DEVICE inline void load_entry(const index_view& index, token_place place, const shaped_tensor<void>& rows,
                                           std::int64_t row, work_share share) noexcept {
  for (int i = share.first; i < index.width; i += share.step)
    rows.set(row, 0, i, index.read(place.block, place.offset, i));
}

}  // namespace kvcache::detail
