#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kvcache/cpu/kernel/fields.hpp"
#include "kvcache/cpu/kernel/key_tile.hpp"
#include "kvcache/view/layer_view.hpp"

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
  return element_format<Format> && plane.strides.token == 1 && plane.strides.channel >= strip_tokens &&
         block_size % strip_tokens == 0;
}

template <class Format, int Field>
[[nodiscard]] auto strips_of(plane_field<Format, Field> field, int head, const key_tile& tile) noexcept {
  const auto start = [&](const tile_piece& piece) {
    return field.row(piece.block, head, piece.offset - piece.column % strip_tokens);
  };
  key_strips<typename plane_field<Format, Field>::code> keys{.strip = {},
                                                             .channel_stride = field.plane.strides.channel};
  std::fill_n(keys.strip, tile_strips, start(tile.pieces()[0]));
  for (const tile_piece& piece : tile.pieces()) keys.strip[piece.column / strip_tokens] = start(piece);
  return keys;
}

alignas(64) inline constexpr std::array<float, tile_tokens> unit_scales = [] {
  std::array<float, tile_tokens> ones{};
  ones.fill(1);
  return ones;
}();

/// The steps and centres of staged keys, as floats: [strip][channel].
template <class Format>
struct strip_ranges {
  const float* steps[tile_strips];
  const float* centres[tile_strips];
};

/// The same tokens as `tile`, in the blocks where their keys are staged.
template <class Layer>
void find_staged(const Layer& layer, std::int32_t table_row, const key_tile& tile, key_tile& staged) noexcept {
  const int part_tokens = layer.staging.part_tokens;
  staged.present = tile.present;
  staged.piece_count = 0;
  for (const tile_piece& piece : tile.pieces()) {
    for (int done = 0; done < piece.tokens;) {
      const int offset = (piece.offset + done) % part_tokens;
      const int tokens = std::min(piece.tokens - done, part_tokens - offset);
      staged.piece_list[static_cast<std::size_t>(staged.piece_count++)] = {
          .block = layer.staged_block(table_row, piece.position + done),
          .offset = offset,
          .column = piece.column + done,
          .tokens = tokens,
          .position = piece.position + done};
      done += tokens;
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
    const int row_size = plane.units() * packing<Format>::unit_size;
    // The strips of a block of transposed keys are interleaved, so each takes an equal part of it.
    const bool is_dense =
        (strides.token == 1 && strides.channel <= tile_tokens) || (strides.channel == 1 && strides.token == row_size);
    if (tile.empty() || !is_dense) return;
    for (int strip = 0; strip < tile_strips; ++strip) {
      const tile_piece& piece = tile.pieces()[std::min(strip, tile.piece_count - 1)];
      if (scaled_format<Format> || piece.offset == 0) fetch_scales(plane, piece, head);
      start_[strip] =
          reinterpret_cast<std::uintptr_t>(plane.row(piece.block, head, 0) + piece.offset * std::int64_t{row_size});
    }
    step_ = static_cast<std::size_t>(ceil_div(strip_tokens * row_size * int{sizeof(*plane.codes)}, turns));
  }

  [[gnu::always_inline]] void turn() noexcept {
#pragma GCC unroll 4
    for (const std::uintptr_t start : start_) fetch(start + offset_);
    offset_ += step_;
  }

 private:
  /// Always inlined, or g++ would drop the call as having no effect.
  template <class Format>
  [[gnu::always_inline]] static void fetch_scales([[maybe_unused]] const plane_view<Format>& plane,
                                                  [[maybe_unused]] const tile_piece& piece,
                                                  [[maybe_unused]] int head) noexcept {
    if constexpr (scaled_format<Format> || staged_format<Format>) {
      const std::int64_t first = plane.scale_strides.at(piece.block, head, piece.offset);
      for (int i = 0; i < (staged_format<Format> ? plane.width : 1); i += 32) {
        fetch(reinterpret_cast<std::uintptr_t>(plane.scales + first + i));
        if constexpr (staged_format<Format>) fetch(reinterpret_cast<std::uintptr_t>(plane.centres + first + i));
      }
    }
  }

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

/// For an operand that has been converted.
struct no_prefetch {
  static void turn() noexcept {}
};

}  // namespace kvcache::detail::cpu
