// Copies a tile into the floats and the order that the products want. That serves any strides and any
// width, and lets many queries share one conversion. Part of kernel.inl.

template <class Format>
[[gnu::noinline]] key_strips<float> stage_keys(const plane_view<Format>& plane, int head, int block_size,
                                               const key_tile& tile, float* staged) noexcept {
  using code = typename Format::code;
  if (has_key_strips(plane, block_size)) {
    const key_strips<code> keys = strips_of(plane, head, tile);
    for (std::int64_t channel = 0; channel < plane.width; ++channel) {
#pragma GCC unroll 4
      for (int column = 0; column < tile_tokens; column += lanes) {
        const code* codes = keys.strip[column / strip_tokens] + channel * keys.channel_stride + column % strip_tokens;
        store(staged + channel * tile_tokens + column, load(codes));
      }
    }
  } else {
    const code* rows[tile_tokens];  // a column with no token repeats another, and is masked later
    std::fill_n(rows, tile_tokens, plane.row(tile.pieces()[0].block, head, tile.pieces()[0].offset));
    for (const tile_piece& piece : tile.pieces()) {
      for (int token = 0; token < piece.tokens; ++token)
        rows[piece.column + token] = plane.row(piece.block, head, piece.offset + token);
    }
    for (int column = 0; column < tile_tokens; column += lanes) {
      std::int64_t channel = 0;
      for (; plane.strides.channel == 1 && channel + lanes <= plane.width; channel += lanes) {
        vec square[lanes];
#pragma GCC unroll 16
        for (int i = 0; i < lanes; ++i) square[i] = load(rows[column + i] + channel);
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < lanes; ++i) store(staged + (channel + i) * tile_tokens + column, square[i]);
      }
      for (; channel < plane.width; ++channel) {
        for (int i = column; i < column + lanes; ++i)
          staged[channel * tile_tokens + i] = static_cast<float>(rows[i][channel * plane.strides.channel]);
      }
    }
  }
  return {
      {staged, staged + strip_tokens, staged + std::int64_t{2} * strip_tokens, staged + std::int64_t{3} * strip_tokens},
      tile_tokens};
}

/// Pads each token with zeros to a whole number of vectors.
template <class Format>
[[gnu::noinline]] void stage_values(const plane_view<Format>& plane, int head, const key_tile& tile, float* staged,
                                    value_pieces<float>& values) noexcept {
  values.pieces = tile.pieces();
  values.token_stride = round_up(plane.width, lanes);
  for (int index = 0; index < tile.piece_count; ++index) {
    const tile_piece& piece = tile.pieces()[index];
    values.first_row[index] = staged;
    for (int token = 0; token < piece.tokens; ++token, staged += values.token_stride) {
      const auto* row = plane.row(piece.block, head, piece.offset + token);
      int channel = 0;
      for (; plane.strides.channel == 1 && channel + lanes <= plane.width; channel += lanes)
        store(staged + channel, load(row + channel));
      for (; channel < plane.width; ++channel)
        staged[channel] = static_cast<float>(row[channel * plane.strides.channel]);
      for (; channel < values.token_stride; ++channel) staged[channel] = 0;
    }
  }
}
