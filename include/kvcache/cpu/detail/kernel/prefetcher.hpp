#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/cpu/detail/kernel/key_tile.hpp"
#include "kvcache/cpu/detail/simd/x86_intrinsics.hpp"
#include "kvcache/view/plane_view.hpp"
#include "kvcache/view/tensor.hpp"

// A product fetches the next product's operand from memory, a little in each turn of its loop. Blocks are scattered and
// small, so the hardware cannot guess them. Addresses are integers, because they may lie outside any object.

namespace kvcache::detail::cpu {

inline constexpr int line_bytes = 64;

/// It fills the outer caches, which keep more reads in flight than the first. Always inlined, or g++ would drop
/// the call as having no effect.
[[KVCACHE_ALWAYS_INLINE]] inline void fetch([[maybe_unused]] std::uintptr_t address) noexcept {
#if defined(__GNUC__) || defined(__clang__)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 1);  // NOLINT(performance-no-int-to-ptr)
#elif defined(KVCACHE_X86_64)
  _mm_prefetch(reinterpret_cast<const char*>(address), _MM_HINT_T2);
#endif
}

/// At least one line. The usual counts take no loop.
[[KVCACHE_ALWAYS_INLINE]] inline void fetch(std::uintptr_t address, int lines) noexcept {
  fetch(address);
  if (lines > 1) fetch(address + line_bytes);
  for (int line = 2; line < lines; ++line) fetch(address + static_cast<std::uintptr_t>(line) * line_bytes);
}

/// Where one turn fetches: so many bytes into one piece of the tile.
struct fetch_turn {
  std::uint32_t piece;
  std::uint32_t offset;
};

/// A busy memory system drops prefetches, so a product with time to spare repeats each this many turns later.
inline constexpr int retry_lag = 8;

/// Some turns over one tile.
struct fetch_list {
  const std::uintptr_t* starts = nullptr;
  const fetch_turn* next = nullptr;
  const fetch_turn* end = nullptr;
  int lines = 0;  ///< That cover a turn's share.

  [[KVCACHE_ALWAYS_INLINE]] void fetch_at(const fetch_turn& turn, int count) const noexcept {
    fetch(starts[turn.piece] + turn.offset, count);
  }
  template <int Rows>
  [[KVCACHE_ALWAYS_INLINE]] void take(const fetch_turn* turn, int count) const noexcept {
    if constexpr (Rows == 1) fetch_at(turn[-retry_lag], count);
    fetch_at(*turn, count);
  }
  /// For a list whose turns are of two lines: takes `Count` of them, if so many are left. Returns the next.
  template <int Count>
  [[nodiscard, KVCACHE_ALWAYS_INLINE]] const fetch_turn* take_pairs(const fetch_turn* turn) const noexcept {
    if (turn + Count > end) return turn;
    fetch_pairs<Count>(turn);
    return turn + Count;
  }
  template <int Count>
  [[KVCACHE_ALWAYS_INLINE]] void fetch_pairs(const fetch_turn* turn) const noexcept {
    fetch_at(*turn, 2);
    if constexpr (Count > 1) fetch_pairs<Count - 1>(turn + 1);
  }
  [[KVCACHE_ALWAYS_INLINE]] void fetch_some(int count) noexcept {
    for (; count > 0 && next < end; --count) fetch_at(*next++, lines);
  }
  /// Takes away the first of so many equal parts.
  [[nodiscard]] fetch_list split_off(int parts) noexcept {
    const fetch_turn* const first = std::exchange(next, next + static_cast<int>(end - next) / parts);
    return {starts, first, next, lines};
  }
};

/// Every line of an array.
template <class T>
[[KVCACHE_ALWAYS_INLINE]] inline void fetch_all(const T* first, int count) noexcept {
  const auto begin = reinterpret_cast<std::uintptr_t>(first);
  const std::uintptr_t end = begin + static_cast<std::size_t>(count) * sizeof(T);
  for (std::uintptr_t line = begin - begin % line_bytes; line < end; line += line_bytes) fetch(line);
}

/// Elements of an engine's tensor, which may be past its end.
[[KVCACHE_ALWAYS_INLINE]] inline void fetch_elements(const shaped_tensor<const void>& tensor, std::int64_t first,
                                                     int count) noexcept {
  const int size = tensor.type == element_type::f32 ? 4 : 2;
  fetch(reinterpret_cast<std::uintptr_t>(tensor.data) + static_cast<std::uintptr_t>(first * size),
        count * size / line_bytes + 1);
}

/// vLLM follows each token's key with its value. Every other row is slow to fetch, so there the first half of a
/// piece's bytes stands for the keys, and the second for the values.
enum class row_order : std::uint8_t { apart, before_values, after_keys };

template <class Layer>
[[nodiscard]] bool has_alternating_rows([[maybe_unused]] const Layer& layer) noexcept {
  if constexpr (std::is_same_v<decltype(layer.first), decltype(layer.second)> && !Layer::storage::is_latent) {
    const std::int64_t row_size = layer.first.packs();
    return layer.first.strides.token == 2 * row_size && layer.second.codes == layer.first.codes + row_size;
  }
  return false;
}

/// Whether a token's heads lie side by side, so that one head's rows are far apart.
template <class Format>
[[nodiscard]] bool is_token_major(const plane_view<Format>& plane) noexcept {
  return plane.strides.channel == 1 && plane.strides.head == std::int64_t{plane.packs()} * packing<Format>::pack_size &&
         plane.strides.token > plane.strides.head;
}

/// The most adjacent tokens that a piece of a tile can stand for. 0 with a table of cells, where each tile has its own.
template <class Layer>
[[nodiscard]] int run_tokens(const Layer& layer) noexcept {
  return lists_cells<decltype(layer.table)> ? 0 : lesser(layer.block_size & -layer.block_size, tile_tokens);
}

/// Spreads a tile of one plane over the turns of a product, which has one for each channel of its own plane. Working
/// that out beforehand leaves the product's loop with no branch for it, whatever the layout.
template <class Format>
class prefetcher {
 public:
  /// `buffer` has room for the `retry_lag`, twice the turns, and one for each token of a tile.
  prefetcher(const plane_view<Format>& plane, row_order order, int run_tokens, int turns, fetch_turn* buffer) noexcept
      : plane_(plane),
        row_size_(std::int64_t{plane.packs()} * packing<Format>::pack_size),
        // A block of transposed keys has no rows, but as many bytes.
        token_size_(plane.strides.token < row_size_ ? row_size_ : plane.strides.token),
        order_(order),
        has_cells_(run_tokens == 0),
        piece_tokens_(has_cells_ ? subtile_tokens : run_tokens),
        pieces_(tile_tokens / piece_tokens_),
        product_turns_(turns),
        turns_(buffer + retry_lag) {
    std::fill_n(buffer, retry_lag, fetch_turn{});
  }
  prefetcher(const prefetcher&) = delete;
  prefetcher& operator=(const prefetcher&) = delete;
  ~prefetcher() = default;

  [[nodiscard]] fetch_turn* buffer_end() const noexcept {
    return turns_ + 2 * std::int64_t{product_turns_} + tile_tokens;
  }

  /// From now on, rows of this many adjacent heads are fetched whole, and the tile in as many shares.
  void join_heads(int heads) noexcept {
    if (std::exchange(heads_, heads) != heads) list_turns();
  }

  /// At one share of the joined heads that start at `head`. Valid until the next call.
  [[nodiscard, KVCACHE_ALWAYS_INLINE]] const fetch_list& aim(int head, int share, const key_tile& tile) noexcept {
    return has_cells_ ? aim_at_cells(head, share, tile) : aim_at_blocks(head, share, tile);
  }

 private:
  static constexpr std::int64_t code_bytes = sizeof(typename packing<Format>::stored);

  [[nodiscard, KVCACHE_ALWAYS_INLINE]] const fetch_list& aim_at_blocks(int head, int share,
                                                                       const key_tile& tile) noexcept {
    std::int64_t shift = order_ == row_order::after_keys ? (piece_tokens_ - 1) * row_size_ : 0;
    if (share != 0) shift += share * piece_tokens_ / heads_ * token_size_ + share * piece_tokens_ % heads_ * row_size_;
    const int step = greater(1, piece_tokens_ / subtile_tokens);
    for (int index = 0; index < pieces_; ++index) {
      const tile_piece& piece = tile.pieces()[lesser(index * step, tile.piece_count - 1)];
      const int offset = piece.offset & -piece_tokens_;
      const std::uintptr_t start = address_of(piece.block, head, offset * token_size_ + shift);
      starts_[index] = start;
      if (start % line_bytes != 0) fetch(start + static_cast<std::size_t>(piece_tokens_ * row_size_ * code_bytes) - 1);
      if constexpr (scaled_format<Format> || staged_format<Format>) {
        const std::int64_t first = plane_.scale_strides.at(piece.block, head + share, offset);
        fetch_all(plane_.scales + first, staged_format<Format> ? plane_.width : piece_tokens_);
        if constexpr (staged_format<Format>) fetch_all(plane_.centres + first, plane_.width);
      }
    }
    return list_;
  }

  [[KVCACHE_NOINLINE]] void list_turns() noexcept {
    const int turns = product_turns_;
    const std::int64_t run_bytes = heads_ * row_size_ * code_bytes;
    const std::int64_t gap = order_ == row_order::apart ? token_size_ * code_bytes - run_bytes : 0;
    const std::int64_t turn_bytes = ceil_div(tile_tokens * row_size_ * code_bytes, turns);
    list_ = {starts_, turns_, turns_ + turns, static_cast<int>(ceil_div(turn_bytes, line_bytes))};
    if (has_cells_ && piece_tokens_ == 1) return list_turns_by_cell(run_bytes, turn_bytes);
    std::int64_t offset = 0;
    std::int64_t run_end = run_bytes;
    for (int turn = 0; turn < turns; offset += turn_bytes) {
      for (; offset >= run_end; run_end += gap + run_bytes) offset += gap;
      for (int piece = 0; piece < pieces_ && turn < turns; ++piece)
        turns_[turn++] = {static_cast<std::uint32_t>(piece), static_cast<std::uint32_t>(offset)};
    }
  }

  /// Each share takes some of the tile's tokens, and their joined rows whole. Those may start anywhere in a line, so
  /// this can list more turns than the product has.
  void list_turns_by_cell(std::int64_t run_bytes, std::int64_t turn_bytes) noexcept {
    const std::int64_t span = run_bytes + (token_size_ * code_bytes % line_bytes == 0 ? 0 : line_bytes - 1);
    fetch_turn* turn = turns_;
    for (std::int64_t offset = 0; offset < span; offset += turn_bytes) {
      for (int token = 0; token < ceil_div(tile_tokens, heads_) && turn < buffer_end(); ++token)
        *turn++ = {static_cast<std::uint32_t>(token), static_cast<std::uint32_t>(offset)};
    }
    list_.end = turn;
    for (; turn < turns_ + product_turns_; ++turn) *turn = {};
  }

  /// Cells are fetched as whole subtiles if they can be, and else one by one.
  [[KVCACHE_NOINLINE]] const fetch_list& aim_at_cells(int head, int share, const key_tile& tile) noexcept {
    const int piece_tokens = tile.piece_count > tile_subtiles ? 1 : subtile_tokens;
    if (std::exchange(piece_tokens_, piece_tokens) != piece_tokens) list_turns();
    if (piece_tokens != 1) return aim_at_blocks(head, share, tile);
    if (share == 0) {
      for (const tile_piece& piece : tile.pieces()) {
        for (int token = 0; token < piece.tokens; ++token)
          starts_[piece.column + token] = address_of(piece.block, head, token * token_size_);
      }
    }
    const int tokens = ceil_div(tile_tokens, heads_);
    list_.starts = starts_ + lesser(share * tokens, tile_tokens - tokens);
    return list_;
  }

  [[nodiscard]] std::uintptr_t address_of(block_id block, int head, std::int64_t codes) const noexcept {
    return reinterpret_cast<std::uintptr_t>(plane_.codes + plane_.strides.at(block, head, 0)) +
           static_cast<std::uintptr_t>(codes * code_bytes);
  }

  const plane_view<Format>& plane_;
  std::int64_t row_size_;
  std::int64_t token_size_;
  row_order order_;
  bool has_cells_;
  int piece_tokens_;  // here a piece is all that a tile has of one block
  int pieces_;        // of a full tile
  int heads_ = 0;
  int product_turns_;
  fetch_turn* turns_;
  fetch_list list_;
  std::uintptr_t starts_[tile_tokens]{};
};

}  // namespace kvcache::detail::cpu
