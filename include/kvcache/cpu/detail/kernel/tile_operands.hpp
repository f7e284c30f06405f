#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/cpu/detail/kernel/key_tile.hpp"
#include "kvcache/storage/fp8.hpp"
#include "kvcache/view/layer_view.hpp"

// Where a tile's codes and scales are, in the forms that the matrix products take.

namespace kvcache::detail::cpu {

/// The kernel reads a plane as one or two *fields* of adjacent channels, in each of which a stored element is
/// one code.
template <class Format>
inline constexpr int fields = nibble_format<Format> ? 2 : 1;

/// An e4m3 code that has a scale. `write` puts a NaN in the scale and never in the code, which is then quicker to read.
struct finite_e4m3 {
  float8_e4m3 code;

  explicit operator float() const noexcept { return static_cast<float>(code); }
};

template <class Format, int Field>
using field_code = std::conditional_t<
    nibble_format<Format>, nibble<Field>,
    std::conditional_t<std::is_same_v<Format, fp8_e4m3>, finite_e4m3, typename packing<Format>::stored>>;

template <int Field, class Format>
[[nodiscard]] int field_width(const plane_view<Format>& plane) noexcept {
  return nibble_format<Format> ? (plane.width + 1 - Field) / 2 : plane.width;
}

/// Converts 16 codes to floats one by one, for codes that an instruction set has no vector load for.
template <class Code>
[[nodiscard]] std::array<float, subtile_tokens> decode(const Code* codes) noexcept {
  std::array<float, subtile_tokens> values{};
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(codes[i]);
  return values;
}

/// Keys as [subtile][channel][token]. A subtile with no token may hold anything, since its logits are masked later.
template <class Code>
struct key_subtiles {
  const Code* first[tile_subtiles];
  std::int64_t channel_stride;

  template <class Other>
  [[nodiscard]] key_subtiles<Other> as() const noexcept {
    key_subtiles<Other> other{.first = {}, .channel_stride = channel_stride};
    for (int index = 0; index < tile_subtiles; ++index)
      other.first[index] = reinterpret_cast<const Other*>(first[index]);
    return other;
  }
};

/// Whether the plane already stores the tile's keys in the layout of `key_subtiles`.
template <class Format>
[[nodiscard]] bool has_key_subtiles(const plane_view<Format>& plane, int block_size, const key_tile& tile) noexcept {
  return plane.strides.token == 1 && plane.strides.channel >= subtile_tokens && block_size % subtile_tokens == 0 &&
         !tile.is_scattered();
}

template <class Format>
[[nodiscard]] auto own_subtiles(const plane_view<Format>& plane, int head, const key_tile& tile) noexcept {
  const auto start = [&](const tile_piece& piece) {
    return plane.row(piece.block, head, piece.offset - piece.column % subtile_tokens);
  };
  key_subtiles<typename packing<Format>::stored> keys{.first = {}, .channel_stride = plane.strides.channel};
  std::fill_n(keys.first, tile_subtiles, start(tile.pieces()[0]));
  for (const tile_piece& piece : tile.pieces()) keys.first[piece.column / subtile_tokens] = start(piece);
  return keys;
}

template <class Format>
[[nodiscard]] bool has_whole_lines(const plane_view<Format>& plane) noexcept {
  return plane.packs() * std::int64_t{sizeof(typename Format::code)} % 64 == 0;
}

/// Whether a head's rows are so far apart that they compete for a few sets of the L1 cache. A product reads a little of
/// each row in every pass, and would then miss the cache every time.
template <class Format>
[[nodiscard]] bool has_clashing_rows(const plane_view<Format>& plane) noexcept {
  constexpr std::int64_t size = sizeof(typename Format::code);
  return plane.strides.token != plane.packs() && plane.strides.token * size % 1024 == 0 && has_whole_lines(plane);
}

/// Values as runs of [token][channel]. Only the runs are read, since 0 × a stale NaN is not 0.
template <class Code>
struct value_runs {
  struct run {
    const Code* first_row;
    int first_column;
    int end_column;
  };

  std::int64_t token_stride;
  int count = 0;
  run runs[tile_tokens];

  explicit value_runs(std::int64_t stride) noexcept : token_stride(stride) {}

  void add(const tile_piece& piece, const Code* first_row) noexcept {
    run& last = runs[greater(0, count - 1)];
    if (count > 0 && last.end_column == piece.column &&
        first_row - last.first_row == (piece.column - last.first_column) * token_stride) {
      last.end_column += piece.tokens;
    } else {
      runs[count++] = {first_row, piece.column, piece.column + piece.tokens};
    }
  }
};

alignas(64) inline constexpr std::array<float, tile_tokens> all_ones = [] {
  std::array<float, tile_tokens> ones{};
  ones.fill(1);
  return ones;
}();

/// Zeros, which a product adds its logits to when there are no earlier logits.
alignas(64) inline constexpr std::array<float, std::size_t{8} * tile_tokens> zero_logits{};

/// The steps and centres of staged keys, as floats: [subtile][channel].
struct subtile_ranges {
  const float* steps[tile_subtiles];
  const float* centres[tile_subtiles];
};

/// Fills `staged` with the same tokens as `tile`, located in the blocks that stage their keys in f16.
template <class Layer>
void find_staged(const Layer& layer, std::int32_t table_row, const key_tile& tile, key_tile& staged) noexcept {
  const int part_tokens = layer.staging.part_tokens;
  staged.present = tile.present;
  staged.piece_count = 0;
  for (const tile_piece& piece : tile.pieces()) {
    for (int done = 0; done < piece.tokens;) {
      const int offset = (piece.offset + done) % part_tokens;
      const int tokens = lesser(piece.tokens - done, part_tokens - offset);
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

}  // namespace kvcache::detail::cpu
