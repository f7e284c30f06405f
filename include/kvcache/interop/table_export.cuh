#pragma once

#include <thrust/execution_policy.h>
#include <thrust/tabulate.h>
#include <thrust/transform_scan.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <utility>

#include "kvcache/cuda/cuda_context.cuh"
#include "kvcache/interop/exported_values.cuh"

namespace kvcache::detail::cuda {

/// Lends Thrust the workspace, so that it allocates nothing.
struct lent_memory {
  using value_type = char;
  char* next;
  std::ptrdiff_t left;

  char* allocate(std::ptrdiff_t bytes) {
    bytes = round_up(bytes, 256);
    require(bytes <= left, "Thrust asked for ", bytes, " bytes of scratch memory, but there are ", left);
    left -= bytes;
    return std::exchange(next, next + bytes);
  }
  static void deallocate(char* /*memory*/, std::size_t /*bytes*/) noexcept {}
};

/// One call of `export_table`: the checks and the steps that the forms share.
template <class Layer>
class table_export {
 public:
  using storage = typename Layer::storage;
  static constexpr bool is_latent = storage::is_latent;

  /// Refuses what none of the forms can express.
  table_export(cuda_context& context, const auto& cache, int layer_index, const char* form)
      : stream_(context.stream()), scratch_(scratch_of(workspace_of(context))), form_(form) {
    const step_plan& plan = cache.plan();
    source.layer = cache.view().layer(layer_index);
    source.batch = cache.padded_batch(static_cast<int>(plan.rows.size()), std::ssize(plan.positions));
    source.rows = {source.layer.window, source.layer.block_size};

    using format = typename storage::first_format;
    refuse_unless(element_format<format> && !scaled_format<format> && !staged_format<format> && !nibble_format<format>,
                  "a format with scales: only f32, f16, bf16 and unscaled fp8");
    refuse_unless(std::is_same_v<format, typename storage::second_format>, "keys and values in different formats");
    refuse_unless(source.layer.first.strides.channel == 1 && source.layer.second.strides.channel == 1,
                  "transposed keys: use the head_major or token_major layout");
    for (const batch_row& row : plan.rows) {
      refuse_unless(
          !row.has_holes && (row.retention.window == 0 || row.length <= row.retention.sinks + row.retention.window),
          "the hole that retention has left in sequence ", row.table_row);
      total_pages += source.rows(row);
      longest_row = greater(longest_row, source.rows(row));
    }
  }

  void refuse_unless(bool holds, auto... what) const { require(holds, form_, "'s table cannot express ", what...); }

  [[nodiscard]] std::int64_t rows() const noexcept { return source.batch.rows.size(); }

  template <class T>
  static void require_room(std::span<T> array, const char* name, std::int64_t needed) {
    require(std::ssize(array) >= needed, name, " has ", array.size(), " elements, but the batch needs ", needed);
    require_reachable(array.data(), name);
  }

  void require_dense_room(std::span<std::int32_t> table, int row_size) const {
    require(row_size >= longest_row, "row_size (", row_size, ") is less than the ", longest_row,
            " blocks of the longest row");
    require_room(table, "block_table", rows() * row_size);
  }

  /// Sets element i to `element(i)`, unless the array was left out.
  template <class T, class Element>
  void fill(std::span<T> array, std::int64_t count, Element element) {
    if (!array.empty()) thrust::tabulate(policy(), array.data(), array.data() + count, element);
  }

  void fill_page_starts(std::span<std::int32_t> starts) {
    check(cudaMemsetAsync(starts.data(), 0, sizeof(std::int32_t), stream_), "could not export a table");
    thrust::transform_inclusive_scan(policy(), source.batch.rows.begin(), source.batch.rows.end(), starts.data() + 1,
                                     source.rows, add());
  }

  exported_values<Layer> source{};
  std::int64_t total_pages = 0;
  std::int32_t longest_row = 0;

 private:
  static lent_memory scratch_of(const workspace& work) noexcept {
    return {reinterpret_cast<char*>(work.partials), work.partial_floats() * std::int64_t{sizeof(float)}};
  }
  auto policy() { return thrust::cuda::par_nosync(scratch_).on(stream_); }

  cudaStream_t stream_;
  lent_memory scratch_;
  const char* form_;
};

}  // namespace kvcache::detail::cuda
