// Attention mass, from weights that the softmax has anyway. Part of kernel.inl.

/// The sums of `lanes` cells of `Size` weights each. Past the tile's end they are 0.
template <int Size>
[[KVCACHE_ALWAYS_INLINE]] inline vec cell_sums(const float* weights, int column) noexcept {
  if (column >= tile_tokens) return splat(0);
  if constexpr (Size == 1) {
    return load(weights + column);
  } else {
    return add_pairs(cell_sums<Size / 2>(weights, column), cell_sums<Size / 2>(weights, column + Size / 2 * lanes));
  }
}

/// Keeps one query's sum of weights for each cell of a tile, and the maximum that they are relative to.
template <int Size = subtile_tokens>
inline void note_cells(const float* weights, float maximum, int cell_size, float* sums, float* maxima) noexcept {
  if constexpr (Size > 1) {
    if (cell_size != Size) return note_cells<Size / 2>(weights, maximum, cell_size, sums, maxima);
  }
  constexpr int cells = tile_tokens / Size;
  for (int cell = 0; cell < cells; cell += lanes) {
    float found[2][lanes];
    store(found[0], cell_sums<Size>(weights + std::int64_t{cell} * Size, 0));
    store(found[1], splat(maximum));
    std::memcpy(sums + cell, found[0], sizeof(float) * lesser(cells, lanes));
    std::memcpy(maxima + cell, found[1], sizeof(float) * lesser(cells, lanes));
  }
}

/// For each of the unit's observed queries in one head. `cells` is the tile's first.
[[KVCACHE_NOINLINE]] inline void note_mass(const work_item& unit, const float* weights, const float* states,
                                           const attention_shape& shape, float* cells) noexcept {
  for (std::int64_t query = unit.queries - unit.observed; query < unit.queries;
       ++query, cells += std::int64_t{2} * unit.cells) {
    note_cells(weights + query * tile_tokens, states[query * shape.state_stride() + shape.maximum_offset()],
               shape.cell_size(), cells, cells + unit.cells);
  }
}

/// Turns a query's sums into shares of its attention. One that `continues` its token's group adds those of the query
/// before it, so that the last holds them all. `cells` is a multiple of the lanes.
inline void share_out(float* sums, int cells, float log_sum_exp, bool continues) noexcept {
  const vec denominator = splat(log_sum_exp * log2_e);
  for (int cell = 0; cell < cells; cell += lanes) {
    const vec excess = minimum(subtract(load(sums + cells + cell), denominator), splat(0));
    const vec earlier = continues ? load(sums + cell - std::int64_t{2} * cells) : splat(0);
    store(sums + cell, multiply_add(load(sums + cell), exp2(excess), earlier));
  }
}
