#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "kvcache/cpu/cpu_context.hpp"
#include "kvcache/view/detail/state_rows.hpp"

namespace kvcache {
namespace detail::cpu {

/// Calls `copy(address in the pool, offset in the dense array, bytes)` for each run of rows that lie together, in each
/// batch row's state number `back` from the end. The address is null if the batch row does not keep that state.
template <class Copy>
void for_each_state_run(cpu_context& context, const state_view& state, const batch_view& batch, std::size_t dense_bytes,
                        int back, const Copy& copy) {
  check_state(state, memory_space::host, batch, dense_bytes, back);
  const int parts = state.part_of(state.rows - 1) - state.first_part + 1;
  const auto first_in = [&](int part) {
    return static_cast<int>(lesser(greater(std::int64_t{part} * state.block_rows - state.first_row, 0), state.rows));
  };
  for (const batch_row& row : batch.rows) {
    for (int part = 0; part < parts && keeps_state(row, back); ++part)
      require(has_state_block(state, batch, row, back, first_in(part)), "the states of table row ", row.table_row,
              " are outside the batch's state_blocks, or the pool");
  }

  constexpr std::int64_t min_bytes = 256 << 10;  // fewer are not worth another thread
  const std::int64_t runs = batch.rows.size() * parts;
  const std::int64_t workers =
      lesser(batch.rows.size() * state.bytes() / min_bytes + 1, std::int64_t{context.threads()});
  context.parallel_for(static_cast<int>(workers), [&](int worker) {
    for (std::int64_t run = runs * worker / workers; run < runs * (worker + 1) / workers; ++run) {
      const batch_row& row = batch.rows[run / parts];
      const int first = first_in(static_cast<int>(run % parts));
      const int end = first_in(static_cast<int>(run % parts) + 1);
      copy(keeps_state(row, back) ? state.row(batch, row, row.tokens - 1 - back, first) : nullptr,
           run / parts * state.bytes() + std::int64_t{first} * state.row_bytes,
           static_cast<std::size_t>(std::int64_t{end - first} * state.row_bytes));
    }
  });
}

}  // namespace detail::cpu

/// Copies the state before each batch row into `states`, which is [batch row][`state.bytes()`]. Call it before
/// `write_state`, which replaces that state. A row of padding reads as zeros.
inline void read_state(cpu_context& context, const state_view& state, const batch_view& batch,
                       std::span<std::byte> states) {
  detail::cpu::for_each_state_run(context, state, batch, states.size(), 0,
                                  [&](const std::byte* kept, std::int64_t offset, std::size_t bytes) {
                                    if (kept == nullptr) {
                                      std::memset(states.data() + offset, 0, bytes);
                                    } else {
                                      std::memcpy(states.data() + offset, kept, bytes);
                                    }
                                  });
}

/// Stores `states`, which is [batch row][`state.bytes()`], as the state after each batch row's last token but `back`.
/// It skips the rows that do not keep that state: unless `back` is 0, those with too few drafts.
inline void write_state(cpu_context& context, const state_view& state, const batch_view& batch,
                        std::span<const std::byte> states, int back = 0) {
  detail::cpu::for_each_state_run(context, state, batch, states.size(), back,
                                  [&](std::byte* kept, std::int64_t offset, std::size_t bytes) {
                                    if (kept != nullptr) std::memcpy(kept, states.data() + offset, bytes);
                                  });
}

}  // namespace kvcache
