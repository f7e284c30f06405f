#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kvcache/cpu/kernel/key_tile.hpp"
#include "kvcache/view/plane_view.hpp"

// A product fetches the next product's operand from memory, a little in each turn of its loop. Blocks are scattered and
// small, so the hardware cannot guess them. Addresses are integers, because they may lie outside any object.

namespace kvcache::detail::cpu {

inline constexpr int line_bytes = 64;

/// It fills the outer caches, which keep more reads in flight than the first. Always inlined, or g++ would drop
/// the call as having no effect.
[[gnu::always_inline]] inline void fetch([[maybe_unused]] std::uintptr_t address) noexcept {
#if defined(__GNUC__)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 1);  // NOLINT(performance-no-int-to-ptr)
#endif
}

/// At least one line. The usual counts take no loop.
[[gnu::always_inline]] inline void fetch(std::uintptr_t address, int lines) noexcept {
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

  [[gnu::always_inline]] void fetch_at(const fetch_turn& turn, int count) const noexcept {
    fetch(starts[turn.piece] + turn.offset, count);
  }
  template <int Rows>
  [[gnu::always_inline]] void take(const fetch_turn* turn, int count) const noexcept {
    if constexpr (Rows == 1) fetch_at(turn[-retry_lag], count);
    fetch_at(*turn, count);
  }
  [[gnu::always_inline]] void fetch_some(int count) noexcept {
    for (; count > 0 && next < end; --count) fetch_at(*next++, lines);
  }
};

template <class Format>
[[gnu::always_inline]] inline void fetch_scales([[maybe_unused]] const plane_view<Format>& plane,
                                                [[maybe_unused]] const tile_piece& piece,
                                                [[maybe_unused]] int head) noexcept {
  if constexpr (scaled_format<Format> || staged_format<Format>) {
    if (staged_format<Format> && piece.offset != 0) return;
    const std::int64_t first = plane.scale_strides.at(piece.block, head, piece.offset);
    const int last = (staged_format<Format> ? plane.width : piece.tokens) - 1;
    constexpr int step = line_bytes / sizeof(*plane.scales);
    for (int i = 0; i < last + step; i += step) {
      fetch(reinterpret_cast<std::uintptr_t>(plane.scales + first + std::min(i, last)));
      if constexpr (staged_format<Format>)
        fetch(reinterpret_cast<std::uintptr_t>(plane.centres + first + std::min(i, last)));
    }
  }
}

/// vLLM follows each token's key with its value. Every other row is slow to fetch, so there the first half of a
/// piece's bytes stands for the keys, and the second for the values.
enum class row_order : std::uint8_t { apart, before_values, after_keys };

template <class Layer>
[[nodiscard]] bool has_alternating_rows([[maybe_unused]] const Layer& layer) noexcept {
  if constexpr (std::is_same_v<decltype(layer.first), decltype(layer.second)> && !Layer::storage::is_latent) {
    const std::int64_t row_size = layer.first.units();
    return layer.first.strides.token == 2 * row_size && layer.second.codes == layer.first.codes + row_size;
  }
  return false;
}

/// Spreads a tile of one plane over the turns of a product, which has one for each channel of its own plane. Working
/// that out beforehand leaves the product's loop with no branch for it, whatever the layout.
template <class Format>
class prefetcher {
 public:
  /// `buffer` has room for the turns and the `retry_lag`.
  [[gnu::noinline]] prefetcher(const plane_view<Format>& plane, row_order order, int block_size, int turns,
                               fetch_turn* buffer) noexcept
      : plane_(plane),
        row_size_(std::int64_t{plane.units()} * packing<Format>::unit_size),
        // The pieces of a block of transposed keys are interleaved, so each takes its share of the block.
        token_size_(plane.strides.token == 1 ? row_size_ : plane.strides.token),
        skipped_size_(order == row_order::after_keys ? row_size_ : 0),
        pieces_(tile_tokens / std::min(block_size & -block_size, strip_tokens)),
        list_{starts_, buffer + retry_lag, buffer + retry_lag + turns, 0} {
    buffer = std::fill_n(buffer, retry_lag, fetch_turn{});
    const std::int64_t row_bytes = row_size_ * code_bytes;
    const std::int64_t gap = order == row_order::apart ? token_size_ * code_bytes - row_bytes : 0;
    const std::int64_t share = ceil_div(tile_tokens * row_bytes, turns);
    list_.lines = static_cast<int>(ceil_div(share, line_bytes));
    std::int64_t offset = 0;
    std::int64_t row_end = row_bytes;
    for (int turn = 0; turn < turns; offset += share) {
      for (; offset >= row_end; row_end += gap + row_bytes) offset += gap;
      for (int piece = 0; piece < pieces_ && turn < turns; ++piece)
        buffer[turn++] = {static_cast<std::uint32_t>(piece), static_cast<std::uint32_t>(offset)};
    }
  }
  prefetcher(const prefetcher&) = delete;
  prefetcher& operator=(const prefetcher&) = delete;
  ~prefetcher() = default;

  /// Valid until the next call.
  [[nodiscard, gnu::noinline]] fetch_list aim(int head, const key_tile& tile) noexcept {
    for (int index = 0; index < pieces_; ++index) {
      const tile_piece& piece = tile.pieces()[std::min(index, tile.piece_count - 1)];
      const auto* first =
          plane_.row(piece.block, head, 0) + piece.offset * token_size_ + (piece.tokens - 1) * skipped_size_;
      starts_[index] = reinterpret_cast<std::uintptr_t>(first);
      fetch_scales(plane_, piece, head);
      if (starts_[index] % line_bytes != 0)
        fetch(starts_[index] + static_cast<std::size_t>(piece.tokens * row_size_ * code_bytes) - 1);
    }
    return list_;
  }

 private:
  static constexpr std::int64_t code_bytes = sizeof(typename packing<Format>::stored);

  const plane_view<Format>& plane_;
  std::int64_t row_size_;
  std::int64_t token_size_;
  std::int64_t skipped_size_;  // for each token but one, to reach the second half
  int pieces_;                 // of a full tile
  fetch_list list_;
  std::uintptr_t starts_[tile_tokens]{};
};

}  // namespace kvcache::detail::cpu
