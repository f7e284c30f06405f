#pragma once

// Other libraries' block tables, as arrays in device memory for `export_table` to fill. Row i of a table describes row
// i of the batch. In a layer with a sliding window, a row starts at the first block that its queries see, and its
// length counts from that block. A kernel that aligns its mask to the end of the row then gives the same result as with
// the whole sequence.
//
// The sizes of a table's arrays decide how many rows it has. Rows beyond the batch are empty: they have no blocks, no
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
  std::span<std::int32_t> kv_len_arr{};   ///< [row], or empty: each row's length, for FlashInfer's MLA call
};

struct flash_attention_table {
  std::span<std::int32_t> block_table;  ///< [row][row_size], padded with 0
  int row_size = 0;
  std::span<std::int32_t> cache_seqlens;   ///< [row], the batch's tokens included
  std::span<std::int32_t> cu_seqlens_q{};  ///< [rows + 1], or empty
  int version = 2;                         ///< Version 2 needs a block size that is a multiple of 256.
};

struct vllm_table {
  /// The memory of all of vLLM's pages. vLLM reserves page 0, so the cache's `memory` must start at a later page.
  std::span<const std::byte> pages;
  std::span<std::int32_t> block_table;  ///< [row][row_size], padded with 0
  int row_size = 0;
  std::span<std::int32_t> seq_lens;           ///< [row], the batch's tokens included
  std::span<std::int64_t> slot_mapping{};     ///< [token], or empty; −1 past the batch's last token
  std::span<std::int32_t> query_start_loc{};  ///< [rows + 1], or empty
};

}  // namespace kvcache
