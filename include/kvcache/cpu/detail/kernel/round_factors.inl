// Folds a plane's scales into the *factors* (the queries or weights that multiply its codes), and rounds the results
// for the dot-product instructions. Part of dots.inl.

/// A subtile of each query's factors, once they are rounded.
template <int Rows>
using factor_subtile = std::byte[std::size_t{Rows}][32];

/// The rounded factors of a few queries. The true value of a sum of their products with codes is sum × sum scale +
/// bias.
template <class Code, int Rows>
struct rounded_factors {
  using ops = codec<Code>;

  vec sum_scales[std::size_t{Rows}];
  vec biases[std::size_t{Rows}];
  vec inverses[std::size_t{Rows}];  ///< 1 ÷ `sum_scales`
  vec squares[std::size_t{Rows}];   ///< For 4-bit keys: the sum of the scaled factors' squares.
  alignas(64) factor_subtile<Rows> subtiles[max_dot_rows / subtile_tokens];

  /// Multiplies the factors by `scales`, and rounds them so that each query's largest becomes `ops::largest_factor`. A
  /// NaN factor makes its query's sum scale NaN. With `HasCentres`, `count` centres follow the scales in memory.
  template <bool HasCentres>
  [[KVCACHE_ALWAYS_INLINE]] void fold(const float* factors, std::int64_t stride, int count,
                                      const float* scales) noexcept {
    constexpr float min_magnitude = 0x1p-110F;  // keeps the inverse of the sum scale finite
    vec largest[std::size_t{Rows}];
    vec centred[std::size_t{Rows}];
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      largest[r] = splat(min_magnitude);
      centred[r] = splat(0);
    }
    for (std::int64_t i = 0; i < count; i += lanes) {
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
        const vec factor = load(factors + r * stride + i);
        largest[r] = larger(largest[r], magnitude(multiply(factor, load(scales + i))));
        if constexpr (HasCentres) centred[r] = multiply_add(factor, load(scales + count + i), centred[r]);
      }
    }
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      largest[r] = largest_of_lanes(largest[r]);
      sum_scales[r] = multiply(largest[r], splat(1 / ops::largest_factor));
      inverses[r] = divide(splat(ops::largest_factor), largest[r]);
      biases[r] = centred[r];
    }

    words totals[std::size_t{Rows}]{};
    round<HasCentres && std::is_same_v<Code, nibble_pair>>(factors, stride, count, scales, totals);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      if constexpr (ops::code_offset != 0)
        biases[r] = multiply_add(to_floats(totals[r]), multiply(sum_scales[r], splat(-ops::code_offset)), biases[r]);
      if constexpr (HasCentres || ops::code_offset != 0) biases[r] = sum_of_lanes(biases[r]);
    }
  }

  /// For bf16 codes, which have no scales: divides the factors by `scale`, and rounds them.
  [[KVCACHE_ALWAYS_INLINE]] void divide_by(const float* factors, std::int64_t stride, int count, float scale) noexcept {
    words totals[std::size_t{Rows}]{};
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      sum_scales[r] = splat(scale);
      inverses[r] = splat(1 / scale);
      biases[r] = splat(0);
    }
    round<false>(factors, stride, count, nullptr, totals);
  }

  /// Whether a few outliers have left the other factors so few bits that rounding them could add a quarter to the
  /// codes' own error. The added fraction is about the codes' root mean square, at most 4.6, ÷ that of the factors.
  [[nodiscard, KVCACHE_ALWAYS_INLINE]] bool is_coarse(int row, int count) const noexcept {
    constexpr float min_root_mean_square = 19;
    return first_lane(squares[row]) < min_root_mean_square * min_root_mean_square * static_cast<float>(count);
  }

 private:
  template <bool SumsSquares>
  [[KVCACHE_ALWAYS_INLINE]] void round(const float* factors, std::int64_t stride, int count,
                                       [[maybe_unused]] const float* scales, words* totals) noexcept {
    [[maybe_unused]] vec sums[std::size_t{Rows}]{};
    auto* to = subtiles;
    for (std::int64_t i = 0; i < count; i += subtile_tokens, ++to) {
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
        subtile scaled = load_subtile(factors + r * stride + i);
#pragma GCC unroll 4
        for (std::int64_t v = 0; v < subtile_vectors; ++v) {
          if constexpr (integer_code<Code>) scaled.part[v] = multiply(scaled.part[v], load(scales + i + v * lanes));
          scaled.part[v] = multiply(scaled.part[v], inverses[r]);
          if constexpr (SumsSquares) sums[r] = multiply_add(scaled.part[v], scaled.part[v], sums[r]);
        }
        ops::store_factors((*to)[r], scaled, totals[r]);
      }
    }
    if constexpr (SumsSquares) {
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) squares[r] = sum_of_lanes(sums[r]);
    }
  }

  template <int Distance = lanes / 2>
  [[KVCACHE_ALWAYS_INLINE]] static vec largest_of_lanes(vec a) noexcept {
    a = larger(a, swap_lanes<Distance>(a));
    if constexpr (Distance > 1) a = largest_of_lanes<Distance / 2>(a);
    return a;
  }
};
