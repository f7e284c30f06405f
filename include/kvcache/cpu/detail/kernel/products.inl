// The two matrix products, a few queries at a time with their sums in registers. Each sum is one
// chain in a fixed order, so it does not depend on how queries are grouped. Part of kernel.inl.

/// How many subtiles each of `rows` queries sums at once.
constexpr int subtiles_for(int rows) noexcept {
  const int fitting = accumulators / (rows * subtile_vectors);
  if (fitting >= 4) return 4;
  return fitting >= 2 ? 2 : 1;
}

/// A product that reads the pool in place loads this many subtiles in each loop iteration, and issues one prefetch
/// step. Few other instructions then come between the multiplications, which matters most when threads share a core.
inline constexpr int iteration_subtiles = tile_tokens / subtile_tokens;

/// Advances a pointer by bytes. That takes no instruction of its own, since an address can be the sum of two registers.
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
        sums[r][index][v] = in_register(multiply_add(factor, codes.part[v], sums[r][index][v]));
    }
  }

  /// The same, loading the codes from memory. If the sums and factors leave only one register free, it loads one vector
  /// at a time.
  template <class Code>
  [[KVCACHE_ALWAYS_INLINE]] void add(int index, const Code* codes, const float* factors, std::int64_t stride) noexcept {
    if constexpr (Rows == 3 && Subtiles > 1 && requires { load_vector(codes); }) {
#pragma GCC unroll 4
      for (int v = 0; v < subtile_vectors; ++v) {
        const vec part = load_vector(codes + v * lanes);
#pragma GCC unroll 3
        for (int r = 0; r < Rows; ++r)
          sums[r][index][v] = in_register(multiply_add(splat(factors[r * stride]), part, sums[r][index][v]));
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
  prefetch_list ahead;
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

  /// Adds `Steps` channels to the sums. `offset` is the byte offset of `channel` within a subtile, and is advanced.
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
        tile.add(i % Subtiles, dequantize(load_subtile(codes), ranges.steps[s][at], ranges.centres[s][at]), query + at,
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
      const prefetch_step* prefetch = ahead.next + first * (width / tile_subtiles);
      for (std::int64_t channel = 0; channel < width; channel += iteration_subtiles / Subtiles) {
        ahead.issue<Rows>(prefetch++, sizeof(Code));
        add_channels<iteration_subtiles / Subtiles>(tile, query, first, channel, offset);
      }
    } else if constexpr (Rows == max_rows) {
      // If `add_channels` did the unrolling, g++ would run out of registers. Smaller groups are too rare to unroll.
#pragma GCC unroll 2
      for (std::int64_t channel = 0; channel < width; ++channel) add_channels<1>(tile, query, first, channel, offset);
    } else {
      for (std::int64_t channel = 0; channel < width; ++channel) add_channels<1>(tile, query, first, channel, offset);
    }

    float* const logit = logits + first_query * tile_tokens + first * subtile_tokens;
    const float* const scale = scales + first * subtile_tokens;
    const float* const earlier = adds ? logit : zero_logits.data();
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
  int packs;  // a multiple of 16
  const float* weights;
  const float* corrections;
  float* states;
  std::int64_t state_stride;
  prefetch_list ahead;
  int all_queries;

  template <int Rows>
  void run(int first_query, int end_query) noexcept {
    constexpr int subtiles = subtiles_for(Rows);
    constexpr int step = subtiles / fields<Format> * subtile_tokens;
    const int share = ceil_div(subtile_tokens * Rows * subtiles, all_queries);
    int pack = 0;
    for (; subtiles > 1 && pack + step <= packs; pack += step) {
      for (int query = first_query; query < end_query; query += Rows) sum<Rows, subtiles, 0>(query, pack, share);
    }
    for (; pack < packs; pack += subtile_tokens) {
      for (int query = first_query; query < end_query; query += Rows) {
        sum<Rows, 1, 0>(query, pack, share);
        if constexpr (nibble_format<Format>) sum<Rows, 1, 1>(query, pack, share);
      }
    }
  }

  /// Adds `Steps` tokens to the sums. Subtiles alternate between the fields, from `FirstField`, so that both halves of
  /// a byte share a load. `offset` is the byte offset of the first token's row, and is advanced.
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
  [[KVCACHE_ALWAYS_INLINE]] void sum(std::int64_t first_query, int pack, [[maybe_unused]] int share) noexcept {
    // The few channels that are left over from wider passes are not worth unrolling.
    constexpr bool fetches = IsInPlace && Subtiles == subtiles_for(Rows);
    if constexpr (!IsInPlace) ahead.fetch_some(share);
    const prefetch_step* prefetch =
        IsInPlace ? ahead.next + pack * fields<Format> + FirstField * subtile_tokens : nullptr;
    if constexpr (IsInPlace && !fetches)
      prefetch_list{ahead.starts, prefetch, ahead.end, ahead.lines, ahead.gap}.fetch_some(subtile_tokens);
    subtile_sums<Rows, Subtiles> tile;
    tile.clear();

    for (int index = 0; index < values.count; ++index) {
      const float* weight = weights + first_query * tile_tokens + values.runs[index].first_column;
      const float* const end = weights + first_query * tile_tokens + values.runs[index].end_column;
      const code* const first_row = values.runs[index].first_row + pack;
      std::int64_t offset = 0;
      if constexpr (fetches) {
        for (; weight != end; weight += iteration_subtiles / Subtiles) {
          ahead.issue<Rows>(prefetch++, sizeof(code));
          add_tokens<iteration_subtiles / Subtiles, FirstField>(tile, weight, first_row, offset);
        }
      } else if constexpr (Rows == max_rows) {  // NOLINT(bugprone-branch-clone): the pragma differs
#pragma GCC unroll 2
        for (; weight != end; ++weight) add_tokens<1, FirstField>(tile, weight, first_row, offset);
      } else {
        for (; weight != end; ++weight) add_tokens<1, FirstField>(tile, weight, first_row, offset);
      }
    }

    // The states are added last, so that no sum waits for them to load.
    float* state = states + first_query * state_stride + (pack + FirstField * packs);
    const float* const factors = corrections + first_query * widest_vector;
    const std::int64_t stride = state_stride;
    const int field_stride = packs;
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

/// Runs a product for `Rows` queries at a time, and for the rest in smaller groups. When reading in place, every group
/// converts the codes again, so 3 queries run as one group and not as 2 and 1.
template <class Product, int Rows = Product::is_in_place ? 4 : max_rows>
[[KVCACHE_NOINLINE]] void run_product(Product& product, int queries, int first = 0) noexcept {
  const int end = queries - (queries - first) % Rows;
  if (first < end) product.template run<Rows>(first, end);
  if constexpr (Rows > 1) {
    constexpr int fewer = Product::is_in_place || Rows == 2 ? Rows - 1 : Rows - 2;
    if (end < queries) run_product<Product, fewer>(product, queries, end);
  }
}
