// Copies a tile into the floats and the order that the products want. That serves any format, strides and
// width, and lets many queries share one conversion. Part of kernel.inl.

template <class Code>
inline void convert_run(const Code* codes, std::int64_t stride, int count, float* floats) noexcept {
  int i = 0;
  for (; stride == 1 && i + lanes <= count; i += lanes) store(floats + i, load(codes + i));
  for (; i < count; ++i) floats[i] = static_cast<float>(codes[i * stride]);
}

/// Each column's scale: all 1, or in `buffer`, with 0 where a column has no token.
template <class Format>
[[nodiscard]] const float* scales_of(const plane_view<Format>& plane, int head, const key_tile& tile,
                                     float* buffer) noexcept {
  if (!scaled_format<Format>) return unit_scales.data();
  if (~tile.present != 0) std::fill_n(buffer, tile_tokens, 0.0F);
  for (const tile_piece& piece : tile.pieces()) {
    convert_run(plane.scales + plane.scale_strides.at(piece.block, head, piece.offset), plane.scale_strides.token,
                piece.tokens, buffer + piece.column);
  }
  return buffer;
}

/// For a tile whose strips each lie in one block.
template <class Format, int Field>
[[nodiscard]] strip_ranges<Format> ranges_of([[maybe_unused]] plane_field<Format, Field> field,
                                             [[maybe_unused]] int head, [[maybe_unused]] const key_tile& tile,
                                             [[maybe_unused]] float* buffer) noexcept {
  strip_ranges<Format> ranges{};
  if constexpr (staged_format<Format>) {
    const int width = field.width();
    block_id converted = no_block;
    for (const tile_piece& piece : tile.pieces()) {
      if (std::exchange(converted, piece.block) == piece.block) continue;
      const std::int64_t first = field.plane.scale_strides.at(piece.block, head, 0) + field.first_channel();
      convert_run(field.plane.scales + first, 1, width, buffer);
      convert_run(field.plane.centres + first, 1, width, buffer + width);
      for (int strip = ranges.steps[0] == nullptr ? 0 : piece.column / strip_tokens; strip < tile_strips; ++strip) {
        ranges.steps[strip] = buffer;
        ranges.centres[strip] = buffer + width;
      }
      buffer += std::int64_t{2} * width;
    }
  }
  return ranges;
}

/// Calls the format's own `decode`. Channel c of the token goes to `floats[c × stride]`.
template <grouped_format Format>
void decode_row(const plane_view<Format>& plane, const tile_piece& piece, int head, int token, float* floats,
                std::int64_t stride) noexcept {
  for (int unit = 0; unit < plane.units(); ++unit) {
    float values[std::size_t{Format::channels}];
    plane.decode(piece.block, head, piece.offset + token, unit, values);
    const int first = unit * Format::channels;
    for (int i = 0; i < std::min(int{Format::channels}, plane.width - first); ++i)
      floats[(first + i) * stride] = values[i];
  }
}

/// From rows of codes, [token][channel], to floats, [channel][token].
template <class Format, int Field>
void transpose_rows(plane_field<Format, Field> field, int head, const key_tile& tile, float* floats) noexcept {
  const typename plane_field<Format, Field>::code* rows[tile_tokens];  // a column with no token repeats another
  std::fill_n(rows, tile_tokens, field.row(tile.pieces()[0].block, head, tile.pieces()[0].offset));
  for (const tile_piece& piece : tile.pieces()) {
    for (int token = 0; token < piece.tokens; ++token)
      rows[piece.column + token] = field.row(piece.block, head, piece.offset + token);
  }
  const std::int64_t stride = field.plane.strides.channel;
  const int width = field.width();
  for (int column = 0; column < tile_tokens; column += lanes) {
    std::int64_t channel = 0;
    for (; stride == 1 && channel + lanes <= width; channel += lanes) {
      vec square[lanes];
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) square[i] = load(rows[column + i] + channel);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) store(floats + (channel + i) * tile_tokens + column, square[i]);
    }
    for (; channel < width; ++channel) {
      for (int i = column; i < column + lanes; ++i)
        floats[channel * tile_tokens + i] = static_cast<float>(rows[i][channel * stride]);
    }
  }
}

/// Turns the converted codes of staged keys into values, a block at a time.
template <class Format, int Field>
void apply_ranges(plane_field<Format, Field> field, int head, const key_tile& tile, float* floats,
                  float* buffer) noexcept {
  const int width = field.width();
  for (const tile_piece& piece : tile.pieces()) {
    const std::int64_t first = field.plane.scale_strides.at(piece.block, head, 0) + field.first_channel();
    convert_run(field.plane.scales + first, 1, width, buffer);
    convert_run(field.plane.centres + first, 1, width, buffer + width);
    for (std::int64_t channel = 0; channel < width; ++channel) {
      float* keys = floats + channel * tile_tokens + piece.column;
      const float centre = buffer[width + channel];
      for (int token = 0; token < piece.tokens; ++token) keys[token] = keys[token] * buffer[channel] + centre;
    }
  }
}

/// A column with no token holds anything, and is masked later.
template <class Format, int Field>
[[gnu::noinline]] key_strips<float> convert_keys(plane_field<Format, Field> field, int head, int block_size,
                                                 const key_tile& tile, const scratch& memory) noexcept {
  float* const floats = memory.converted;
  if constexpr (grouped_format<Format>) {
    for (const tile_piece& piece : tile.pieces()) {
      for (int token = 0; token < piece.tokens; ++token)
        decode_row(field.plane, piece, head, token, floats + piece.column + token, tile_tokens);
    }
  } else if (has_key_strips(field.plane, block_size)) {
    const auto keys = strips_of(field, head, tile);
    const strip_ranges<Format> ranges = ranges_of(field, head, tile, memory.ranges);
    for (std::int64_t channel = 0, width = field.width(); channel < width; ++channel) {
#pragma GCC unroll 8
      for (int column = 0; column < tile_tokens; column += lanes) {
        const int strip = column / strip_tokens;
        const vec codes = load(keys.strip[strip] + channel * keys.channel_stride + column % strip_tokens);
        store(floats + channel * tile_tokens + column, in_range(codes, ranges, strip, channel));
      }
    }
  } else {
    transpose_rows(field, head, tile, floats);
    if constexpr (staged_format<Format>) apply_ranges(field, head, tile, floats, memory.ranges);
  }
  return {
      {floats, floats + strip_tokens, floats + std::int64_t{2} * strip_tokens, floats + std::int64_t{3} * strip_tokens},
      tile_tokens};
}

template <class Format, int Field>
void convert_row(plane_field<Format, Field> field, const tile_piece& piece, int head, int token,
                 float* floats) noexcept {
  convert_run(field.row(piece.block, head, piece.offset + token), field.plane.strides.channel, field.width(),
              floats + field.first_channel());
}

/// Pads each token with zeros to a whole number of vectors.
template <class Format>
[[gnu::noinline]] void convert_values(const plane_view<Format>& plane, int head, const key_tile& tile, float* floats,
                                      value_pieces<float>& values) noexcept {
  values.pieces = tile.pieces();
  values.token_stride = round_up(plane.width, lanes);
  for (int index = 0; index < tile.piece_count; ++index) {
    const tile_piece& piece = tile.pieces()[index];
    values.first_row[index] = floats;
    for (int token = 0; token < piece.tokens; ++token, floats += values.token_stride) {
      if constexpr (grouped_format<Format>) {
        decode_row(plane, piece, head, token, floats, 1);
      } else {
        convert_row(plane_field<Format, 0>{plane}, piece, head, token, floats);
        if constexpr (nibble_format<Format>) convert_row(plane_field<Format, 1>{plane}, piece, head, token, floats);
      }
      for (int channel = plane.width; channel < values.token_stride; ++channel) floats[channel] = 0;
    }
  }
}
