#pragma once

#include <cstddef>
#include <cstdint>

#include "kvcache/cpu/cpu_context.hpp"
#include "kvcache/cpu/detail/kernel/batch_lists.hpp"
#include "kvcache/cpu/detail/paging.hpp"
#include "kvcache/view/batch_view.hpp"

// A fault reads one page of slow memory, and waits for it. So `attend` first asks for all that it is about to read, and
// the disk works on many pages at once.

namespace kvcache::detail::cpu {

/// One layer's part of each block, in the sections of `layer_layout`.
struct layer_sections {
  const std::byte* first = nullptr;  ///< In block 0.
  std::int64_t block_bytes = 0;
  std::int64_t bytes = 0;  ///< Of one section.
  int count = 1;           ///< One for each KV head, or one for all.
};

template <class Layer>
[[nodiscard]] layer_sections sections_of(const Layer& layer) noexcept {
  constexpr std::int64_t size = sizeof *layer.first.codes;
  const auto* const first = reinterpret_cast<const std::byte*>(layer.first.codes);
  const plane_strides strides = layer.first.strides;
  if (strides.head > strides.token) return {first, strides.block * size, strides.head * size, layer.kv_heads};
  const auto* const end = layer.second.codes + layer.block_size * layer.second.strides.token;
  return {first, strides.block * size, reinterpret_cast<const std::byte*>(end) - first};
}

/// Calls `visit(block, head)` for the blocks that the batch reads. The head is −1 if all are read.
template <class Table>
void for_each_read(const Table& table, array_ref<const batch_row> rows, const batch_lists& lists, int block_size,
                   const auto& visit) {
  const auto visit_range = [&](const batch_row& row, position_range keys, int head, std::int32_t& next_entry) {
    std::int32_t index = greater(find_entry(table, row.table_row, keys.begin, block_size), next_entry);
    for (; index < table.size(row.table_row) && table.entry(row.table_row, index).first_position < keys.end; ++index)
      visit(table.entry(row.table_row, index).block, head);
    next_entry = index;
  };
  const listed_token* token = lists.tokens().begin();
  for (const batch_row& row : rows) {
    const listed_token* const first = token;
    std::int64_t listed_keys = 0;
    for (; token != lists.tokens().end() && token->row == &row; ++token)
      listed_keys += token->room * std::int64_t{lists.of(*token, 0).run_tokens};
    if (row.tokens > 0 && (token - first < row.tokens || listed_keys >= row.length)) {
      std::int32_t next_entry = 0;
      visit_range(row, {0, row.length}, -1, next_entry);
      continue;
    }
    for (const listed_token& each : array_ref(first, token - first)) {
      for (int head = 0; head < lists.heads(); ++head) {
        const key_list list = lists.of(each, head);
        std::int32_t next_entry = 0;
        for (const std::int32_t run : list.runs) {
          const std::int32_t begin = run * list.run_tokens;
          visit_range(row, {begin, begin + lesser(list.run_tokens, row.length - begin)}, lists.heads() > 1 ? head : -1,
                      next_entry);
        }
      }
    }
  }
}

/// Calls `request(first, bytes)` for what the batch reads of the blocks that may be paged out.
template <class Table>
void for_each_paged(const Table& table, const layer_sections& sections, const batch_view& batch,
                    const batch_lists& lists, int block_size, const auto& request) {
  for_each_read(table, batch.rows, lists, block_size, [&](block_id block, int head) {
    if (index_of(block) < batch.paged_from) return;
    const bool is_whole = head < 0 || sections.count == 1;
    request(sections.first + index_of(block) * sections.block_bytes + (is_whole ? 0 : head) * sections.bytes,
            static_cast<std::size_t>(sections.bytes * (is_whole ? sections.count : 1)));
  });
}

/// The threads take the requests in turn, since each costs the system some microseconds.
template <class Table>
void read_ahead(cpu_context& context, const Table& table, const layer_sections& sections, const batch_view& batch,
                int block_size) {
  context.parallel_for(context.threads(), [&](int worker) {
    std::int64_t turn = 0;
    for_each_paged(table, sections, batch, schedule_of(context).lists(), block_size,
                   [&](const std::byte* first, std::size_t bytes) {
                     if (turn++ % context.threads() == worker) page_in(first, bytes);
                   });
  });
}

}  // namespace kvcache::detail::cpu
