#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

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
  const auto start = [&](const tile_piece& piece) {
    return plane.row(piece.block, head, piece.offset - piece.column % strip_tokens);
  };
  key_strips<typename Format::code> keys{.strip = {}, .channel_stride = plane.strides.channel};
  std::fill_n(keys.strip, tile_strips, start(tile.pieces()[0]));
  for (const tile_piece& piece : tile.pieces()) keys.strip[piece.column / strip_tokens] = start(piece);
  return keys;
}

alignas(64) inline constexpr std::array<float, tile_tokens> unit_scales = [] {
  std::array<float, tile_tokens> ones{};
  ones.fill(1);
  return ones;
}();

/// Each column's scale: all 1, or in `buffer`, with 0 where a column has no token.
template <class Format>
[[nodiscard]] const float* scales_of(const plane_view<Format>& plane, int head, const key_tile& tile,
                                     float* buffer) noexcept {
  if (!scaled_format<Format>) return unit_scales.data();
  if (~tile.present != 0) std::fill_n(buffer, tile_tokens, 0.0F);
  for (const tile_piece& piece : tile.pieces()) {
    const float* stored = plane.scales + plane.scale_strides.at(piece.block, head, piece.offset);
    if (piece.tokens == strip_tokens && plane.scale_strides.token == 1) {
      std::memcpy(buffer + piece.column, stored, strip_tokens * sizeof(float));
    } else {
      for (int token = 0; token < piece.tokens; ++token)
        buffer[piece.column + token] = stored[token * plane.scale_strides.token];
    }
  }
  return buffer;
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
    const bool is_dense = (strides.token == 1 && strides.channel == strip_tokens) ||
                          (strides.channel == 1 && strides.token == plane.width);
    if (tile.empty() || !is_dense) return;
    for (int strip = 0; strip < tile_strips; ++strip) {
      const tile_piece& piece = tile.pieces()[std::min(strip, tile.piece_count - 1)];
      if constexpr (scaled_format<Format>)
        fetch(reinterpret_cast<std::uintptr_t>(plane.scales + plane.scale_strides.at(piece.block, head, piece.offset)));
      start_[strip] = reinterpret_cast<std::uintptr_t>(plane.row(piece.block, head, piece.offset));
    }
    step_ = static_cast<std::size_t>(ceil_div(strip_tokens * plane.width * int{sizeof(typename Format::code)}, turns));
  }

  [[gnu::always_inline]] void turn() noexcept {
#pragma GCC unroll 4
    for (const std::uintptr_t start : start_) fetch(start + offset_);
    offset_ += step_;
  }

 private:
  /// An integer, because the address may lie outside any object.
  [[gnu::always_inline]] static void fetch([[maybe_unused]] std::uintptr_t address) noexcept {
#if defined(__GNUC__)
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 1);  // NOLINT(performance-no-int-to-ptr)
#endif
  }

  std::uintptr_t start_[tile_strips]{};
  std::size_t offset_ = 0;
  std::size_t step_ = 0;
};

/// For an operand that has been staged.
struct no_prefetch {
  static void turn() noexcept {}
};

}  // namespace kvcache::detail::cpu
