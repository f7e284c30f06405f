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

/// A run of one of a batch's arrays, which belongs to the last `count` tokens of a row.
struct row_span {
  std::int32_t first = 0;
  std::int32_t count = 0;
};

/// The most drafts in one tree. A draft's ancestors are the bits of one word.
inline constexpr int max_tree_drafts = 64;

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
  /// In `state_blocks`: the states after the row's last tokens. Only drafts make them more than one. The last begins as
  /// the state before the row, and the engine updates it in place.
  row_span states{};
  row_span tree{};  ///< In `ancestors`, if the row ends in a tree of drafts.
  /// The queries at this cache position and later read selectively.
  std::int32_t selective_from = INT32_MAX;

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

/// The path that was accepted from a tree of drafts: draft `drafts[i]` moves to the cache position `first + i`.
struct draft_path {
  std::int32_t table_row = 0;
  std::int32_t first = 0;  ///< The cache position of the tree's first draft.
  std::int32_t count = 0;
  std::uint8_t drafts[max_tree_drafts]{};  ///< They increase.
};

/// New contents for one line of the array of words that holds the block tables.
struct table_edit {
  static constexpr int line_words = 16;

  std::int64_t first_word;
  std::int32_t words[line_words];
};

/// All that must happen to bytes for one step. Make the copies first, in any order: no block is both
/// a source and a target. Then fill `zeroed_blocks` with zeros, and write each token to its slot.
struct step_plan {
  std::vector<block_copy> copies;
  std::vector<table_edit> table_edits;

  std::vector<sequence_id> sequences;  ///< [row], in the order of their first reservation.
  std::vector<batch_row> rows;         ///< [row]

  std::vector<std::int32_t> positions;       ///< [token]: cache positions, but by depth in a tree of drafts
  std::vector<std::int32_t> sink_positions;  ///< [token]
  std::vector<std::int64_t> slots;           ///< [token][group]: block × block_size + offset

  /// The size of `block_mass` that the rows ask for, which is 0 unless a budget watches attention.
  std::int32_t masses = 0;
  int mass_groups = 0;  ///< As in the batch.
  /// [row][mass group][entry of the row's span]: the entry's first position, or INT32_MAX if there is none.
  std::vector<std::int32_t> mass_positions;

  // The rest are empty unless the model or a row has a use for them.
  int state_parts = 0;
  std::vector<block_id> state_blocks{};   ///< [state][part]
  std::vector<block_id> zeroed_blocks{};  ///< The states of sequences that begin.
  /// [row]: the length at which the sequence's next step must end for a checkpoint to be saved, or 0.
  std::vector<std::int32_t> checkpoints{};

  std::vector<std::uint64_t> ancestors{};      ///< [draft]: bit j is set if draft j of its tree is it, or an ancestor
  std::vector<std::int32_t> mask_positions{};  ///< [token]: as in `attend_options`
  /// [row]: the row's tokens, with the table row and the length of its encoder's keys. Without any, it has no tokens.
  std::vector<batch_row> encoder_rows{};

  /// With slow memory: `masses` is the size of the batch's `block_reads` instead, which `observe` then takes.
  bool counts_reads = false;
};

}  // namespace kvcache
