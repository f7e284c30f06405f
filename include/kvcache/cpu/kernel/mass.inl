// Attention mass, from weights that the softmax has anyway. Part of kernel.inl.

/// Keeps one query's sum of weights for each cell of a tile, and the maximum that they are relative to.
inline void note_cells(const float* weights, float maximum, int cell_size, float* sums, float* maxima) noexcept {
  if (cell_size != strip_tokens) {
    for (const float* const end = weights + tile_tokens; weights != end; *maxima++ = maximum) {
      float sum = 0;
      for (int key = 0; key < cell_size; ++key) sum += *weights++;
      *sums++ = sum;
    }
    return;
  }
#pragma GCC unroll 4
  for (int strip = 0; strip < tile_strips; ++strip, weights += strip_tokens) {
    vec sum = load(weights);
    for (int column = lanes; column < strip_tokens; column += lanes) sum = add(sum, load(weights + column));
    sums[strip] = first_lane(sum_of_lanes(sum));
    maxima[strip] = maximum;
  }
}

/// Turns a query's sums into shares of its attention. `cells` is a multiple of the lanes.
inline void share_out(float* sums, int cells, float log_sum_exp) noexcept {
  const vec denominator = splat(log_sum_exp * log2_e);
  for (int cell = 0; cell < cells; cell += lanes) {
    const vec excess = minimum(subtract(load(sums + cells + cell), denominator), splat(0));
    store(sums + cell, multiply(load(sums + cell), exp2(excess)));
  }
}
