// Where 8-bit floats become floats by way of halves in memory, a product that takes one strip at a time would wait for
// each. So a tile is first widened whole, and then read as halves. Part of kernel.inl.

template <class Code>
[[nodiscard]] bool widens_first(int queries) noexcept {
  return loads_by_halves<Code> && strips_for(lesser(queries, 4)) == 1;
}

/// `count` strips that are `stride` apart, a multiple of 4, go to strips that are `to_stride` apart.
template <class Code>
[[KVCACHE_NOINLINE]] void widen_strips(const Code* codes, std::int64_t stride, std::int64_t count, half* to,
                                       std::int64_t to_stride) noexcept {
  for (std::int64_t done = 0; done < count; done += 4) {
#pragma GCC unroll 4
    for (std::int64_t i = done; i < done + 4; ++i) store_halves(to + i * to_stride, codes + i * stride);
  }
}

template <class Code>
[[nodiscard]] key_strips<half> widen_keys(const key_strips<Code>& keys, std::int64_t width, void* buffer) noexcept {
  key_strips<half> wide{.first = {}, .channel_stride = strip_tokens};
  for (std::int64_t index = 0; index < tile_strips; ++index) {
    half* const to = static_cast<half*>(buffer) + index * width * strip_tokens;
    widen_strips(keys.first[index], keys.channel_stride, width, to, strip_tokens);
    wide.first[index] = to;
  }
  return wide;
}

/// For a tile that `is_in_fours`.
template <class Format>
void widen_values(const plane_view<Format>& plane, int head, const key_tile& tile, void* buffer,
                  value_runs<half>& values) noexcept {
  const std::int64_t width = plane.width;
  for (const tile_piece& piece : tile.pieces()) {
    const auto* const rows = reinterpret_cast<const field_code<Format, 0>*>(plane.row(piece.block, head, piece.offset));
    half* const to = static_cast<half*>(buffer) + piece.column * width;
    values.add(piece, to);
    if (plane.strides.token == width) {
      widen_strips(rows, strip_tokens, piece.tokens * width / strip_tokens, to, strip_tokens);
    } else {
      for (std::int64_t first = 0; first < width; first += strip_tokens)
        widen_strips(rows + first, plane.strides.token, piece.tokens, to + first, width);
    }
  }
}
