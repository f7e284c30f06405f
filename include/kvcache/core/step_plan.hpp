#pragma once

#include <cstdint>
#include <vector>

#include "kvcache/core/ids.hpp"
#include "kvcache/core/visibility.hpp"

namespace kvcache {

/// The part of a batch's `block_mass` that one row fills: [token][table entry], for the row's last `tokens`
/// tokens and its first `entries` entries.
struct mass_span {
  std::int32_t first = 0;
  std::int32_t tokens = 0;  ///< 0 reports nothing.
  std::int32_t entries = 0;
};

/// One sequence's part of a batch: a prefill chunk or a decode step.
///
/// A token has three positions, which are equal in plain text. Its *cache position* says where it is stored. Its
/// *rotary position* is the engine's affair, and no kernel reads it. Its *mask position* is the last cache position
/// that it sees: see `attend_options::mask_positions`.
struct batch_row {
  std::int32_t table_row = 0;
  std::int32_t first_token = 0;  ///< Where its tokens start in the batch's tensors.
  std::int32_t tokens = 0;
  std::int32_t length = 0;  ///< The sequence's length with these tokens, which are its last.
  token_retention retention{};
  bool has_holes = false;  ///< A budget has dropped blocks, so one that is missing is skipped and no error.
  mass_span mass{};

  /// Where the row's token number `token` is in its sequence's block table.
  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr std::int32_t cache_position(std::int32_t token) const noexcept {
    return length - tokens + token;
  }
  /// Its older name.
  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr std::int32_t position(std::int32_t token) const noexcept {
    return cache_position(token);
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

  std::vector<std::int32_t> positions;       ///< [token]: cache positions, and for plain text the rotary ones
  std::vector<std::int32_t> sink_positions;  ///< [token]
  std::vector<std::int64_t> slots;           ///< [token][group]: block × block_size + offset

  /// The size of `block_mass` that the rows ask for, which is 0 unless a budget watches attention.
  std::int32_t masses = 0;
  int mass_groups = 0;  ///< As in the batch.
  /// [row][mass group][entry of the row's span]: the entry's first position, or INT32_MAX if there is none.
  std::vector<std::int32_t> mass_positions;
};

}  // namespace kvcache
