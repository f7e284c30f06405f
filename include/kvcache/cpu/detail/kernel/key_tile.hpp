#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "kvcache/core/array_ref.hpp"
#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/step_plan.hpp"
#include "kvcache/table/foreign_tables.hpp"
#include "kvcache/table/table_view.hpp"

namespace kvcache::detail::cpu {

// Keys are read a *tile* of 64 at a time, and softmaxes are merged a *segment* of 512 keys at a time. Both start at
// fixed positions, so the order of a query's arithmetic is the same whatever its batch, chunk, block size or number of
// threads, and so is every bit of its result. A key's place in its tile is its *column*.
//
// A *subtile* is 16 adjacent codes, which one `load_subtile` converts to floats: one channel of 16 keys, or 16 channels
// of one value. A tile's columns are cut into four runs of 16 to match, and those are called subtiles too.
inline constexpr int subtile_tokens = 16;
inline constexpr int tile_subtiles = 4;
inline constexpr int tile_tokens = subtile_tokens * tile_subtiles;
inline constexpr int segment_tokens = 512;

/// A run of tokens within one block and one subtile.
struct tile_piece {
  block_id block;
  int offset;  ///< In the block.
  int column;  ///< In the tile.
  int tokens;
  std::int32_t position;
};

/// How much of their order in the table a tile's keys have kept.
enum class tile_order : std::uint8_t {
  whole,
  subtiles,   ///< Each subtile is 16 adjacent keys from anywhere, and the first's position is a multiple of 16.
  scattered,  ///< Any key may be in any column.
};

/// Where the keys of one tile are stored.
struct key_tile {
  std::int32_t first_position = 0;
  std::uint64_t present = 0;  ///< A bit for each column that a piece covers.
  bool is_in_fours = true;    ///< Every piece has a multiple of 4 tokens.
  bool is_masked = false;     ///< The call's mask is nonzero somewhere in the tile.
  tile_order order = tile_order::whole;
  int piece_count = 0;
  std::array<tile_piece, tile_tokens> piece_list;

  [[nodiscard]] bool empty() const noexcept { return piece_count == 0; }
  [[nodiscard]] array_ref<const tile_piece> pieces() const noexcept { return {piece_list.data(), piece_count}; }

  [[nodiscard]] bool is_scattered() const noexcept { return order == tile_order::scattered; }

  void clear() noexcept {
    piece_count = 0;
    present = 0;
    is_in_fours = true;
  }

  void add(const tile_piece& piece) noexcept {
    piece_list[static_cast<std::size_t>(piece_count++)] = piece;
    present |= ((std::uint64_t{1} << piece.tokens) - 1) << piece.column;
    is_in_fours = is_in_fours && piece.tokens % 4 == 0;
  }

  /// Keeps only the columns that have a bit in `wanted`.
  void keep(std::uint64_t wanted) noexcept {
    if ((present & ~wanted) == 0) return;
    if ((present & wanted) == 0) return clear();
    const key_tile whole = *this;
    clear();
    for (const tile_piece& piece : whole.pieces()) {
      const std::uint64_t kept = wanted >> piece.column & ((std::uint64_t{1} << piece.tokens) - 1);
      for (int first = std::countr_zero(kept); first < piece.tokens; first += std::countr_zero(kept >> first)) {
        const int tokens = std::countr_one(kept >> first);
        add({piece.block, piece.offset + first, piece.column + first, tokens, piece.position + first});
        first += tokens;
      }
    }
  }

  [[nodiscard]] bool is_inside(position_range range) const noexcept {
    return range.begin <= first_position && first_position + tile_tokens <= range.end;
  }

  /// A bit for each column whose position is in `range`.
  [[nodiscard]] std::uint64_t columns(position_range range) const noexcept {
    const position_range inside = intersect(range, {first_position, first_position + tile_tokens});
    if (inside.empty()) return 0;
    return (~std::uint64_t{0} >> (tile_tokens - (inside.end - inside.begin))) << (inside.begin - first_position);
  }
};

/// The index of the table entry that holds `key`, which is a position, or a key number if the row has holes.
template <table_view Table>
[[nodiscard]] std::int32_t entry_of(const Table& table, const batch_row& row, std::int32_t key,
                                    int block_size) noexcept {
  return row.has_holes ? key / block_size : find_entry(table, row.table_row, key, block_size);
}

/// Cuts the tokens that a table row holds within a range into tiles. In a row with holes, the range and
/// the tiles' places are key numbers.
template <table_view Table>
class tile_walker {
 public:
  tile_walker(const Table& table, const batch_row& row, int block_size, position_range range) noexcept
      : table_(table),
        row_(row.table_row),
        has_holes_(row.has_holes),
        block_size_(block_size),
        rest_(range),
        index_(entry_of(table, row, range.begin, block_size)),
        size_(table.size(row_)) {}

  /// Fills `tile` with the next tile, or leaves it empty once the range is done.
  void next(key_tile& tile) noexcept {
    tile.clear();
    while (index_ < size_) {
      const table_entry entry = table_.entry(row_, index_);
      const std::int32_t block_begin = has_holes_ ? index_ * block_size_ : entry.first_position;
      const std::int32_t block_end = block_begin + block_size_;
      const std::int32_t begin = greater(rest_.begin, block_begin);
      if (tile.empty()) tile.first_position = begin - begin % tile_tokens;
      if (begin >= rest_.end || begin >= tile.first_position + tile_tokens) return;

      const std::int32_t end = lesser(lesser(rest_.end, block_end), begin - begin % subtile_tokens + subtile_tokens);
      tile.add({.block = entry.block,
                .offset = begin - block_begin,
                .column = begin - tile.first_position,
                .tokens = end - begin,
                .position = entry.first_position + begin - block_begin});
      rest_.begin = end;
      if (end == block_end) ++index_;
    }
  }

 private:
  Table table_;
  std::int32_t row_;
  bool has_holes_;
  int block_size_;
  position_range rest_;
  std::int32_t index_;
  std::int32_t size_;
};

/// The walker for a table of cells. A run of adjacent cells makes one piece, whose `block` is the run's first cell.
template <>
class tile_walker<cell_table_view> {
 public:
  tile_walker(const cell_table_view& table, const batch_row& row, int /*block_size*/, position_range range) noexcept
      : cells_(table.cells_of(row.table_row)), rest_(range) {}

  void next(key_tile& tile) noexcept {
    tile.clear();
    while (tile.empty() && !rest_.empty()) {
      tile.first_position = rest_.begin - rest_.begin % tile_tokens;
      const std::int32_t tile_end = lesser(rest_.end, tile.first_position + tile_tokens);
      while (rest_.begin < tile_end) {
        const std::int32_t end = lesser(tile_end, rest_.begin - rest_.begin % subtile_tokens + subtile_tokens);
        add_subtile(tile, rest_.begin, end);
        rest_.begin = end;
      }
    }
  }

 private:
  /// Whether 16 cells are consecutive. The loop has no branch, so that compilers vectorize it.
  [[nodiscard]] static bool is_one_run(const std::int32_t* cells) noexcept {
    std::uint32_t breaks = 0;
    for (std::uint32_t i = 0; i < subtile_tokens; ++i)
      breaks |= static_cast<std::uint32_t>(cells[i]) - i - static_cast<std::uint32_t>(cells[0]);
    return breaks == 0 && cells[0] >= 0;
  }

  void add_subtile(key_tile& tile, std::int32_t begin, std::int32_t end) const noexcept {
    const bool is_whole = end - begin == subtile_tokens && is_one_run(cells_ + begin);
    for (int tokens = 0; begin < end; begin += tokens) {
      const std::int32_t cell = cells_[begin];
      tokens = is_whole ? subtile_tokens : 1;
      if (cell < 0) continue;
      while (begin + tokens < end && cells_[begin + tokens] == std::int64_t{cell} + tokens) ++tokens;
      tile.add({block_id{cell}, 0, begin - tile.first_position, tokens, begin});
    }
  }

  const std::int32_t* cells_;
  position_range rest_;
};

}  // namespace kvcache::detail::cpu
