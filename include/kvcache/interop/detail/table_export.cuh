#pragma once

#include <cstdint>
#include <span>
#include <type_traits>

#include "kvcache/cache.hpp"
#include "kvcache/cuda/cuda_context.cuh"
#include "kvcache/interop/detail/export_kernel.cuh"

namespace kvcache::detail::cuda {

/// One call of `export_table`: the checks that the forms share, and the launch. A captured call is for plans that
/// are yet to come, so only its kernel checks those.
template <class Cache>
class table_export {
 public:
  using layer_type = typename Cache::view_type::layer_type;
  using storage = typename layer_type::storage;

  /// Refuses what none of the forms can express.
  table_export(cuda_context& context, const Cache& cache, int layer_index, const char* form)
      : layer(cache.view().layer(layer_index)),
        batch_(largest_batch(cache.pool().backend())),
        stream_(context.stream()),
        found_(workspace_of(context).found),
        form_(form) {
    require_reachable(batch_.rows.data(), "the cache");
    refuse_unless(layer.has_keys(), "layer ", layer_index, ", which has only an index plane or states");
    using format = typename storage::first_format;
    refuse_unless(element_format<format> && !scaled_format<format> && !staged_format<format> && !nibble_format<format>,
                  "a format with scales: only f32, f16, bf16 and unscaled fp8");
    refuse_unless(std::is_same_v<format, typename storage::second_format>, "keys and values in different formats");
    refuse_unless(layer.first.strides.channel == 1 && layer.second.strides.channel == 1,
                  "transposed keys: use another layout");
    refuse_unless(layer.chunk == 0, "attention in chunks");
    arrays.rows = workspace::max_rows;
    if (is_capturing(stream_)) return;
    for (const batch_row& row : cache.plan().rows) {
      const exported_row part = exported_row::of(row, layer.window, layer.block_size);
      refuse_unless(!part.has_hole, "the hole that retention has left in sequence ", row.table_row);
      ++rows_;
      tokens += row.tokens;
      pages += part.pages;
      longest_row_ = greater(longest_row_, part.pages);
    }
  }

  void refuse_unless(bool holds, auto... what) const { require(holds, form_, "'s table cannot express ", what...); }

  template <class T>
  [[nodiscard]] static array_ref<T> with_room(std::span<T> array, const char* name, std::int64_t needed) {
    require(std::ssize(array) >= needed, name, " has ", array.size(), " elements, but the batch needs ", needed);
    require_reachable(array.data(), name);
    return {array.data(), std::ssize(array)};
  }

  /// An array with an element for each row, and `more`.
  [[nodiscard]] array_ref<std::int32_t> for_rows(std::span<std::int32_t> array, const char* name, int more = 0) {
    arrays.rows = lesser(arrays.rows, std::ssize(array) - more);
    return with_room(array, name, rows_ + more);
  }
  /// The same for one that may be left out.
  [[nodiscard]] array_ref<std::int32_t> if_given(std::span<std::int32_t> array, const char* name, int more = 0) {
    return array.empty() ? array_ref<std::int32_t>() : for_rows(array, name, more);
  }

  void set_block_table(std::span<std::int32_t> table, int row_size) {
    require(row_size >= longest_row_, "row_size (", row_size, ") is less than the ", longest_row_,
            " blocks of the longest row");
    arrays.pages = with_room(table, "block_table", rows_ * row_size);
    arrays.row_size = row_size;
    if (row_size > 0) arrays.rows = lesser(arrays.rows, std::ssize(table) / row_size);
  }

  void run() const {
    launch(export_rows<layer_type>, {.blocks = dim3(static_cast<unsigned>(arrays.rows + 1)), .threads = block_threads},
           stream_, layer, batch_, arrays, found_);
  }

  layer_type layer;
  exported_arrays arrays;
  // Of the latest plan.
  std::int64_t tokens = 0;
  std::int64_t pages = 0;

 private:
  batch_view batch_;
  cudaStream_t stream_;
  volatile fault* found_;
  const char* form_;
  std::int64_t rows_ = 0;
  std::int32_t longest_row_ = 0;
};

}  // namespace kvcache::detail::cuda
