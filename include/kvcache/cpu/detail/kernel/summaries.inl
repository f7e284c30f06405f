// Scores summaries, and chooses runs by the rule in view/detail/selection.hpp. Part of kernel.inl.

/// log2(2^a + 2^b), to 2e-4.
inline vec add_logarithms(vec a, vec b) noexcept {
  const vec larger = maximum(a, b);
  const vec ratio = exp2(subtract(minimum(a, b), larger));
  vec sum = multiply_add(splat(-0.0800109F), ratio, splat(0.3154676F));
  sum = multiply_add(sum, ratio, splat(-0.6729342F));
  sum = multiply_add(sum, ratio, splat(1.4373022F));
  return multiply_add(sum, ratio, larger);
}

/// Lane i is the sum of the i-th `Count` adjacent lanes of `Count` vectors.
template <int Count>
[[KVCACHE_ALWAYS_INLINE]] inline vec sum_each(const vec* parts) noexcept {
  if constexpr (Count == 1) {
    return parts[0];
  } else {
    return add_pairs(sum_each<Count / 2>(parts), sum_each<Count / 2>(parts + Count / 2));
  }
}

/// Of a query that is padded with zeros. It is never so small that its inverse overflows.
inline float largest_magnitude(const float* channels, int width) noexcept {
  vec largest = splat(0x1p-110F);
  for (int i = 0; i < width; i += lanes)
    largest = maximum(maximum(load(channels + i), subtract(splat(0), load(channels + i))), largest);
  return first_lane(maximum_of_lanes(largest));
}

/// Multiplies queries by summaries' centroids, as floats.
struct float_centroid_product {
  /// The summaries that `multiply` takes at once. Each has an equal share of a vector's lanes.
  static constexpr int runs = 1;

  /// Brings a query, which is padded with zeros, into the form that `multiply` reads.
  static void prepare(scoring_query& /*query*/, float* /*channels*/, int /*width*/) noexcept {}

  /// Leaves the lanes of each product, still to be added, in `parts[(2 × query + centroid) × lanes ÷ runs]`.
  [[KVCACHE_ALWAYS_INLINE]] static void multiply(const std::int8_t* const* codes, std::int64_t width,
                                                 const float* const* queries, vec* parts) noexcept {
    vec sums[scoring_rows][2];
#pragma GCC unroll 8
    for (int i = 0; i < 2 * scoring_rows; ++i) sums[i / 2][i % 2] = splat(0);
    // The last subtile may reach past a centroid, but not past the summary, and meets zeros there.
    for (std::int64_t channel = 0; channel < width; channel += subtile_tokens) {
      const subtile centroids[2]{load_subtile(codes[0] + channel), load_subtile(codes[0] + width + channel)};
#pragma GCC unroll 16
      for (std::int64_t i = 0; i < std::int64_t{scoring_rows} * subtile_vectors; ++i) {
        const std::int64_t part = i / scoring_rows;
        vec(&row)[2] = sums[i % scoring_rows];
        const vec query = in_register(load(queries[i % scoring_rows] + channel + part * lanes));
        row[0] = multiply_add(query, centroids[0].part[part], row[0]);
        row[1] = multiply_add(query, centroids[1].part[part], row[1]);
      }
    }
#pragma GCC unroll 8
    for (std::int64_t i = 0; i < std::int64_t{2} * scoring_rows; ++i) parts[i * lanes] = sums[i / 2][i % 2];
  }
};

#include "kvcache/cpu/detail/kernel/centroid_scorer.inl"

/// Adds one head's softmax over the runs to `totals`, which may be its own `scores`. A score of NaN counts as −∞.
inline void add_softmax(const choosing_task& task, int head, float* totals) noexcept {
  float* const scores = task.scores + head * task.score_stride;
  const std::int32_t runs = task.selection.first_recent;
  for (std::int32_t run = 0; task.slopes != nullptr && run < runs; ++run)
    scores[run] -= task.slopes[head] * log2_e * static_cast<float>(task.position + 1 - (run + 1) * summary_tokens);
  std::fill(scores + runs, scores + task.score_stride, masked_logit);
  vec largest = splat(initial_maximum);
  for (std::int64_t run = 0; run < task.score_stride; run += lanes) {
    const vec score = minimum(maximum(load(scores + run), splat(masked_logit)), splat(-initial_maximum));
    store(scores + run, score);
    largest = maximum(largest, score);
  }
  largest = maximum_of_lanes(largest);
  vec sum = splat(0);
  for (std::int64_t run = 0; run < task.score_stride; run += lanes) {
    const vec weight = exp2(subtract(load(scores + run), largest));
    store(scores + run, weight);
    sum = add(sum, weight);
  }
  const vec factor = divide(splat(1), maximum(sum_of_lanes(sum), splat(1)));
  for (std::int64_t run = 0; run < task.score_stride; run += lanes)
    store(totals + run, multiply_add(load(scores + run), factor, head == 0 ? splat(0) : load(totals + run)));
}

[[KVCACHE_ALWAYS_INLINE]] inline std::uint64_t lanes_above(const float* values, float bar) noexcept {
  return differing_lanes(minimum(load(values), splat(bar)), load(values));
}

inline int count_above(const float* values, std::int64_t size, float bar) noexcept {
  int count = 0;
  for (std::int64_t i = 0; i < size; i += lanes) count += std::popcount(lanes_above(values + i, bar));
  return count;
}

/// Finds the bar that the best runs pass by bisection, which takes no branch that depends on one run.
[[KVCACHE_NOINLINE]] inline int choose_runs(const choosing_task& task, std::int32_t* runs) noexcept {
  const auto [all_runs, first_recent, best] = task.selection;
  const std::int64_t size = task.score_stride;
  float* const totals = task.scores;
  for (int head = 0; head < task.group_size; ++head) add_softmax(task, head, totals);
  totals[0] = -1;
  std::fill(totals + first_recent, totals + size, -1.0F);

  // Floats that are not negative have the order of their bits.
  auto high = std::bit_cast<std::uint32_t>(static_cast<float>(task.group_size + 1));
  int above = 0;
  for (std::uint32_t low = 0; low < high && above < best;) {
    const std::uint32_t middle = low + (high - low) / 2;
    if (const int passing = count_above(totals, size, std::bit_cast<float>(middle)); passing > best) {
      low = middle + 1;
    } else {
      high = middle;
      above = passing;
    }
  }
  const auto bar = std::bit_cast<float>(high);
  for (std::int32_t run = first_recent - 1; run > 0 && above < best; --run) {
    if (totals[run] != bar) continue;
    totals[run] = -initial_maximum;
    ++above;
  }

  int count = 0;
  runs[count++] = 0;
  for (std::int32_t first = 0; first < size; first += lanes) {
    for (std::uint64_t bits = lanes_above(totals + first, bar); bits != 0 && count <= best; bits &= bits - 1)
      runs[count++] = first + std::countr_zero(bits);
  }
  for (std::int32_t run = first_recent; run < all_runs; ++run) runs[count++] = run;
  return count;
}
