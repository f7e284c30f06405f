// The two matrix products, a few queries at a time with their sums in registers. Each sum is one
// chain in a fixed order, so it does not depend on how queries are grouped. Part of kernel.inl.

/// How many vectors each of `rows` queries sums at once.
constexpr int vectors_for(int rows) noexcept { return accumulators / rows >= 4 ? 4 : 2; }

/// From the codes of staged keys to their values. The codes of other formats pass as they are.
template <class Format>
[[gnu::always_inline]] inline vec in_range(vec codes, [[maybe_unused]] const strip_ranges<Format>& ranges,
                                           [[maybe_unused]] int strip, [[maybe_unused]] std::int64_t channel) noexcept {
  if constexpr (staged_format<Format>)
    return multiply_add(codes, splat(ranges.steps[strip][channel]), splat(ranges.centres[strip][channel]));
  return codes;
}

/// logits (+)= scales × (queries · keys)
template <class Code, class Prefetcher, class Format = f32>
struct score_product {
  key_strips<Code> keys;
  strip_ranges<Format> ranges;
  int width;
  const float* scales;
  const float* queries;  // [query / most_rows][channel][query % most_rows]
  std::int64_t query_stride;
  float* logits;
  bool adds;
  Prefetcher prefetch;

  static int turns(int rows, int width) noexcept { return width * (tile_vectors / vectors_for(rows)); }

  template <int Rows>
  void run(std::int64_t first_query) noexcept {
    constexpr int vectors = vectors_for(Rows);
    Prefetcher ahead = prefetch;
    for (int first = 0; first < tile_tokens; first += vectors * lanes) {
      const Code* columns[std::size_t{vectors}];
      vec sums[std::size_t{Rows}][std::size_t{vectors}];
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v) {
        const int column = first + v * lanes;
        columns[v] = keys.strip[column / strip_tokens] + column % strip_tokens;
#pragma GCC unroll 4
        for (int r = 0; r < Rows; ++r) sums[r][v] = splat(0);
      }

      const float* query = queries + first_query * query_stride;
      const float* const end = query + std::int64_t{width} * most_rows;
      for (std::int64_t offset = 0, channel = 0; query != end;
           query += most_rows, offset += keys.channel_stride, ++channel) {
        ahead.turn();
        vec key[std::size_t{vectors}];
#pragma GCC unroll 4
        for (int v = 0; v < vectors; ++v)
          key[v] =
              in_range(load(columns[v] + offset), ranges, first / strip_tokens + v * lanes / strip_tokens, channel);
#pragma GCC unroll 4
        for (int r = 0; r < Rows; ++r) {
          const vec factor = splat(query[r]);
#pragma GCC unroll 4
          for (int v = 0; v < vectors; ++v) sums[r][v] = multiply_add(factor, key[v], sums[r][v]);
        }
      }

#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
        for (std::int64_t v = 0; v < vectors; ++v) {
          float* logit = logits + (first_query + r) * tile_tokens + first + v * lanes;
          store(logit, multiply_add(sums[r][v], load(scales + first + v * lanes), adds ? load(logit) : splat(0)));
        }
      }
    }
    prefetch = ahead;
  }
};

/// states = corrections × states + weights · values
template <class Code, class Prefetcher>
struct value_product {
  const value_pieces<Code>& values;
  int width;  // a multiple of `lanes`
  const float* weights;
  const float* corrections;
  float* states;
  std::int64_t state_stride;
  Prefetcher prefetch;

  static int turns(int rows, int width) noexcept {
    const int step = vectors_for(rows) * lanes;
    return tile_tokens * (width / step + width % step / lanes);
  }

  template <int Rows>
  void run(std::int64_t first_query) noexcept {
    constexpr int vectors = vectors_for(Rows);
    int channel = 0;
    for (; channel + vectors * lanes <= width; channel += vectors * lanes) sum<Rows, vectors>(first_query, channel);
    for (; channel < width; channel += lanes) sum<Rows, 1>(first_query, channel);
  }

  template <int Rows, int Vectors>
  void sum(std::int64_t first_query, int channel) noexcept {
    float* state = states + first_query * state_stride + channel;
    vec sums[std::size_t{Rows}][std::size_t{Vectors}];
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) {
      const vec correction = load(corrections + (first_query + r) * widest_vector);
#pragma GCC unroll 4
      for (std::int64_t v = 0; v < Vectors; ++v)
        sums[r][v] = multiply(load(state + r * state_stride + v * lanes), correction);
    }

    Prefetcher ahead = prefetch;
    for (int index = 0; index < values.pieces.size(); ++index) {
      const Code* row = values.first_row[index] + channel;
      const float* weight = weights + first_query * tile_tokens + values.pieces[index].column;
      const float* const end = weight + values.pieces[index].tokens;
      for (std::int64_t offset = 0; weight != end; ++weight, offset += values.token_stride) {
        ahead.turn();
        vec value[std::size_t{Vectors}];
#pragma GCC unroll 4
        for (std::int64_t v = 0; v < Vectors; ++v) value[v] = load(row + offset + v * lanes);
#pragma GCC unroll 4
        for (std::int64_t r = 0; r < Rows; ++r) {
          const vec factor = splat(weight[r * tile_tokens]);
#pragma GCC unroll 4
          for (std::int64_t v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(factor, value[v], sums[r][v]);
        }
      }
    }
    prefetch = ahead;

#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (std::int64_t v = 0; v < Vectors; ++v) store(state + r * state_stride + v * lanes, sums[r][v]);
    }
  }
};

template <class Product>
[[gnu::noinline]] void run_product(Product& product, int queries) noexcept {
  int first = 0;
  for (; first + most_rows <= queries; first += most_rows) product.template run<most_rows>(first);
  if (queries - first == 3) product.template run<3>(first);
  if (queries - first == 2) product.template run<2>(first);
  if (queries - first == 1) product.template run<1>(first);
}

/// How often `run_product` turns the prefetcher.
template <class Product>
int turns_of(int queries, int width) noexcept {
  const int rest = queries % most_rows;
  return queries / most_rows * Product::turns(most_rows, width) + (rest != 0 ? Product::turns(rest, width) : 0);
}
