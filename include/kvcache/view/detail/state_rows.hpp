#pragma once

// The checks of `read_state` and `write_state` that the CPU and CUDA back ends share.

#include <cstddef>
#include <cstdint>

#include "kvcache/view/state_view.hpp"

namespace kvcache::detail {

/// `bytes` is the size of the engine's dense array, and `back` is as in `write_state`.
inline void check_state(const state_view& state, memory_space space, const batch_view& batch, std::size_t bytes,
                        int back) {
  require(!state.empty(), "this layer has no such state: give its layer_spec a recurrent or a convolution shape");
  require_space(state.space, space);
  require_between("back", back, 0, INT32_MAX - 1);
  require(batch.rows.empty() || state.part_of(state.rows - 1) < batch.state_parts, "the batch's state_parts (",
          batch.state_parts, ") are too few for this state: it must come from the same cache");
  require(static_cast<std::int64_t>(bytes) / state.bytes() >= batch.rows.size(), "the states have ", bytes,
          " bytes, too few for ", batch.rows.size(), " batch rows of ", state.bytes());
}

/// Whether the batch names a block of the pool for row `index` of the batch row's state number `back` from the end.
[[nodiscard]] KVCACHE_HOST_DEVICE inline bool has_state_block(const state_view& state, const batch_view& batch,
                                                              const batch_row& row, int back, int index) noexcept {
  const std::int64_t number = std::int64_t{row.states.first} + row.states.count - 1 - back;
  if (number < 0 || (number + 1) * batch.state_parts > batch.state_blocks.size()) return false;
  const std::int32_t block = index_of(batch.state_blocks[number * batch.state_parts + state.part_of(index)]);
  return 0 <= block && block < state.blocks;
}

[[nodiscard]] KVCACHE_HOST_DEVICE inline bool keeps_state(const batch_row& row, int back) noexcept {
  return back < lesser(row.tokens, row.states.count);
}

}  // namespace kvcache::detail
