#pragma once

#include <cstdint>
#include <vector>

#include "kvcache/core/ids.hpp"
#include "kvcache/core/visibility.hpp"

namespace kvcache {

/// One sequence's part of a batch: a prefill chunk or a decode step.
struct batch_row {
  std::int32_t table_row = 0;
  std::int32_t first_token = 0;  ///< Where its tokens start in the batch's tensors.
  std::int32_t tokens = 0;
  std::int32_t length = 0;  ///< The sequence's length with these tokens, which are its last.
  token_retention retention{};

  /// The position of the row's token number `token`.
  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr std::int32_t position(std::int32_t token) const noexcept {
    return length - tokens + token;
  }
};

struct block_copy {
  block_id from;
  block_id to;
};

/// New contents for one line of the array of words that holds the block tables.
struct table_edit {
  static constexpr int line_words = 16;

  std::int64_t first_word;
  std::int32_t words[line_words];
};

/// All that must happen to bytes for one step. Make the copies first, in any order: no block is both
/// a source and a target. Then write each token to its slot.
struct step_plan {
  std::vector<block_copy> copies;
  std::vector<table_edit> table_edits;

  std::vector<sequence_id> sequences;  ///< [row], in the order of their first reservation.
  std::vector<batch_row> rows;         ///< [row]

  std::vector<std::int32_t> positions;       ///< [token]
  std::vector<std::int32_t> sink_positions;  ///< [token]
  std::vector<std::int64_t> slots;           ///< [token][group]: block × block_size + offset
};

}  // namespace kvcache
