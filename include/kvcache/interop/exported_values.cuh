#pragma once

// Each element of an exported table, as a function of its index.

#include <cstdint>

#include "kvcache/cuda/kernel/threads.cuh"
#include "kvcache/view/batch_view.hpp"
#include "kvcache/view/layer_view.hpp"

namespace kvcache::detail::cuda {

/// The part of a batch row that is exported.
struct exported_rows {
  int window;
  int block_size;

  [[nodiscard]] KVCACHE_HOST_DEVICE std::int32_t first_position(const batch_row& row) const noexcept {
    return visible_from(row.position(0), window).recent.begin / block_size * block_size;
  }
  [[nodiscard]] KVCACHE_HOST_DEVICE std::int32_t length(const batch_row& row) const noexcept {
    return row.length - first_position(row);
  }
  /// Its blocks.
  KVCACHE_HOST_DEVICE std::int32_t operator()(const batch_row& row) const noexcept {
    return ceil_div(length(row), block_size);
  }
};

template <class Layer>
struct exported_values {
  Layer layer;
  batch_view batch;
  exported_rows rows;
  std::int32_t first_page = 0;  // the other library's number for block 0

  [[nodiscard]] __device__ std::int32_t page(std::int64_t row_index, std::int64_t index) const noexcept {
    const batch_row row = batch.rows[row_index];
    if (index >= rows(row)) return 0;
    const auto position = static_cast<std::int32_t>(rows.first_position(row) + index * rows.block_size);
    return first_page + index_of(layer.find(row.table_row, position).block);
  }
};

template <class Layer>
struct dense_pages {
  exported_values<Layer> from;
  int row_size;
  __device__ std::int32_t operator()(std::int64_t i) const noexcept { return from.page(i / row_size, i % row_size); }
};

template <class Layer>
struct ragged_pages {
  exported_values<Layer> from;
  const std::int32_t* starts;
  __device__ std::int32_t operator()(std::int64_t i) const noexcept {
    const int row = first_above(starts + 1, static_cast<int>(from.batch.rows.size()), static_cast<std::int32_t>(i));
    return from.page(row, i - starts[row]);
  }
};

template <class Layer>
struct exported_slots {
  exported_values<Layer> from;
  __device__ std::int64_t operator()(std::int64_t token) const noexcept {
    if (token >= from.batch.tokens()) return -1;
    return from.batch.slot(token, from.layer.group) + std::int64_t{from.first_page} * from.rows.block_size;
  }
};

template <class Layer>
struct exported_lengths {
  exported_values<Layer> from;
  bool of_last_page;
  __device__ std::int32_t operator()(std::int64_t row) const noexcept {
    const std::int32_t length = from.rows.length(from.batch.rows[row]);
    return of_last_page ? (length - 1) % from.rows.block_size + 1 : length;
  }
};

struct query_starts {
  batch_view batch;
  __device__ std::int32_t operator()(std::int64_t row) const noexcept {
    return row < batch.rows.size() ? batch.rows[row].first_token : static_cast<std::int32_t>(batch.tokens());
  }
};

}  // namespace kvcache::detail::cuda
