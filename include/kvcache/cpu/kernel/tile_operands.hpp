#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "kvcache/cpu/kernel/key_tile.hpp"
#include "kvcache/view/plane_view.hpp"

// Where a tile's codes and scales are, in the forms that the matrix products take.

namespace kvcache::detail::cpu {

/// For codes that an instruction set has no load for.
template <std::size_t Count, class Code>
[[nodiscard]] std::array<float, Count> decode(const Code* codes) noexcept {
  std::array<float, Count> values{};
  for (std::size_t i = 0; i < Count; ++i) values[i] = static_cast<float>(codes[i]);
  return values;
}

/// Keys as [strip][channel][token]. A strip with no token repeats another, and is masked later.
template <class Code>
struct key_strips {
  const Code* strip[tile_strips];
  std::int64_t channel_stride;
};

/// Values as [piece][token][channel]. Only the pieces are read, since 0 × a stale NaN is not 0.
template <class Code>
struct value_pieces {
  array_ref<const tile_piece> pieces;
  const Code* first_row[tile_tokens];
  std::int64_t token_stride;
};

template <class Format>
[[nodiscard]] bool has_key_strips(const plane_view<Format>& plane, int block_size) noexcept {
  return plane.strides.token == 1 && block_size % strip_tokens == 0;
}

template <class Format>
[[nodiscard]] auto strips_of(const plane_view<Format>& plane, int head, const key_tile& tile) noexcept {
  const auto start = [&](const tile_piece& piece) { return plane.row(piece.block, head, piece.offset - piece.column % strip_tokens); };
  key_strips<typename Format::code> keys{.strip = {}, .channel_stride = plane.strides.channel};
  std::fill_n(keys.strip, tile_strips, start(tile.pieces()[0]));
  for (const tile_piece& piece : tile.pieces()) keys.strip[piece.column / strip_tokens] = start(piece);
  return keys;
}

/// Each column's scale, and 0 where it has no token.
template <class Format>
void read_scales(const plane_view<Format>& plane, int head, const key_tile& tile, float* scales) noexcept {
  std::fill_n(scales, tile_tokens, scaled_format<Format> ? 0.0F : 1.0F);
  if constexpr (scaled_format<Format>) {
    for (const tile_piece& piece : tile.pieces()) {
      const float* stored = plane.scales + plane.scale_strides.at(piece.block, head, piece.offset);
      for (int token = 0; token < piece.tokens; ++token) scales[piece.column + token] = stored[token * plane.scale_strides.token];
    }
  }
}

/// Fetches the next operand from memory, a little in each turn of the product that reads this one.
/// Blocks are scattered and small, so the hardware cannot guess them. It fills the outer caches, which
/// keep more reads in flight than the first.
class prefetcher {
 public:
  prefetcher() = default;

  /// Spreads a plane's part of `tile` over `turns`, if each of its strips is one run of memory.
  template <class Format>
  prefetcher(const plane_view<Format>& plane, int head, const key_tile& tile, int turns) noexcept {
    const plane_strides& strides = plane.strides;
    const bool is_dense = (strides.token == 1 && strides.channel == strip_tokens) || (strides.channel == 1 && strides.token == plane.width);
    if (tile.empty() || !is_dense) return;
    for (int strip = 0; strip < tile_strips; ++strip) {
      const tile_piece& piece = tile.pieces()[std::min(strip, tile.piece_count - 1)];
      start_[strip] = reinterpret_cast<std::uintptr_t>(plane.row(piece.block, head, piece.offset));
    }
    step_ = static_cast<std::size_t>(ceil_div(strip_tokens * plane.width * int{sizeof(typename Format::code)}, turns));
  }

  [[gnu::always_inline]] void turn() noexcept {
#if defined(__GNUC__)
#pragma GCC unroll 4
    for (const std::uintptr_t start : start_) __builtin_prefetch(reinterpret_cast<const void*>(start + offset_), 0, 1);
#endif
    offset_ += step_;
  }

 private:
  std::uintptr_t start_[tile_strips]{};
  std::size_t offset_ = 0;
  std::size_t step_ = 0;
};

/// For an operand that has been staged.
struct no_prefetch {
  static void turn() noexcept {}
};

}  // namespace kvcache::detail::cpu
