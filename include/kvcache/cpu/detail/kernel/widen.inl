// Some instruction sets convert fp8 to float by storing it as f16 and loading it again. A product that takes one
// subtile at a time would stall on each such store, so the whole tile is first widened to f16. Part of kernel.inl.

template <class Code>
[[nodiscard]] bool widens_first(int queries) noexcept {
  return loads_by_halves<Code> && subtiles_for(lesser(queries, 4)) == 1;
}

/// Widens `count` subtiles to f16, where `count` is a multiple of 4. The strides are from one subtile to the next.
template <class Code>
[[KVCACHE_NOINLINE]] void widen_subtiles(const Code* codes, std::int64_t stride, std::int64_t count, half* to,
                                         std::int64_t to_stride) noexcept {
  for (std::int64_t done = 0; done < count; done += 4) {
#pragma GCC unroll 4
    for (std::int64_t i = done; i < done + 4; ++i) store_halves(to + i * to_stride, codes + i * stride);
  }
}

template <class Code>
[[nodiscard]] key_subtiles<half> widen_keys(const key_subtiles<Code>& keys, std::int64_t width, void* buffer) noexcept {
  key_subtiles<half> wide{.first = {}, .channel_stride = subtile_tokens};
  for (std::int64_t index = 0; index < tile_subtiles; ++index) {
    half* const to = static_cast<half*>(buffer) + index * width * subtile_tokens;
    widen_subtiles(keys.first[index], keys.channel_stride, width, to, subtile_tokens);
    wide.first[index] = to;
  }
  return wide;
}

/// Widens a tile's values to f16 in `buffer`. Every piece must have a multiple of 4 tokens.
template <class Format>
void widen_values(const plane_view<Format>& plane, int head, const key_tile& tile, void* buffer,
                  value_runs<half>& values) noexcept {
  const std::int64_t width = plane.width;
  for (const tile_piece& piece : tile.pieces()) {
    const auto* const rows = reinterpret_cast<const field_code<Format, 0>*>(plane.row(piece.block, head, piece.offset));
    half* const to = static_cast<half*>(buffer) + piece.column * width;
    values.add(piece, to);
    if (plane.strides.token == width) {
      widen_subtiles(rows, subtile_tokens, piece.tokens * width / subtile_tokens, to, subtile_tokens);
    } else {
      for (std::int64_t first = 0; first < width; first += subtile_tokens)
        widen_subtiles(rows + first, plane.strides.token, piece.tokens, to + first, width);
    }
  }
}
