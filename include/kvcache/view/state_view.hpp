#pragma once

#include <cstddef>
#include <cstdint>

#include "kvcache/view/batch_view.hpp"
#include "kvcache/view/memory_space.hpp"

namespace kvcache {

/// One layer's recurrent or convolution state, as kernels see it. A batch says which blocks hold each sequence's.
struct state_view {
  int rows = 0;  ///< 0 if the layer has no such state.
  int row_bytes = 0;

  // For the library. Rows follow one another from row `first_row` of part `first_part`, with `block_rows` in a part.
  int first_part = 0;
  int first_row = 0;
  int block_rows = 1;
  int blocks = 0;
  std::byte* pool = nullptr;
  std::int64_t block_bytes = 0;
  memory_space space = memory_space::host;

  [[nodiscard]] KVCACHE_HOST_DEVICE bool empty() const noexcept { return rows == 0; }
  /// Of one sequence's state, without gaps.
  [[nodiscard]] KVCACHE_HOST_DEVICE std::int64_t bytes() const noexcept { return std::int64_t{rows} * row_bytes; }

  /// Row `index` of the state after token number `token` of a batch row, or null if that state is not kept. That after
  /// the last token always is, and until the engine updates it, it holds the state before the first. The address is a
  /// multiple of every power of two up to 16 that divides `row_bytes`.
  [[nodiscard]] KVCACHE_HOST_DEVICE std::byte* row(const batch_view& batch, const batch_row& of_batch,
                                                   std::int32_t token, int index) const noexcept {
    const std::int32_t back = of_batch.tokens - 1 - token;
    if (token < 0 || back < 0 || back >= of_batch.states.count) return nullptr;
    const std::int64_t state = std::int64_t{of_batch.states.first} + of_batch.states.count - 1 - back;
    const block_id block = batch.state_blocks[state * batch.state_parts + part_of(index)];
    return pool + index_of(block) * block_bytes + offset_of(index);
  }

  /// Which of a state's blocks holds row `index`, and where in it.
  [[nodiscard]] KVCACHE_HOST_DEVICE int part_of(int index) const noexcept {
    return first_part + (first_row + index) / block_rows;
  }
  [[nodiscard]] KVCACHE_HOST_DEVICE std::int64_t offset_of(int index) const noexcept {
    return std::int64_t{(first_row + index) % block_rows} * row_bytes;
  }
};

}  // namespace kvcache
