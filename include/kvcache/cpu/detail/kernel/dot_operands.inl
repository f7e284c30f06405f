// Describes one plane of a tile to a `dot_kernel`: in place if it is interleaved, and else as an interleaved copy. Part
// of kernel.inl.

/// As `interleave_rows`. AVX-512 multiplies bf16 codes, which are never stored interleaved, so their copy is inlined.
template <int Depth, class Code>
[[KVCACHE_ALWAYS_INLINE]] inline void copy_interleaved(const Code* rows, std::int64_t stride, int columns,
                                                       Code* to) noexcept {
  if constexpr (sizeof(Code) == 2 && lanes == widest_vector) {
    const std::byte* const pair[] = {reinterpret_cast<const std::byte*>(rows),
                                     reinterpret_cast<const std::byte*>(rows + stride)};
    for (std::int64_t first = 0; first < columns; first += subtile_tokens)
      zip_rows<Depth, 0, sizeof(Code)>(pair, 2 * first, reinterpret_cast<std::byte*>(to + first * Depth));
  } else {
    interleave_rows<Depth>(rows, stride, columns, to);
  }
}

/// Copies a tile's keys to [pack ÷ depth][column][depth]. Columns with no token are left undefined.
template <class Format>
[[KVCACHE_NOINLINE]] void interleave_keys(const plane_view<Format>& plane, int head, int block_size,
                                          const key_tile& tile, typename Format::code* to) noexcept {
  using code = typename Format::code;
  constexpr int depth = dot_depth<dot_code<Format>>;
  const std::int64_t stride = plane.strides.channel;
  for (const tile_piece& piece : tile.pieces()) {
    const code* const first = plane.row(piece.block, head, piece.offset);
    if (has_key_subtiles(plane, block_size, tile)) {
      const int place = piece.column % subtile_tokens;
      for (std::int64_t pack = 0; pack < plane.packs(); pack += depth) {
        copy_interleaved<depth>(first - place + pack * stride, stride, subtile_tokens,
                                to + pack * tile_tokens + (piece.column - place) * depth);
      }
    } else if (stride == 1) {
      using group = code_group<depth * sizeof(code)>;
      const group* rows[subtile_tokens];
      for (int token = 0; token < piece.tokens; ++token)
        rows[token] = reinterpret_cast<const group*>(first + token * plane.strides.token);
      transpose_codes(rows, 1, piece.tokens, plane.packs() / depth, reinterpret_cast<group*>(to) + piece.column,
                      tile_tokens);
    } else {
      for (int token = 0; token < piece.tokens; ++token) {
        for (int pack = 0; pack < plane.packs(); ++pack) {
          to[(pack / depth * tile_tokens + piece.column + token) * depth + pack % depth] =
              first[token * plane.strides.token + pack * stride];
        }
      }
    }
  }
}

/// Makes each subtile a panel of its own, since each may have another block's steps. One with no token is left out.
template <staged_format Format>
[[KVCACHE_NOINLINE]] void describe_subtiles(const plane_view<Format>& plane, const tile_step& step,
                                            const scratch& memory, dot_product& task) noexcept {
  const auto* const copy = static_cast<const typename Format::code*>(memory.codes);
  task.has_narrow_panels = true;
  std::fill_n(task.starts, tile_subtiles, nullptr);
  float* ranges = nullptr;
  block_id converted = no_block;
  for (const tile_piece& piece : step.tile.pieces()) {
    const std::int64_t panel = piece.column / subtile_tokens;
    task.starts[panel] = plane.is_interleaved
                             ? plane.row(piece.block, step.head, piece.offset - piece.column % subtile_tokens)
                             : copy + panel * subtile_tokens * dot_depth<dot_code<Format>>;
    if (std::exchange(converted, piece.block) != piece.block)
      read_ranges(plane, piece.block, step.head, 1, ranges = memory.ranges + panel * 2 * plane.width);
    task.scales[panel] = ranges;
  }
}

/// logits (+)= queries · keys. The queries have been multiplied by `scale`. Staged keys must not be scattered.
template <element_format Format>
void score_by_dots(dot_kernel kernel, const plane_view<Format>& plane, const tile_step& step, const float* queries,
                   float scale, bool adds, const prefetch_list& ahead, const attention_shape& shape,
                   const scratch& memory) noexcept {
  auto* const copy = static_cast<typename Format::code*>(memory.codes);
  if (!plane.is_interleaved) interleave_keys(plane, step.head, shape.block_size, step.tile, copy);
  dot_product task;
  task.row_stride = plane.is_interleaved ? plane.strides.channel : tile_tokens;
  task.packs = plane.packs();
  task.factor_scale = scale;
  task.queries = step.queries;
  task.query_stride = shape.key_stride();
  task.factors = queries;
  task.sums = memory.logits;
  task.adds = adds;
  task.memory = memory.converted;

  if constexpr (staged_format<Format>) {
    if (step.tile.order == tile_order::subtiles) {
      describe_subtiles(plane, step, memory, task);
      kernel(task, ahead);
      return;
    }
  }
  // A panel with no token reads the other panel's keys, and its logits are masked later.
  const tile_piece* const pieces[tile_panels] = {step.tile.pieces().begin(), step.tile.pieces().end() - 1};
  float* ranges = memory.ranges;
  for (std::int64_t panel = 0; panel < tile_panels; ++panel) {
    const tile_piece& piece = *pieces[panel];
    task.starts[panel] = plane.is_interleaved
                             ? plane.row(piece.block, step.head, piece.offset - piece.column % panel_columns)
                             : copy + panel * panel_columns * dot_depth<dot_code<Format>>;
    if constexpr (staged_format<Format>) {
      const bool is_new = panel == 0 || piece.block != pieces[0]->block;
      if (is_new) read_ranges(plane, piece.block, step.head, 1, ranges += panel * 2 * plane.width);
    }
    task.scales[panel] = ranges;
  }
  kernel(task, ahead);
}

/// Copies a tile's values to [column ÷ depth][pack][depth], with zeros where a column has no token.
template <class Format>
[[KVCACHE_NOINLINE]] void interleave_values(const plane_view<Format>& plane, int head, const key_tile& tile,
                                            typename Format::code* to) noexcept {
  constexpr int depth = dot_depth<dot_code<Format>>;
  const std::int64_t packs = plane.packs();
  if (~tile.present != 0)
    std::memset(static_cast<void*>(to), 0, sizeof(*to) * static_cast<std::size_t>(packs * tile_tokens));
  for (const tile_piece& piece : tile.pieces()) {
    for (int token = 0; token < piece.tokens;) {
      const auto* const from = plane.row(piece.block, head, piece.offset + token);
      const int place = (piece.column + token) % depth;
      auto* const group = to + (piece.column + token - place) * packs;
      if (plane.strides.channel == 1 && place == 0 && token + depth <= piece.tokens) {
        copy_interleaved<depth>(from, plane.strides.token, plane.packs(), group);
        token += depth;
      } else {
        for (std::int64_t pack = 0; pack < packs; ++pack)
          group[pack * depth + place] = from[pack * plane.strides.channel];
        ++token;
      }
    }
  }
}

/// states = corrections × states + weights · values
template <element_format Format>
void accumulate_by_dots(dot_kernel kernel, const plane_view<Format>& plane, const tile_step& step, float* states,
                        const prefetch_list& ahead, const attention_shape& shape, const scratch& memory) noexcept {
  dot_product task;
  task.row_stride = plane.packs();
  task.packs = plane.packs();
  task.scales[0] = scales_of(plane, step.head, step.tile, 1, memory.scales);
  task.factor_scale = 1;
  task.queries = step.queries;
  task.query_stride = shape.state_stride();
  task.factors = memory.logits;
  task.sums = states;
  task.corrections = memory.corrections;
  task.memory = memory.converted;

  auto* const copy = static_cast<typename Format::code*>(memory.codes);
  for (std::int64_t subtile = 0; subtile < tile_subtiles; ++subtile)
    task.starts[subtile] = copy + subtile * subtile_tokens * task.packs;
  if (plane.is_interleaved && !step.tile.is_scattered()) {
    // Any integer will do for a column with no token, whose weight is 0.
    for (const tile_piece& piece : step.tile.pieces()) {
      task.starts[piece.column / subtile_tokens] =
          plane.row(piece.block, step.head, piece.offset - piece.column % subtile_tokens);
    }
  } else {
    interleave_values(plane, step.head, step.tile, copy);
  }
  kernel(task, ahead);
}
