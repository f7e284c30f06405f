// The two matrix products, a few queries at a time with their sums in registers. Each sum is one
// chain in a fixed order, so it does not depend on how queries are grouped. Part of kernel.inl.

/// How many strips each of `rows` queries sums at once.
constexpr int strips_for(int rows) noexcept {
  const int most = accumulators / (rows * strip_vectors);
  if (most >= 4) return 4;
  return most >= 2 ? 2 : 1;
}

/// A product that reads the pool prefetches after this many steps, in which it reads about four cache lines.
template <class Code>
constexpr int steps_a_fetch(int strips) noexcept {
  return std::max(1, strip_tokens / (strips * int{sizeof(Code)}));
}

/// The work of a whole product, for its prefetcher: a step of one query over one strip counts 1.
constexpr std::int64_t product_work(int queries, int width) noexcept {
  return std::int64_t{queries} * width * tile_strips;
}

template <int Rows, int Strips>
struct strip_sums {
  vec sums[std::size_t{Rows}][std::size_t{Strips}][std::size_t{strip_vectors}];

  /// Row r gains `codes` times `factors[r × stride]`.
  [[gnu::always_inline]] void add(int index, const strip& codes, const float* factors, std::int64_t stride) noexcept {
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const vec factor = splat(factors[r * stride]);
#pragma GCC unroll 4
      for (int v = 0; v < strip_vectors; ++v)
        sums[r][index][v] = multiply_add(factor, codes.part[v], sums[r][index][v]);
    }
  }
};

/// logits (+)= scales × (queries · keys). With `HasRanges`, a key is code × step + centre.
template <class Code, bool IsInPlace, bool HasRanges = false>
struct score_product {
  static constexpr bool is_in_place = IsInPlace;

  key_strips<Code> keys;
  strip_ranges ranges;
  int width;
  const float* scales;
  const float* queries;
  std::int64_t query_stride;
  float* logits;
  bool adds;
  prefetcher& ahead;

  template <int Rows>
  void run(int first_query, int end_query) noexcept {
    for (int first = 0; first < tile_strips; first += strips_for(Rows)) {
      for (int query = first_query; query < end_query; query += Rows) sum<Rows, strips_for(Rows)>(query, first);
    }
  }

  template <int Rows, int Strips>
  [[gnu::always_inline]] void sum(std::int64_t first_query, int first) noexcept {
    constexpr int steps = steps_a_fetch<Code>(Strips);
    if constexpr (!IsInPlace) ahead.advance(std::int64_t{Rows} * Strips * width);
    strip_sums<Rows, Strips> tile;
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Strips * strip_vectors; ++i)
      tile.sums[i / (Strips * strip_vectors)][i / strip_vectors % Strips][i % strip_vectors] = splat(0);

    const float* const query = queries + first_query * query_stride;
    const std::int64_t row_stride = query_stride;
    const std::int64_t channel_stride = keys.channel_stride;
    for (std::int64_t channel = 0, offset = 0, end = width; channel < end; ++channel, offset += channel_stride) {
      if (IsInPlace && channel % steps == 0) [[unlikely]]
        ahead.advance(Rows * Strips * steps);
#pragma GCC unroll 4
      for (int s = 0; s < Strips; ++s) {
        strip key = load_strip(keys.first[first + s] + offset);
        if constexpr (HasRanges) key = in_range(key, ranges.steps[first + s][channel], ranges.centres[first + s][channel]);
        tile.add(s, key, query + channel, row_stride);
      }
    }

#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 16
      for (int v = 0; v < Strips * strip_vectors; ++v) {
        const int column = first * strip_tokens + v * lanes;
        float* logit = logits + (first_query + r) * tile_tokens + column;
        store(logit, multiply_add(tile.sums[r][v / strip_vectors][v % strip_vectors], load(scales + column),
                                  adds ? load(logit) : splat(0)));
      }
    }
  }
};

/// states = corrections × states + weights · values. Here a strip is 16 channels of one token.
template <class Format, bool IsInPlace>
struct value_product {
  static constexpr bool is_in_place = IsInPlace;
  using code = typename packing<Format>::stored;

  const value_runs<code>& values;
  int units;  // a whole number of strips
  const float* weights;
  const float* corrections;
  float* states;
  std::int64_t state_stride;
  prefetcher& ahead;

  template <int Rows>
  void run(int first_query, int end_query) noexcept {
    constexpr int strips = strips_for(Rows);
    constexpr int step = strips / fields<Format> * strip_tokens;
    int unit = 0;
    for (; strips > 1 && unit + step <= units; unit += step) {
      for (int query = first_query; query < end_query; query += Rows) sum<Rows, strips, 0>(query, unit);
    }
    for (; unit < units; unit += strip_tokens) {
      for (int query = first_query; query < end_query; query += Rows) {
        sum<Rows, 1, 0>(query, unit);
        if constexpr (nibble_format<Format>) sum<Rows, 1, 1>(query, unit);
      }
    }
  }

  /// The strips take the fields in turn, from `FirstField`, so that both halves of a byte share a load.
  template <int Rows, int Strips, int FirstField>
  [[gnu::always_inline]] void sum(std::int64_t first_query, int unit) noexcept {
    constexpr int steps = steps_a_fetch<code>(ceil_div(Strips, fields<Format>));
    if constexpr (!IsInPlace) ahead.advance(Rows * Strips * tile_tokens);
    float* const state = states + first_query * state_stride + unit;
    strip_sums<Rows, Strips> tile;
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const vec correction = load(corrections + (first_query + r) * widest_vector);
#pragma GCC unroll 16
      for (int v = 0; v < Strips * strip_vectors; ++v) {
        tile.sums[r][v / strip_vectors][v % strip_vectors] =
            multiply(load(state + r * state_stride + channel_of(FirstField * strip_vectors + v)), correction);
      }
    }

    const float* const weight = weights + first_query * tile_tokens;
    const std::int64_t token_stride = values.token_stride;
    for (int index = 0; index < values.count; ++index) {
      const auto [first_row, first_column, end_column] = values.runs[index];
      for (std::int64_t column = first_column, offset = unit; column < end_column; ++column, offset += token_stride) {
        if (IsInPlace && column % steps == 0) [[unlikely]]
          ahead.advance(Rows * Strips * steps);
#pragma GCC unroll 4
        for (int s = 0; s < Strips; ++s) {
          const code* codes = first_row + offset + s / fields<Format> * strip_tokens;
          tile.add(s,
                   (FirstField + s) % fields<Format> == 0
                       ? load_strip(reinterpret_cast<const field_code<Format, 0>*>(codes))
                       : load_strip(reinterpret_cast<const field_code<Format, 1>*>(codes)),
                   weight + column, tile_tokens);
        }
      }
    }

#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 16
      for (int v = 0; v < Strips * strip_vectors; ++v) {
        store(state + r * state_stride + channel_of(FirstField * strip_vectors + v),
              tile.sums[r][v / strip_vectors][v % strip_vectors]);
      }
    }
  }

  [[nodiscard, gnu::always_inline]] int channel_of(int vector) const noexcept {
    const int index = vector / strip_vectors;
    return index % fields<Format> * units + index / fields<Format> * strip_tokens + vector % strip_vectors * lanes;
  }
};

/// Takes `Rows` queries at a time, and the rest in smaller groups. In place, each group converts every code again,
/// so 3 is a group of its own.
template <class Product, int Rows = Product::is_in_place ? 4 : most_rows>
[[gnu::noinline]] void run_product(Product& product, int queries, int first = 0) noexcept {
  const int end = queries - (queries - first) % Rows;
  if (first < end) product.template run<Rows>(first, end);
  if constexpr (Rows > 1) {
    constexpr int fewer = Product::is_in_place || Rows == 2 ? Rows - 1 : Rows - 2;
    if (end < queries) run_product<Product, fewer>(product, queries, end);
  }
}
