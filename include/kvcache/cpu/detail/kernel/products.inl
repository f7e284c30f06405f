// The two matrix products, a few queries at a time with their sums in registers. Each sum is one
// chain in a fixed order, so it does not depend on how queries are grouped. Part of kernel.inl.

/// How many subtiles each of `rows` queries sums at once.
constexpr int subtiles_for(int rows) noexcept {
  const int most = accumulators / (rows * subtile_vectors);
  if (most >= 4) return 4;
  return most >= 2 ? 2 : 1;
}

/// In place, a turn of a product's loop reads this many subtiles, and takes one turn of its `fetch_list`. Few other
/// instructions then come between the multiplications, which counts most when a core is shared.
inline constexpr int turn_subtiles = tile_tokens / subtile_tokens;

/// An offset in bytes takes no instruction of its own, since an address can be the sum of two registers.
template <class Code>
[[nodiscard, KVCACHE_ALWAYS_INLINE]] inline const Code* moved(const Code* codes, std::int64_t bytes) noexcept {
  return reinterpret_cast<const Code*>(reinterpret_cast<const std::byte*>(codes) + bytes);
}

template <int Rows, int Subtiles>
struct subtile_sums {
  vec sums[std::size_t{Rows}][std::size_t{Subtiles}][std::size_t{subtile_vectors}];

  [[KVCACHE_ALWAYS_INLINE]] void clear() noexcept {
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Subtiles * subtile_vectors; ++i)
      sums[i / (Subtiles * subtile_vectors)][i / subtile_vectors % Subtiles][i % subtile_vectors] = splat(0);
  }

  /// Row r gains `codes` times `factors[r × stride]`.
  [[KVCACHE_ALWAYS_INLINE]] void add(int index, const subtile& codes, const float* factors,
                                     std::int64_t stride) noexcept {
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const vec factor = splat(factors[r * stride]);
#pragma GCC unroll 4
      for (int v = 0; v < subtile_vectors; ++v)
        sums[r][index][v] = settled(multiply_add(factor, codes.part[v], sums[r][index][v]));
    }
  }

  /// The same from memory. Where the sums and factors leave just one register, it loads a vector at a time.
  template <class Code>
  [[KVCACHE_ALWAYS_INLINE]] void add(int index, const Code* codes, const float* factors, std::int64_t stride) noexcept {
    if constexpr (Rows == 3 && Subtiles > 1 && requires { load_vector(codes); }) {
#pragma GCC unroll 4
      for (int v = 0; v < subtile_vectors; ++v) {
        const vec part = load_vector(codes + v * lanes);
#pragma GCC unroll 3
        for (int r = 0; r < Rows; ++r)
          sums[r][index][v] = settled(multiply_add(splat(factors[r * stride]), part, sums[r][index][v]));
      }
    } else {
      add(index, load_subtile(codes), factors, stride);
    }
  }
};

/// logits (+)= scales × (queries · keys). With `HasRanges`, a key is code × step + centre.
template <class Code, bool IsInPlace, bool HasRanges = false>
struct score_product {
  static constexpr bool is_in_place = IsInPlace;

  key_subtiles<Code> keys;
  subtile_ranges ranges;
  int width;
  const float* scales;
  const float* queries;
  std::int64_t query_stride;
  float* logits;
  bool adds;
  fetch_list ahead;
  int all_queries;

  template <int Rows>
  void run(int first_query, int end_query) noexcept {
    constexpr int subtiles = subtiles_for(Rows);
    const int share = ceil_div(width * Rows * subtiles, all_queries * tile_subtiles);
    for (int first = 0; first < tile_subtiles; first += subtiles) {
      for (int query = first_query; query < end_query; query += Rows) {
        if constexpr (!IsInPlace) ahead.fetch_some(share);
        sum<Rows, subtiles>(query, first);
      }
    }
  }

  /// `offset` is that of `channel` in a subtile, in bytes, and moves on.
  template <int Steps, int Rows, int Subtiles>
  [[KVCACHE_ALWAYS_INLINE]] void add_channels(subtile_sums<Rows, Subtiles>& tile, const float* query,
                                              std::int64_t first, std::int64_t channel,
                                              std::int64_t& offset) const noexcept {
#pragma GCC unroll 4
    for (int i = 0; i < Steps * Subtiles; ++i) {
      const std::int64_t s = first + i % Subtiles;
      const std::int64_t at = channel + i / Subtiles;
      const Code* const codes = moved(keys.first[s], offset);
      if (i % Subtiles == Subtiles - 1)
        offset += (IsInPlace ? keys.channel_stride : subtile_tokens) * std::int64_t{sizeof(Code)};
      if constexpr (HasRanges) {
        tile.add(i % Subtiles, in_range(load_subtile(codes), ranges.steps[s][at], ranges.centres[s][at]), query + at,
                 query_stride);
      } else {
        tile.add(i % Subtiles, codes, query + at, query_stride);
      }
    }
  }

  template <int Rows, int Subtiles>
  [[KVCACHE_ALWAYS_INLINE]] void sum(std::int64_t first_query, std::int64_t first) const noexcept {
    subtile_sums<Rows, Subtiles> tile;
    tile.clear();

    const float* const query = queries + first_query * query_stride;
    std::int64_t offset = 0;
    if constexpr (IsInPlace) {
      const fetch_turn* turn = ahead.next + first * (width / tile_subtiles);
      for (std::int64_t channel = 0; channel < width; channel += turn_subtiles / Subtiles) {
        ahead.take<Rows>(turn++, sizeof(Code));
        add_channels<turn_subtiles / Subtiles>(tile, query, first, channel, offset);
      }
    } else if constexpr (Rows == max_rows) {
      // Unrolled by `add_channels`, g++ would run out of registers. Smaller groups are rare, and not worth the code.
#pragma GCC unroll 2
      for (std::int64_t channel = 0; channel < width; ++channel) add_channels<1>(tile, query, first, channel, offset);
    } else {
      for (std::int64_t channel = 0; channel < width; ++channel) add_channels<1>(tile, query, first, channel, offset);
    }

    float* const logit = logits + first_query * tile_tokens + first * subtile_tokens;
    const float* const scale = scales + first * subtile_tokens;
    const float* const earlier = adds ? logit : no_logits.data();
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 16
      for (int v = 0; v < Subtiles * subtile_vectors; ++v) {
        const int at = r * tile_tokens + v * lanes;
        store(logit + at, multiply_add(tile.sums[r][v / subtile_vectors][v % subtile_vectors],
                                       load(scale + std::int64_t{v} * lanes), load(earlier + at)));
      }
    }
  }
};

/// states = corrections × states + weights · values. Here a subtile is 16 channels of one token.
template <class Format, bool IsInPlace>
struct value_product {
  static constexpr bool is_in_place = IsInPlace;
  using code = typename packing<Format>::stored;

  const value_runs<code>& values;
  int units;  // a whole number of subtiles
  const float* weights;
  const float* corrections;
  float* states;
  std::int64_t state_stride;
  fetch_list ahead;
  int all_queries;

  template <int Rows>
  void run(int first_query, int end_query) noexcept {
    constexpr int subtiles = subtiles_for(Rows);
    constexpr int step = subtiles / fields<Format> * subtile_tokens;
    const int share = ceil_div(subtile_tokens * Rows * subtiles, all_queries);
    int unit = 0;
    for (; subtiles > 1 && unit + step <= units; unit += step) {
      for (int query = first_query; query < end_query; query += Rows) sum<Rows, subtiles, 0>(query, unit, share);
    }
    for (; unit < units; unit += subtile_tokens) {
      for (int query = first_query; query < end_query; query += Rows) {
        sum<Rows, 1, 0>(query, unit, share);
        if constexpr (nibble_format<Format>) sum<Rows, 1, 1>(query, unit, share);
      }
    }
  }

  /// The subtiles take the fields in turn, from `FirstField`, so that both halves of a byte share a load. `offset` is
  /// that of the first token's row, in bytes, and moves on.
  template <int Steps, int FirstField, int Rows, int Subtiles>
  [[KVCACHE_ALWAYS_INLINE]] void add_tokens(subtile_sums<Rows, Subtiles>& tile, const float* weight,
                                            const code* first_row, std::int64_t& offset) const noexcept {
#pragma GCC unroll 4
    for (int i = 0; i < Steps * Subtiles; ++i) {
      const int s = i % Subtiles;
      const code* codes = moved(first_row, offset) + s / fields<Format> * subtile_tokens;
      if (s == Subtiles - 1) offset += values.token_stride * std::int64_t{sizeof(code)};
      if (fields<Format> == 1 || (FirstField + s) % 2 == 0) {
        tile.add(s, reinterpret_cast<const field_code<Format, 0>*>(codes), weight + i / Subtiles, tile_tokens);
      } else {
        tile.add(s, reinterpret_cast<const field_code<Format, 1>*>(codes), weight + i / Subtiles, tile_tokens);
      }
    }
  }

  template <int Rows, int Subtiles, int FirstField>
  [[KVCACHE_ALWAYS_INLINE]] void sum(std::int64_t first_query, int unit, [[maybe_unused]] int share) noexcept {
    // The few channels that are left over from wider passes are not worth unrolling.
    constexpr bool fetches = IsInPlace && Subtiles == subtiles_for(Rows);
    if constexpr (!IsInPlace) ahead.fetch_some(share);
    const fetch_turn* turn = IsInPlace ? ahead.next + unit * fields<Format> + FirstField * subtile_tokens : nullptr;
    if constexpr (IsInPlace && !fetches)
      fetch_list{ahead.starts, turn, ahead.end, ahead.lines}.fetch_some(subtile_tokens);
    subtile_sums<Rows, Subtiles> tile;
    tile.clear();

    for (int index = 0; index < values.count; ++index) {
      const float* weight = weights + first_query * tile_tokens + values.runs[index].first_column;
      const float* const end = weights + first_query * tile_tokens + values.runs[index].end_column;
      const code* const first_row = values.runs[index].first_row + unit;
      std::int64_t offset = 0;
      if constexpr (fetches) {
        for (; weight != end; weight += turn_subtiles / Subtiles) {
          ahead.take<Rows>(turn++, sizeof(code));
          add_tokens<turn_subtiles / Subtiles, FirstField>(tile, weight, first_row, offset);
        }
      } else if constexpr (Rows == max_rows) {  // NOLINT(bugprone-branch-clone): the pragma differs
#pragma GCC unroll 2
        for (; weight != end; ++weight) add_tokens<1, FirstField>(tile, weight, first_row, offset);
      } else {
        for (; weight != end; ++weight) add_tokens<1, FirstField>(tile, weight, first_row, offset);
      }
    }

    // The states come last, so that no sum waits for them to load.
    float* state = states + first_query * state_stride + (unit + FirstField * units);
    const float* const factors = corrections + first_query * widest_vector;
    const std::int64_t stride = state_stride;
    const int field_stride = units;
#pragma GCC unroll 6
    for (std::int64_t r = 0; r < Rows; ++r, state += stride) {
      const vec correction = load(factors + r * widest_vector);
#pragma GCC unroll 16
      for (int v = 0; v < Subtiles * subtile_vectors; ++v) {
        float* const at = state + channel_of(v, field_stride);
        store(at, multiply_add(load(at), correction, tile.sums[r][v / subtile_vectors][v % subtile_vectors]));
      }
    }
  }

  [[nodiscard, KVCACHE_ALWAYS_INLINE]] static int channel_of(int vector, int field_stride) noexcept {
    const int index = vector / subtile_vectors;
    return index % fields<Format> * field_stride + index / fields<Format> * subtile_tokens +
           vector % subtile_vectors * lanes;
  }
};

/// Takes `Rows` queries at a time, and the rest in smaller groups. In place, each group converts every code again,
/// so 3 is a group of its own.
template <class Product, int Rows = Product::is_in_place ? 4 : max_rows>
[[KVCACHE_NOINLINE]] void run_product(Product& product, int queries, int first = 0) noexcept {
  const int end = queries - (queries - first) % Rows;
  if (first < end) product.template run<Rows>(first, end);
  if constexpr (Rows > 1) {
    constexpr int fewer = Product::is_in_place || Rows == 2 ? Rows - 1 : Rows - 2;
    if (end < queries) run_product<Product, fewer>(product, queries, end);
  }
}
