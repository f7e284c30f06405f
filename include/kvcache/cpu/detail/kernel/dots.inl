// The two matrix products by dot-product instructions, written once. Each header of such instructions includes this
// after its `codec`s, which avx2_dots.hpp describes.
//
// Integer sums are exact, and those of bf16 are one chain in a fixed order, so neither depends on how queries are
// grouped.

#include "kvcache/cpu/detail/kernel/round_factors.inl"

/// Computes one `dot_product`. With `IsGroup`, the codes are one group of channels of a `scaled_group_format`.
template <class Code, bool IsOfKeys, bool IsGroup>
class dot_tile {
  using ops = codec<Code>;
  using operand = typename ops::operand;

  /// The halves of a byte are two rows of keys, or two columns of values.
  static constexpr int halves = std::is_same_v<Code, nibble_pair> ? 2 : 1;
  static constexpr int row_halves = IsOfKeys ? halves : 1;
  static constexpr int column_halves = IsOfKeys ? 1 : halves;
  static constexpr int group_bytes = scaled_group_channels / halves;
  static constexpr int panel_vectors = (IsGroup && !IsOfKeys ? group_bytes : panel_columns) / lanes;
  static constexpr bool has_centres = IsOfKeys && !IsGroup;
  static constexpr bool may_be_narrow = has_centres && integer_code<Code>;
  static constexpr int subtile_steps = subtile_tokens / ops::step_rows;
  static constexpr int step_operands = halves * panel_vectors;
  /// With few queries, codes are unpacked in registers on each pass. With many, they are unpacked once into memory, and
  /// the queries read that copy in groups of this size.
  static constexpr int shared_rows = 6;

 public:
  dot_tile(const dot_product& task, const prefetch_list& ahead) noexcept
      : task_(task), ahead_(ahead), prefetch_(ahead.next) {}

  void run() noexcept {
    prefetch_ = ahead_.issue_pairs<4>(prefetch_);  // so that memory is not idle while the factors are rounded
    int query = 0;
    if (task_.queries >= 2 * shared_rows && !is_narrow()) {
      unpack();
      for (; task_.queries - query >= shared_rows; query += shared_rows) multiply_group<shared_rows>(query);
    }
    for (; task_.queries - query >= 4; query += 4) multiply_group<4>(query);
    if (task_.queries - query == 3) multiply_group<3>(query);
    if (task_.queries - query == 2) multiply_group<2>(query);
    if (task_.queries - query == 1) multiply_group<1>(query);
    for (; prefetch_ < ahead_.end; ++prefetch_) ahead_.fetch_at(*prefetch_, ahead_.lines);
  }

 private:
  [[nodiscard]] int packs() const noexcept { return IsGroup ? group_bytes : task_.packs; }
  [[nodiscard]] std::int64_t row_stride() const noexcept {
    if constexpr (IsGroup) return IsOfKeys ? tile_tokens : group_bytes;
    return task_.row_stride;
  }
  [[nodiscard]] bool is_narrow() const noexcept { return may_be_narrow && task_.has_narrow_panels; }
  [[nodiscard]] int panels() const noexcept {
    if (is_narrow()) return tile_subtiles;
    return IsOfKeys ? tile_panels : ceil_div(packs(), panel_columns);
  }
  [[nodiscard]] std::int64_t subtiles() const noexcept { return IsOfKeys ? packs() / subtile_tokens : tile_subtiles; }

  /// If only 16 columns of values remain for the last panel, it starts early and overlaps the panel before.
  [[nodiscard]] int first_column(int panel) const noexcept {
    if (is_narrow()) return panel * subtile_tokens;
    return IsOfKeys || IsGroup ? panel * panel_columns : lesser(panel * panel_columns, packs() - panel_columns);
  }

  /// Where 16 rows of codes start, for one vector of a panel's columns.
  [[nodiscard, KVCACHE_ALWAYS_INLINE]] const Code* find(int panel, std::int64_t vector,
                                                        std::int64_t subtile) const noexcept {
    const Code* const start = static_cast<const Code*>(task_.starts[IsOfKeys ? panel : subtile]);
    return start + vector * lanes * dot_depth<Code> +
           (IsOfKeys ? subtile * subtile_tokens * row_stride() : std::int64_t{first_column(panel)} * dot_depth<Code>);
  }

  /// Loads operand `index` of a step. A step's operands are ordered [vector][half].
  [[KVCACHE_ALWAYS_INLINE]] static operand load_operand(const Code* codes, std::int64_t row_stride,
                                                        std::int64_t index) noexcept {
    return ops::load_codes(codes + index / halves * lanes * dot_depth<Code>, row_stride, index % halves == 1 ? 1 : 0);
  }

  /// A panel's part of the unpacked copy: [step][vector][half].
  [[nodiscard]] operand* unpacked(std::int64_t panel) const noexcept {
    return static_cast<operand*>(task_.memory) + panel * subtiles() * subtile_steps * step_operands;
  }

  [[KVCACHE_NOINLINE]] void unpack() const noexcept {
    const std::int64_t stride = row_stride();
    operand* to = unpacked(0);
    for (int panel = 0; panel < panels(); ++panel) {
      for (std::int64_t subtile = 0; subtile < subtiles(); ++subtile) {
        const Code* codes = find(panel, 0, subtile);
        for (int step = 0; step < subtile_steps; ++step, codes += ops::step_rows * stride, to += step_operands) {
          operand operands[std::size_t{step_operands}];
#pragma GCC unroll 16
          for (int i = 0; i < step_operands; ++i) operands[i] = load_operand(codes, stride, i);
#pragma GCC unroll 16
          for (int i = 0; i < step_operands; ++i) to[i] = operands[i];
        }
      }
    }
  }

  template <int Rows>
  [[KVCACHE_NOINLINE]] void multiply_group(std::int64_t query) noexcept {
    const std::int64_t stride = IsOfKeys ? task_.query_stride : tile_tokens;
    const int count = IsOfKeys ? packs() * halves : tile_tokens;
    rounded_factors<Code, Rows> factors;
    for (int panel = 0, folded = -1, end = panels(); panel < end; ++panel) {
      if (is_narrow() && task_.starts[panel] == nullptr) continue;
      if (folded < 0 || (has_centres && task_.scales[panel] != task_.scales[folded])) {
        folded = panel;
        if constexpr (integer_code<Code>) {
          factors.template fold<has_centres>(task_.factors + query * stride, stride, count, task_.scales[panel]);
        } else {
          factors.divide_by(task_.factors + query * stride, stride, count, task_.factor_scale);
        }
      }
      sum_panel(factors, query, panel, IsOfKeys && task_.adds);
      if constexpr (has_centres && row_halves == 2) {
        for (int r = 0; r < Rows; ++r) {
          if (factors.is_coarse(r, count)) refine(query + r, panel, factors.sum_scales[r], factors.inverses[r]);
        }
      }
    }
  }

  /// Multiplies the codes by the rounding errors of one query's factors and adds the result, which restores precision.
  [[KVCACHE_NOINLINE]] void refine(std::int64_t query, int panel, const vec& sum_scale, const vec& inverse) noexcept {
    const int count = packs() * halves;
    float rest[max_dot_rows];
    float ones[max_dot_rows];
    for (std::int64_t i = 0; i < count; i += lanes) {
      const vec exact = multiply(load(task_.factors + query * task_.query_stride + i), load(task_.scales[panel] + i));
      store(rest + i, multiply_add(nearest(multiply(exact, inverse)), subtract(splat(0), sum_scale), exact));
      store(ones + i, splat(1));
    }
    rounded_factors<Code, 1> factors;
    factors.template fold<false>(rest, 0, count, ones);
    sum_panel(factors, query, panel, true);
  }

  template <int Rows>
  [[KVCACHE_NOINLINE]] void sum_panel(const rounded_factors<Code, Rows>& factors, std::int64_t query, int panel,
                                      bool adds) noexcept {
    constexpr int max_vectors = greater(ops::max_sums(Rows == shared_rows) / (Rows * column_halves), 1);
    constexpr int vectors = lesser(panel_vectors, static_cast<int>(std::bit_floor(unsigned{max_vectors})));
    if constexpr (may_be_narrow && Rows != shared_rows) {
      if (is_narrow()) {
        constexpr int narrow_vectors = lesser(vectors, subtile_vectors);
#pragma GCC unroll 1
        for (int first = 0; first < subtile_vectors; first += narrow_vectors)
          sum_columns<narrow_vectors>(factors, query, panel, first, false, adds);
        return;
      }
    }
    const int repeated = (panel * panel_columns - first_column(panel)) / lanes;
#pragma GCC unroll 1
    for (int first = repeated / vectors * vectors; first < panel_vectors; first += vectors)
      sum_columns<vectors>(factors, query, panel, first, repeated > first, adds);
  }

  /// One pass over a panel's rows, for `Vectors` vectors of its columns. If the pass `overlaps` the previous panel, its
  /// first 16 columns are not stored.
  template <int Vectors, int Rows>
  [[KVCACHE_ALWAYS_INLINE]] void sum_columns(const rounded_factors<Code, Rows>& factors, std::int64_t query, int panel,
                                             int first, bool overlaps, bool adds) noexcept {
    constexpr int count = Rows * Vectors * column_halves;
    // A pass prefetches as many bytes as it reads.
    constexpr int prefetch_steps =
        greater(subtile_tokens * int{sizeof(Code)} * Vectors * lanes / dot_prefetch_bytes, 1);
    const std::int64_t stride = row_stride();
    const std::int64_t end = subtiles();
    const operand* shared = unpacked(panel) + std::int64_t{first} * halves;
    const prefetch_step* prefetch = prefetch_;
    typename ops::sum sums[std::size_t{count}]{};
    for (std::int64_t subtile = 0; subtile < end;) {
      typename ops::part parts[std::size_t{count}];
#pragma GCC unroll 24
      for (int i = 0; i < count; ++i) parts[i] = ops::open(sums[i]);
#pragma GCC unroll 2
      for (int repeat = 0; repeat < column_halves; ++repeat, ++subtile) {
        prefetch = ahead_.issue_pairs<prefetch_steps>(prefetch);
        const Code* codes = find(panel, first, subtile);
#pragma GCC unroll 8
        for (int step = 0; step < subtile_steps; ++step, codes += ops::step_rows * stride, shared += step_operands) {
          add_step<Rows, Vectors>(parts, codes, stride, shared, factors.subtiles + subtile, end, step);
        }
      }
#pragma GCC unroll 24
      for (int i = 0; i < count; ++i) sums[i] = ops::close(sums[i], parts[i]);
    }
    prefetch_ = prefetch;
    store_sums<Vectors>(sums, factors, query, first_column(panel) + first * lanes, overlaps, adds);
  }

  /// `parts` is [vector][column half][query]. The factors of the high halves of keys are `high_subtiles` further on.
  template <int Rows, int Vectors>
  [[KVCACHE_ALWAYS_INLINE]] static void add_step(typename ops::part* parts, const Code* codes, std::int64_t row_stride,
                                                 const operand* shared, const factor_subtile<Rows>* factors,
                                                 std::int64_t high_subtiles, int step) noexcept {
    // One query takes a vector at a time, or its operands would not stay in registers.
    constexpr int together = Rows == 1 ? 1 : Vectors;
#pragma GCC unroll 8
    for (std::int64_t first = 0; first < Vectors; first += together) {
#pragma GCC unroll 2
      for (int half = 0; half < row_halves; ++half) {
        operand operands[std::size_t{together} * column_halves];
#pragma GCC unroll 16
        for (int i = 0; i < together * column_halves; ++i) {
          const std::int64_t index = first * halves + std::int64_t{i} * row_halves + half;
          operands[i] = Rows == shared_rows ? shared[index] : load_operand(codes, row_stride, index);
        }
#pragma GCC unroll 6
        for (int r = 0; r < Rows; ++r) {
          const auto factor = ops::load_factor(factors[half * high_subtiles][r], step);
#pragma GCC unroll 16
          for (int i = 0; i < together * column_halves; ++i) {
            auto& part = parts[(first * column_halves + i) * Rows + r];
            part = ops::dot(part, operands[i], factor);
          }
        }
      }
    }
  }

  template <int Vectors, int Rows>
  [[KVCACHE_ALWAYS_INLINE]] void store_sums(const typename ops::sum* sums, const rounded_factors<Code, Rows>& factors,
                                            std::int64_t query, int column, bool overlaps, bool adds) const noexcept {
    const std::int64_t stride = IsOfKeys ? tile_tokens : task_.query_stride;
    const std::int64_t half_stride = packs();
    const float* const corrections = IsOfKeys ? nullptr : task_.corrections + query * widest_vector;
    [[maybe_unused]] const float* const column_scales = IsGroup && IsOfKeys ? task_.column_scales + column : nullptr;
    float* row = task_.sums + query * stride + column;
#pragma GCC unroll 6
    for (std::int64_t r = 0; r < Rows; ++r, row += stride) {
      const vec correction = IsOfKeys ? splat(1) : load(corrections + r * widest_vector);
#pragma GCC unroll 16
      for (std::int64_t i = 0; i < std::int64_t{Vectors} * column_halves; ++i) {
        const std::int64_t vector = i / column_halves;
        if (Vectors > subtile_vectors && vector < subtile_vectors && overlaps) continue;
        float* const at = row + i % column_halves * half_stride + vector * lanes;
        const vec sum = ops::value_of(sums[i * Rows + r]);
        if constexpr (IsGroup && IsOfKeys) {
          const vec scales = load(column_scales + vector * lanes);
          store(at, multiply_add(multiply_add(sum, factors.sum_scales[r], factors.biases[r]), scales,
                                 adds ? load(at) : splat(0)));
        } else {
          const vec before =
              !IsOfKeys || adds ? multiply_add(load(at), correction, factors.biases[r]) : factors.biases[r];
          store(at, multiply_add(sum, factors.sum_scales[r], before));
        }
      }
    }
  }

  const dot_product& task_;
  const prefetch_list& ahead_;
  const prefetch_step* prefetch_;  // the next step of `ahead_` to issue
};

/// A `dot_kernel`.
template <class Code, bool IsOfKeys, bool IsGroup>
void multiply_by_dots(const dot_product& task, const prefetch_list& ahead) noexcept {
  dot_tile<Code, IsOfKeys, IsGroup>(task, ahead).run();
}
