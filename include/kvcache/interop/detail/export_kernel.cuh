#pragma once

// The kernel that fills other libraries' block tables. It reads all counts from device memory, so each replay of a CUDA
// graph exports the latest plan.

#include <cstdint>
#include <cub/block/block_reduce.cuh>

#include "kvcache/core/array_ref.hpp"
#include "kvcache/cuda/checks.cuh"
#include "kvcache/cuda/detail/kernel/threads.cuh"
#include "kvcache/view/batch_view.hpp"

namespace kvcache::detail::cuda {

/// The part of a batch row that is exported.
struct exported_row {
  std::int32_t first_position = 0;
  std::int32_t length = 0;
  std::int32_t pages = 0;
  bool has_hole = false;

  [[nodiscard]] KVCACHE_HOST_DEVICE static exported_row of(const batch_row& row, int window, int block_size) noexcept {
    if (row.tokens == 0) return {};
    const std::int32_t first = visible_from(row.cache_position(0), window).recent.begin / block_size * block_size;
    const auto [sinks, recent] = row.retention;
    return {first, row.length - first, ceil_div(row.length - first, block_size),
            row.has_holes || (recent != 0 && row.length > sinks + recent)};
  }
};

/// The output arrays of every table format. An array that the chosen format lacks is empty.
struct exported_arrays {
  std::int64_t rows = 0;
  array_ref<std::int32_t> pages{};
  int row_size = 0;                             ///< Entries in a row of `pages`, if `page_starts` is empty.
  array_ref<std::int32_t> page_starts{};        ///< [rows + 1]
  array_ref<std::int32_t> query_starts{};       ///< [rows + 1]
  array_ref<std::int32_t> lengths{};            ///< [row]
  array_ref<std::int32_t> last_page_lengths{};  ///< [row]
  array_ref<std::int64_t> slots{};              ///< [token]
  std::int32_t first_page = 0;                  ///< The other library's number for block 0.
};

/// Sums over a batch's rows.
struct batch_totals {
  std::int64_t pages = 0;
  std::int64_t tokens = 0;
  std::int64_t pages_before = 0;  ///< Summed over the rows before this thread block's row.
  std::int64_t tokens_before = 0;
  fault found = fault::none;

  [[nodiscard]] __device__ batch_totals operator+(const batch_totals& other) const noexcept {
    return {pages + other.pages, tokens + other.tokens, pages_before + other.pages_before,
            tokens_before + other.tokens_before, greater(found, other.found)};
  }
};

template <class Layer>
[[nodiscard]] __device__ batch_totals totals_of(const Layer& layer, const batch_view& batch,
                                                const exported_arrays& arrays) noexcept {
  batch_totals own;
  for (std::int64_t index = thread_index(); index < batch.rows.size(); index += block_threads) {
    const batch_row row = batch.rows[index];
    if (row.tokens == 0) continue;
    const exported_row part = exported_row::of(row, layer.window, layer.block_size);
    const bool fits = index < arrays.rows && (!arrays.page_starts.empty() || part.pages <= arrays.row_size);
    const int is_before = index < std::int64_t{blockIdx.x} ? 1 : 0;
    own = own + batch_totals{part.pages, row.tokens, is_before * part.pages, is_before * row.tokens,
                             fits ? fault::none : fault::no_room};
    if (part.has_hole) own.found = fault::hole;
  }

  using reduce = cub::BlockReduce<batch_totals, block_threads>;
  __shared__ typename reduce::TempStorage storage;
  __shared__ cub::Uninitialized<batch_totals> result;
  batch_totals all = reduce(storage).Reduce(own, add());
  if ((!arrays.page_starts.empty() && all.pages > lesser<std::int64_t>(arrays.pages.size(), INT32_MAX)) ||
      (!arrays.slots.empty() && all.tokens > arrays.slots.size()))
    all.found = fault::no_room;
  if (thread_index() == 0) result.Alias() = all.found == fault::none ? all : batch_totals{.found = all.found};
  __syncthreads();
  return result.Alias();
}

/// Launched with one thread block for each row, and one more that writes the final entries of `page_starts` and
/// `query_starts`.
template <class Layer>
__global__ void __launch_bounds__(block_threads)
    export_rows(Layer layer, batch_view batch, exported_arrays arrays, volatile fault* found) {
  const batch_totals totals = totals_of(layer, batch, arrays);
  const std::int64_t index = blockIdx.x;
  const auto set = [&](array_ref<std::int32_t> array, std::int64_t value) {
    if (thread_index() == 0 && !array.empty()) array[index] = static_cast<std::int32_t>(value);
  };
  set(arrays.page_starts, totals.pages_before);
  set(arrays.query_starts, totals.tokens_before);
  for (std::int64_t token = index * block_threads + thread_index(); token < arrays.slots.size();
       token += std::int64_t{gridDim.x} * block_threads) {
    arrays.slots[token] = token < totals.tokens
                              ? batch.slot(token, layer.group) + std::int64_t{arrays.first_page} * layer.block_size
                              : -1;
  }
  if (index == arrays.rows) {
    if (totals.found != fault::none) *found = totals.found;
    return;
  }

  const batch_row row = totals.found == fault::none && index < batch.rows.size() ? batch.rows[index] : batch_row{};
  const exported_row part = exported_row::of(row, layer.window, layer.block_size);
  set(arrays.lengths, part.length);
  set(arrays.last_page_lengths, part.length - greater(part.pages - 1, 0) * layer.block_size);
  const bool is_dense = arrays.page_starts.empty();
  const std::int64_t first = is_dense ? index * arrays.row_size : totals.pages_before;
  for (int page = thread_index(); page < (is_dense ? arrays.row_size : part.pages); page += block_threads) {
    arrays.pages[first + page] =
        page < part.pages ? arrays.first_page +
                                index_of(layer.find(row.table_row, part.first_position + page * layer.block_size).block)
                          : 0;
  }
}

}  // namespace kvcache::detail::cuda
