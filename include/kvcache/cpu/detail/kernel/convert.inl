// Rearranges a tile into the order that the matrix products read. It also converts the tile to floats if the products
// cannot read its codes, or if many queries can share one conversion. This path takes any format, strides and width.
// Part of kernel.inl.

/// Returns each column's scale times `factor`, using `buffer` if needed. A format without scales has scales of 1. In a
/// format with scales, a column with no token gets 0.
template <class Format>
[[nodiscard]] const float* scales_of([[maybe_unused]] const plane_view<Format>& plane, [[maybe_unused]] int head,
                                     [[maybe_unused]] const key_tile& tile, float factor, float* buffer) noexcept {
  if constexpr (scaled_format<Format>) {
    if (~tile.present != 0) std::fill_n(buffer, tile_tokens, 0.0F);
    for (const tile_piece& piece : tile.pieces()) {
      convert_run(plane.scales + plane.scale_strides.at(piece.block, head, piece.offset), plane.scale_strides.token,
                  piece.tokens, buffer + piece.column, factor);
    }
  } else {
    if (factor == 1) return all_ones.data();
    std::fill_n(buffer, tile_tokens, factor);
  }
  return buffer;
}

/// Fills `buffer` with one block's quantization steps, times `factor`, followed by its centres.
template <class Format>
[[KVCACHE_NOINLINE]] void read_ranges(const plane_view<Format>& plane, block_id block, int head, float factor,
                                      float* buffer) noexcept {
  const std::int64_t first = plane.scale_strides.at(block, head, 0);
  convert_run(plane.scales + first, 1, plane.width, buffer, factor);
  convert_run(plane.centres + first, 1, plane.width, buffer + plane.width);
}

/// Reads the steps and centres of a tile's keys into `buffer`. Each subtile must lie in one block.
template <class Format>
[[nodiscard]] subtile_ranges ranges_of(const plane_view<Format>& plane, int head, const key_tile& tile, float factor,
                                       float* buffer) noexcept {
  subtile_ranges ranges{};
  block_id converted = no_block;
  for (const tile_piece& piece : tile.pieces()) {
    if (std::exchange(converted, piece.block) == piece.block) continue;
    read_ranges(plane, piece.block, head, factor, buffer);
    for (int index = ranges.steps[0] == nullptr ? 0 : piece.column / subtile_tokens; index < tile_subtiles; ++index) {
      ranges.steps[index] = buffer;
      ranges.centres[index] = buffer + plane.width;
    }
    buffer += std::int64_t{2} * plane.width;
  }
  return ranges;
}

/// Copies a tile of interleaved keys to [subtile][pack][token].
template <class Format>
void separate_keys(const plane_view<Format>& plane, int head, const key_tile& tile,
                   typename Format::code* to) noexcept {
  for (const tile_piece& piece : tile.pieces()) {
    auto* const first =
        to + piece.column / subtile_tokens * subtile_tokens * plane.packs() + piece.column % subtile_tokens;
    for (int token = 0; token < piece.tokens; ++token) {
      for (int pack = 0; pack < plane.packs(); ++pack)
        first[pack * subtile_tokens + token] = *plane.pack(piece.block, head, piece.offset + token, pack);
    }
  }
}

/// Whether the plane's keys can be transposed 16 tokens at a time. Rows that are a multiple of 4 KiB apart cannot: they
/// map to one set of the L1 cache, which has fewer than 16 ways.
template <class Format>
[[nodiscard]] bool suits_whole_subtiles(const plane_view<Format>& plane) noexcept {
  return plane.strides.channel == 1 && plane.packs() % 8 == 0 &&
         plane.strides.token * std::int64_t{sizeof(typename Format::code)} % 4096 != 0;
}

/// Points `rows[column]` at the first code of that column's token. A column with no token gets another column's row.
template <class Format, class Code>
void find_rows(const plane_view<Format>& plane, int head, const key_tile& tile, const Code** rows) noexcept {
  const std::int64_t stride = plane.strides.token;
  if (~tile.present != 0)
    std::fill_n(rows, tile_tokens, plane.row(tile.pieces()[0].block, head, tile.pieces()[0].offset));
  for (const tile_piece& piece : tile.pieces()) {
    const Code* const first = plane.row(piece.block, head, piece.offset);
    const Code** const to = rows + piece.column;
    if (piece.tokens == subtile_tokens) {
#pragma GCC unroll 16
      for (int token = 0; token < subtile_tokens; ++token) to[token] = first + token * stride;
    } else {
      for (int token = 0, tokens = piece.tokens; token < tokens; ++token) to[token] = first + token * stride;
    }
  }
}

/// Returns the tile's keys as `key_subtiles`: in place if the plane has that layout, and else transposed into `buffer`.
template <class Format>
[[nodiscard]] auto subtiles_of(const plane_view<Format>& plane, int head, int block_size, const key_tile& tile,
                               void* buffer, prefetch_list ahead = {}) noexcept {
  using code = typename Format::code;
  if (has_key_subtiles(plane, block_size, tile)) return own_subtiles(plane, head, tile);
  code* const subtiles = static_cast<code*>(buffer);
  const std::int64_t subtile_codes = std::int64_t{subtile_tokens} * plane.packs();
  const key_subtiles<code> keys{
      {subtiles, subtiles + subtile_codes, subtiles + 2 * subtile_codes, subtiles + 3 * subtile_codes}, subtile_tokens};
  if constexpr (interleave_depth<Format> > 1) {
    if (plane.is_interleaved) {
      separate_keys(plane, head, tile, subtiles);
      return keys;
    }
  }
  constexpr bool has_subtile_shuffles = square_bytes == 2 * subtile_tokens && sizeof(code) == 2;
  const bool takes_subtiles = has_subtile_shuffles && suits_whole_subtiles(plane);
  const bool has_whole_pieces = ~tile.present == 0 && tile.piece_count == tile_subtiles;
  const code* rows[tile_tokens];
  if (!takes_subtiles || !has_whole_pieces) find_rows(plane, head, tile, rows);
  for (std::int64_t index = 0; index < tile_subtiles; ++index) {
    code* const to = subtiles + index * subtile_codes;
    if (static_cast<std::uint16_t>(tile.present >> (index * subtile_tokens)) == 0) continue;
    if constexpr (has_subtile_shuffles) {
      if (takes_subtiles) {
        if (has_whole_pieces) {
          const tile_piece& piece = tile.pieces()[index];
          transpose_subtile(plane.row(piece.block, head, piece.offset), plane.strides.token, plane.packs(), to);
        } else {
          for (std::int64_t pack = 0; pack < plane.packs(); pack += 8)
            transpose_rows<2, 0>(rows + index * subtile_tokens, pack, to + pack * subtile_tokens, subtile_tokens);
        }
        ahead.fetch_some(plane.width / (2 * tile_subtiles));  // as below
        continue;
      }
    }
    constexpr int square_tokens = greater(1, 16 / int{sizeof(code)});
    for (int token = 0; token < subtile_tokens; token += square_tokens) {
      ahead.fetch_some(plane.width * square_tokens / (2 * tile_tokens));  // half the list, to keep memory busy
      transpose_codes(rows + index * subtile_tokens + token, plane.strides.channel, square_tokens, plane.packs(),
                      to + token, keys.channel_stride);
    }
  }
  return keys;
}

/// Calls the format's own `decode`. Channel c of the token goes to `floats[c × stride]`.
template <grouped_format Format>
void decode_row(const plane_view<Format>& plane, const tile_piece& piece, int head, int token, float* floats,
                std::int64_t stride) noexcept {
  for (int pack = 0; pack < plane.packs(); ++pack) {
    float values[std::size_t{Format::channels}];
    plane.decode(piece.block, head, piece.offset + token, pack, values);
    const int first = pack * Format::channels;
    for (int i = 0; i < lesser(int{Format::channels}, plane.width - first); ++i)
      floats[(first + i) * stride] = values[i];
  }
}

/// Dequantizes staged keys in place. `floats` holds their codes, already converted to floats.
template <class Format>
void apply_ranges(const plane_view<Format>& plane, int head, const key_tile& tile, float* floats,
                  float* buffer) noexcept {
  block_id converted = no_block;
  for (const tile_piece& piece : tile.pieces()) {
    if (std::exchange(converted, piece.block) != piece.block) read_ranges(plane, piece.block, head, 1, buffer);
    const int place = piece.column % subtile_tokens;
    const std::uint64_t columns = ((std::uint64_t{1} << piece.tokens) - 1) << place;
    float* keys = floats + std::int64_t{piece.column - place} * plane.width;
    for (int channel = 0, width = plane.width; channel < width; ++channel, keys += subtile_tokens) {
      const subtile codes = load_subtile(keys);
      const subtile values = dequantize(codes, buffer[channel], buffer[width + channel]);
#pragma GCC unroll 4
      for (std::int64_t v = 0; v < subtile_vectors; ++v) {
        store(keys + v * lanes, piece.tokens == subtile_tokens
                                    ? values.part[v]
                                    : select(columns >> (v * lanes), values.part[v], codes.part[v]));
      }
    }
  }
}

template <class Code>
void convert_subtiles(const key_subtiles<Code>& keys, int channels, std::int64_t subtile_floats,
                      float* floats) noexcept {
  for (int index = 0; index < tile_subtiles; ++index, floats += subtile_floats) {
    const Code* const codes = keys.first[index];
    for (std::int64_t channel = 0, stride = keys.channel_stride; channel < channels; ++channel)
      store_subtile(floats + channel * subtile_tokens, load_subtile(codes + channel * stride), code_scale<Code>);
  }
}

template <class Format>
[[KVCACHE_NOINLINE]] key_subtiles<float> convert_keys(const plane_view<Format>& plane, int head, int block_size,
                                                      const key_tile& tile, const scratch& memory) noexcept {
  float* const floats = memory.converted;
  const std::int64_t size = std::int64_t{subtile_tokens} * plane.width;
  if constexpr (grouped_format<Format>) {
    for (const tile_piece& piece : tile.pieces()) {
      float* const first = floats + piece.column / subtile_tokens * size + piece.column % subtile_tokens;
      for (int token = 0; token < piece.tokens; ++token)
        decode_row(plane, piece, head, token, first + token, subtile_tokens);
    }
  } else {
    const auto keys = subtiles_of(plane, head, block_size, tile, memory.codes);
    convert_subtiles(keys.template as<field_code<Format, 0>>(), field_width<0>(plane), size, floats);
    if constexpr (nibble_format<Format>)
      convert_subtiles(keys.template as<nibble<1>>(), field_width<1>(plane), size,
                       floats + plane.packs() * subtile_tokens);
    if constexpr (staged_format<Format>) apply_ranges(plane, head, tile, floats, memory.ranges);
  }
  return {{floats, floats + size, floats + 2 * size, floats + 3 * size}, subtile_tokens};
}

/// Converts a tile's values to floats in `buffer`, padding each token with zeros to a multiple of 16 channels.
template <class Format>
[[KVCACHE_NOINLINE]] void convert_values(const plane_view<Format>& plane, int head, const key_tile& tile, float* buffer,
                                         value_runs<float>& values) noexcept {
  const int padded = round_up(plane.width, subtile_tokens);
  for (const tile_piece& piece : tile.pieces()) {
    float* floats = buffer + piece.column * values.token_stride;
    values.add(piece, floats);
    for (int token = 0; token < piece.tokens; ++token, floats += values.token_stride) {
      if constexpr (grouped_format<Format>) {
        decode_row(plane, piece, head, token, floats, 1);
      } else {
        const auto* row = plane.row(piece.block, head, piece.offset + token);
        const std::int64_t stride = plane.strides.channel;
        convert_run(reinterpret_cast<const field_code<Format, 0>*>(row), stride, field_width<0>(plane), floats);
        if constexpr (nibble_format<Format>)
          convert_run(reinterpret_cast<const nibble<1>*>(row), stride, field_width<1>(plane), floats + plane.packs());
      }
      for (int channel = plane.width; channel < padded; ++channel) floats[channel] = 0;
    }
  }
}
