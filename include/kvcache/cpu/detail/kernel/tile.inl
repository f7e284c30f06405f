// The products of one plane and one tile, by the fastest route that the plane's format and strides allow. Up to
// `max_direct_queries` queries read the pool in place. Part of kernel.inl.

/// One KV head of a tile, and how many queries read it.
struct tile_step {
  const key_tile& tile;
  int head;
  int queries;
};

/// Scores one field of the keys. Fields are always summed separately, so that the bits are the same whether or not the
/// keys were first converted to floats.
template <class Product>
[[KVCACHE_ALWAYS_INLINE]] inline void score_field(const decltype(Product::keys)& keys, subtile_ranges ranges,
                                                  int first_channel, int width, const float* scales,
                                                  const float* queries, bool adds, int count,
                                                  const attention_shape& shape, const scratch& memory,
                                                  prefetch_list ahead) noexcept {
  if (first_channel != 0) ahead.next += first_channel;
  for (int index = 0; ranges.steps[0] != nullptr && index < tile_subtiles; ++index) {
    ranges.steps[index] += first_channel;
    ranges.centres[index] += first_channel;
  }
  Product product{keys,          ranges, width, scales, queries + first_channel, shape.key_stride(),
                  memory.logits, adds,   ahead, count};
  run_product(product, count);
}

/// logits (+)= queries · keys
template <bool MayReadInPlace, class Format>
void score(const plane_view<Format>& plane, const tile_step& step, const float* queries, bool adds, prefetch_list ahead,
           const attention_shape& shape, const scratch& memory) noexcept {
  if constexpr (MayReadInPlace && reads_in_place && element_format<Format>) {
    constexpr bool has_ranges = staged_format<Format>;
    if (step.queries <= max_direct_queries && plane.width % (iteration_subtiles * fields<Format>) == 0 &&
        (!has_ranges || (shape.block_size % subtile_tokens == 0 && !step.tile.is_scattered()))) {
      using code = field_code<Format, 0>;
      const auto keys = subtiles_of(plane, step.head, shape.block_size, step.tile, memory.codes, ahead);
      const float* scales = scales_of(plane, step.head, step.tile, has_ranges ? 1 : code_scale<code>, memory.scales);
      if constexpr (loads_by_halves<code> && !has_ranges) {
        if (widens_first<code>(step.queries)) {
          return score_field<score_product<half, true>>(
              widen_keys(keys.template as<code>(), plane.width, memory.converted), {}, 0, plane.width, scales, queries,
              adds, step.queries, shape, memory, ahead);
        }
      }
      subtile_ranges ranges{};
      if constexpr (has_ranges) ranges = ranges_of(plane, step.head, step.tile, code_scale<code>, memory.ranges);
      score_field<score_product<code, true, has_ranges>>(keys.template as<code>(), ranges, 0, field_width<0>(plane),
                                                         scales, queries, adds, step.queries, shape, memory, ahead);
      if constexpr (nibble_format<Format>) {
        score_field<score_product<nibble<1>, true, has_ranges>>(keys.template as<nibble<1>>(), ranges, plane.packs(),
                                                                field_width<1>(plane), scales, queries, true,
                                                                step.queries, shape, memory, ahead);
      }
      return;
    }
  }
  using product = score_product<float, false>;
  key_subtiles<float> keys = convert_keys(plane, step.head, shape.block_size, step.tile, memory);
  const float* scales = scales_of(plane, step.head, step.tile, 1, memory.scales);
  score_field<product>(keys, {}, 0, field_width<0>(plane), scales, queries, adds, step.queries, shape, memory, ahead);
  if constexpr (nibble_format<Format>) {
    for (const float*& first : keys.first) first += plane.packs() * subtile_tokens;
    score_field<product>(keys, {}, plane.packs(), field_width<1>(plane), scales, queries, true, step.queries, shape,
                         memory, ahead);
  }
}

/// Folds the values' scales, times `factor`, into the weights.
template <class Format>
void scale_weights(const plane_view<Format>& plane, const tile_step& step, float factor,
                   const scratch& memory) noexcept {
  if (!scaled_format<Format> && factor == 1) return;
  const float* scales = scales_of(plane, step.head, step.tile, factor, memory.scales);
  float* weights = memory.logits;
  for (int query = 0; query < step.queries; ++query, weights += tile_tokens) {
#pragma GCC unroll 8
    for (int column = 0; column < tile_tokens; column += lanes)
      store(weights + column, multiply(load(weights + column), load(scales + column)));
  }
}

template <class Format, bool IsInPlace>
// NOLINTNEXTLINE(readability-non-const-parameter): the product writes to `states`
void sum_runs(const value_runs<typename Format::code>& values, int packs, int queries, float* states,
              const prefetch_list& ahead, const attention_shape& shape, const scratch& memory) noexcept {
  value_product<Format, IsInPlace> product{
      values, packs, memory.logits, memory.corrections, states, shape.state_stride(), ahead, queries};
  run_product(product, queries);
}

/// Copies a piece's rows to their place in `buffer`, which is [column][pack], and returns that place. A row must be a
/// whole number of cache lines.
template <class Format, class Code>
[[KVCACHE_NOINLINE]] const Code* copy_rows(const plane_view<Format>& plane, const Code* rows, const tile_piece& piece,
                                           void* buffer, prefetch_list& early) noexcept {
  constexpr std::int64_t line = line_bytes / sizeof(Code);
  const std::int64_t packs = plane.packs();
  const std::int64_t stride = plane.strides.token;
  Code* const first = static_cast<Code*>(buffer) + piece.column * packs;
  Code* to = first;
  for (int token = piece.tokens; token > 0; --token, rows += stride) {
    if (token % 2 == 0) early.fetch_some(1);  // so that memory is not idle
    for (std::int64_t pack = 0; pack < packs; pack += line, to += line) copy_line(rows + pack, to);
  }
  return first;
}

/// states = corrections × states + weights · values
template <class Format>
void accumulate(const plane_view<Format>& plane, const tile_step& step, float* states, prefetch_list ahead,
                const attention_shape& shape, const scratch& memory) noexcept {
  if constexpr (reads_in_place && element_format<Format>) {
    // Scattered rows are first copied together, so that the product reads them as one run.
    const bool is_gathered = !step.tile.is_in_fours && ~step.tile.present == 0 && has_whole_lines(plane) &&
                             !loads_by_halves<field_code<Format, 0>>;
    if (step.queries <= max_direct_queries && plane.strides.channel == 1 &&
        plane.width % (subtile_tokens * fields<Format>) == 0 && (step.tile.is_in_fours || is_gathered)) {
      scale_weights(plane, step, code_scale<field_code<Format, 0>>, memory);
      if constexpr (loads_by_halves<field_code<Format, 0>>) {
        if (widens_first<field_code<Format, 0>>(step.queries)) {
          value_runs<half> values(plane.width);
          widen_values(plane, step.head, step.tile, memory.converted, values);
          return sum_runs<f16, true>(values, plane.width, step.queries, states, ahead, shape, memory);
        }
      }
      prefetch_list early = ahead;
      const bool copies = is_gathered || has_clashing_rows(plane);
      value_runs<typename Format::code> values(copies ? plane.packs() : plane.strides.token);
      for (const tile_piece& piece : step.tile.pieces()) {
        const auto* const rows = plane.row(piece.block, step.head, piece.offset);
        values.add(piece, copies ? copy_rows(plane, rows, piece, memory.codes, early) : rows);
      }
      return sum_runs<Format, true>(values, plane.packs(), step.queries, states, ahead, shape, memory);
    }
  }
  scale_weights(plane, step, 1, memory);
  value_runs<float> values(shape.value_stride() | subtile_tokens);  // an odd number of lines, to use all cache sets
  convert_values(plane, step.head, step.tile, memory.converted, values);
  sum_runs<f32, false>(values, shape.value_stride(), step.queries, states, ahead, shape, memory);
}
