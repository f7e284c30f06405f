#pragma once

// Other libraries' block tables, as arrays in device memory for `export_table` to fill. Rows are those of
// the batch. In a layer with a window, a row starts at the first block that its queries see, and its
// length counts from there: masks that are aligned to the row's end then give the same result.
//
// A table has as many rows as its arrays have room for. Those after the batch's are empty: they have no blocks, no
// queries and a length of 0.

#include <cstddef>
#include <cstdint>
#include <span>

namespace kvcache {

struct flashinfer_table {
  std::span<std::int32_t> indptr;         ///< [rows + 1]
  std::span<std::int32_t> indices;        ///< The rows' blocks, end to end.
  std::span<std::int32_t> last_page_len;  ///< [row]: from 1 to the block size, and 0 in an empty row
  std::span<std::int32_t> qo_indptr{};    ///< [rows + 1], or empty: where each row's queries start
  std::span<std::int32_t> kv_len_arr{};   ///< [row], or empty: the lengths, which its call for MLA takes
};

struct flash_attention_table {
  std::span<std::int32_t> block_table;  ///< [row][row_size], padded with 0
  int row_size = 0;
  std::span<std::int32_t> cache_seqlens;   ///< [row], the batch's tokens included
  std::span<std::int32_t> cu_seqlens_q{};  ///< [rows + 1], or empty
  int version = 2;                         ///< 2 needs blocks in multiples of 256 tokens, and 3 does not.
};

struct vllm_table {
  /// All of the engine's pages. vLLM reserves the first, so the cache must have borrowed them from a later one on.
  std::span<const std::byte> pages;
  std::span<std::int32_t> block_table;  ///< [row][row_size], padded with 0
  int row_size = 0;
  std::span<std::int32_t> seq_lens;           ///< [row], the batch's tokens included
  std::span<std::int64_t> slot_mapping{};     ///< [token], or empty; −1 past the batch's last token
  std::span<std::int32_t> query_start_loc{};  ///< [rows + 1], or empty
};

}  // namespace kvcache
