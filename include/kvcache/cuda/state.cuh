#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "kvcache/cuda/cuda_context.cuh"
#include "kvcache/cuda/detail/kernel/threads.cuh"
#include "kvcache/view/detail/state_rows.hpp"

namespace kvcache {
namespace detail::cuda {

/// Copies between the pool and `dense`: to the pool if `Chunk` is const, and else from it. A column of the grid takes
/// each batch row's state number `back` from the end.
template <class Chunk>
__global__ void copy_states(state_view state, batch_view batch, Chunk* dense, int back, volatile fault* found) {
  const batch_row row = batch.rows[blockIdx.x];
  const bool is_kept = keeps_state(row, back);
  const std::int64_t row_chunks = state.row_bytes / std::int64_t{sizeof(Chunk)};
  const std::int64_t chunks = state.rows * row_chunks;
  dense += blockIdx.x * chunks;
  if (std::is_const_v<Chunk> && !is_kept) return;
  for (std::int64_t i = std::int64_t{blockIdx.y} * block_threads + thread_index(); i < chunks;
       i += std::int64_t{gridDim.y} * block_threads) {
    const auto index = static_cast<int>(i / row_chunks);
    if (is_kept && !has_state_block(state, batch, row, back, index)) {
      *found = fault::bad_state;
      return;
    }
    auto* const kept =
        reinterpret_cast<std::remove_const_t<Chunk>*>(state.row(batch, row, row.tokens - 1 - back, index));
    if constexpr (std::is_const_v<Chunk>) {
      kept[i - index * row_chunks] = dense[i];
    } else {
      dense[i] = is_kept ? kept[i - index * row_chunks] : Chunk{};
    }
  }
}

template <class Byte>
void launch_state_copy(cuda_context& context, const state_view& state, const batch_view& batch, std::span<Byte> dense,
                       int back) {
  const workspace& work = workspace_of(context);
  check_state(state, memory_space::device, batch, dense.size(), back);
  if (batch.rows.empty()) return;
  require_reachable(state.pool, "the layer");
  require_reachable(batch.state_blocks.data(), "the batch");
  require_reachable(dense.data(), "the array of states");
  const auto copy = [&]<class Chunk>(Chunk* chunks) {
    constexpr std::int64_t block_bytes = 4 * block_threads * std::int64_t{sizeof(Chunk)};
    const auto width = static_cast<unsigned>(lesser(ceil_div(state.bytes(), block_bytes), 65'535));
    launch(copy_states<Chunk>,
           {.blocks = dim3(static_cast<unsigned>(batch.rows.size()), width), .threads = block_threads},
           context.stream(), state, batch, chunks, back, work.found);
  };
  if ((reinterpret_cast<std::uintptr_t>(dense.data()) | static_cast<unsigned>(state.row_bytes)) % sizeof(uint4) != 0)
    return copy(dense.data());
  copy(reinterpret_cast<std::conditional_t<std::is_const_v<Byte>, const uint4, uint4>*>(dense.data()));
}

}  // namespace detail::cuda

// These are templates so that only a file that calls them compiles their kernels.

/// `read_state` on the context's stream, into device memory. Rows of a multiple of 16 bytes are copied 16 at a time.
template <class Byte = std::byte>
void read_state(cuda_context& context, const state_view& state, const batch_view& batch,
                std::span<std::type_identity_t<Byte>> states) {
  detail::cuda::launch_state_copy(context, state, batch, states, 0);
}

/// `write_state` on the context's stream, from device memory.
template <class Byte = const std::byte>
void write_state(cuda_context& context, const state_view& state, const batch_view& batch,
                 std::span<std::type_identity_t<Byte>> states, int back = 0) {
  detail::cuda::launch_state_copy(context, state, batch, states, back);
}

}  // namespace kvcache
