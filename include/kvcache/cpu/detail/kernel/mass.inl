// Attention mass, from the weights that the softmax computes anyway. Weights are summed over *bins* of adjacent keys,
// and normalized once the softmax's denominator is known. Part of kernel.inl.

/// The sums of `lanes` bins of `Size` weights each. Past the tile's end they are 0.
template <int Size>
[[KVCACHE_ALWAYS_INLINE]] inline vec bin_sums(const float* weights, int column) noexcept {
  if (column >= tile_tokens) return splat(0);
  if constexpr (Size == 1) {
    return load(weights + column);
  } else {
    return add_pairs(bin_sums<Size / 2>(weights, column), bin_sums<Size / 2>(weights, column + Size / 2 * lanes));
  }
}

/// Records one query's sum of weights for each bin of a tile, and the running maximum that they are relative to.
template <int Size = subtile_tokens>
inline void record_bins(const float* weights, float maximum, int bin_size, float* sums, float* maxima) noexcept {
  if constexpr (Size > 1) {
    if (bin_size != Size) return record_bins<Size / 2>(weights, maximum, bin_size, sums, maxima);
  }
  constexpr int bins = tile_tokens / Size;
  for (int bin = 0; bin < bins; bin += lanes) {
    float found[2][lanes];
    store(found[0], bin_sums<Size>(weights + std::int64_t{bin} * Size, 0));
    store(found[1], splat(maximum));
    std::memcpy(sums + bin, found[0], sizeof(float) * lesser(bins, lanes));
    std::memcpy(maxima + bin, found[1], sizeof(float) * lesser(bins, lanes));
  }
}

/// Records a tile's bins for each of the item's observed queries in one head. `bins` points at the tile's first.
[[KVCACHE_NOINLINE]] inline void record_mass(const work_item& item, const float* weights, const float* states,
                                             const attention_shape& shape, float* bins) noexcept {
  for (std::int64_t query = item.queries - item.observed; query < item.queries;
       ++query, bins += std::int64_t{2} * item.bins) {
    record_bins(weights + query * tile_tokens, states[query * shape.state_stride() + shape.maximum_offset()],
                shape.bin_size(), bins, bins + item.bins);
  }
}

/// Turns a query's sums into shares of its attention. If the query `continues` its token's group of heads, the previous
/// query's shares are added, so that the group's last query holds the total. `bins` is a multiple of `lanes`.
inline void normalize_mass(float* sums, int bins, float log_sum_exp, bool continues) noexcept {
  const vec denominator = splat(log_sum_exp * log2_e);
  for (int bin = 0; bin < bins; bin += lanes) {
    const vec excess = minimum(subtract(load(sums + bins + bin), denominator), splat(0));
    const vec earlier = continues ? load(sums + bin - std::int64_t{2} * bins) : splat(0);
    store(sums + bin, multiply_add(load(sums + bin), exp2(excess), earlier));
  }
}
