// The running softmax, in base 2. Part of kernel.inl.

/// This and `sum_of_lanes` leave their result in every lane.
template <int Distance = lanes / 2>
inline vec maximum_of_lanes(vec a) noexcept {
  a = maximum(a, swap_lanes<Distance>(a));
  if constexpr (Distance > 1) a = maximum_of_lanes<Distance / 2>(a);
  return a;
}

template <int Distance = lanes / 2>
inline vec sum_of_lanes(vec a) noexcept {
  a = add(a, swap_lanes<Distance>(a));
  if constexpr (Distance > 1) a = sum_of_lanes<Distance / 2>(a);
  return a;
}

/// (2^x − 1) / x for |x| ≤ 1/2, by the polynomial that gives 2^x the least relative error.
inline vec exp2_slope(vec x) noexcept {
  vec sum = splat(1.3264727e-3F);
  sum = multiply_add(sum, x, splat(9.6715128e-3F));
  sum = multiply_add(sum, x, splat(5.5507337e-2F));
  sum = multiply_add(sum, x, splat(2.4022242e-1F));
  return multiply_add(sum, x, splat(6.9314698e-1F));  // NOLINT(modernize-use-std-numbers): fitted, and not ln 2
}

/// 2^x for x ≤ 0, to 2e-7. Exactly 1 at 0, exactly 0 from −127 down, and NaN for NaN.
inline vec exp2(vec x) noexcept {
  x = maximum(splat(-127), x);
  const vec whole = nearest(x);
  const vec fraction = subtract(x, whole);
  return times_power_of_two(multiply_add(exp2_slope(fraction), fraction, splat(1)), whole);
}

/// cap × tanh(x / cap), through e^2y − 1, which keeps its precision near 0.
inline vec soft_cap(vec x, float cap) noexcept {
  const vec exponent = minimum(splat(30), maximum(splat(-30), multiply(x, splat(2 * log2_e / cap))));
  const vec whole = nearest(exponent);
  const vec fraction = subtract(exponent, whole);
  const vec power = times_power_of_two(splat(1), whole);
  const vec less_one = multiply_add(multiply(exp2_slope(fraction), fraction), power, subtract(power, splat(1)));
  return multiply(splat(cap), divide(less_one, add(less_one, splat(2))));
}

[[KVCACHE_NOINLINE]] inline void cap_logits(float* logits, int queries, float cap) noexcept {
  for (int i = 0; i < queries * tile_tokens; i += lanes) store(logits + i, soft_cap(load(logits + i), cap));
}

inline void clear_states(float* states, int queries, const attention_shape& shape) noexcept {
  for (int query = 0; query < queries; ++query, states += shape.state_stride()) {
    for (int i = 0; i < shape.maximum_offset(); i += lanes) store(states + i, splat(0));
    store(states + shape.maximum_offset(), splat(initial_maximum));
  }
}

/// Raises the maximum in one query's state to cover a tile. Returns the factor by which its earlier sums must
/// shrink.
inline vec raise_maximum(const float* logits, float* maximum_state) noexcept {
  const vec old_maximum = load(maximum_state);
  vec even = old_maximum;
  vec odd = old_maximum;
#pragma GCC unroll 4
  for (int column = 0; column < tile_tokens; column += 2 * lanes) {
    even = maximum(load(logits + column), even);
    odd = maximum(load(logits + column + lanes), odd);
  }
  const vec new_maximum = maximum_of_lanes(maximum(even, odd));
  store(maximum_state, new_maximum);
  return exp2(subtract(old_maximum, new_maximum));
}

/// Turns logits into weights in place, and adds the weights to `sum_state`.
inline void exponentiate(float* logits, vec largest, vec correction, float* sum_state) noexcept {
  vec sum = multiply(load(sum_state), correction);
#pragma GCC unroll 4
  for (int column = 0; column < tile_tokens; column += lanes) {
    const vec weight = exp2(subtract(load(logits + column), largest));
    sum = add(sum, weight);
    store(logits + column, weight);
  }
  store(sum_state, sum);
}

/// One step of the online softmax. It turns a tile's logits into weights, and leaves in `memory.corrections` the
/// factors by which each query's earlier weighted values must shrink.
[[KVCACHE_NOINLINE]] inline void update_softmax(const key_tile& tile, const position_range* visible, int queries,
                                                float* states, const attention_shape& shape,
                                                const scratch& memory) noexcept {
  float* const logits = memory.logits;
  float* const corrections = memory.corrections;
  float* const maxima = states + shape.maximum_offset();
  float* const sums = states + shape.sum_offset();
  const std::int64_t stride = shape.state_stride();
  for (std::int64_t query = 0; query < queries; ++query) {
    if (~tile.present == 0 && tile.is_inside(visible[query])) continue;
    const std::uint64_t seen = tile.present & tile.columns(visible[query]);
    for (int column = 0; column < tile_tokens; column += lanes) {
      float* const logit = logits + query * tile_tokens + column;
      store(logit, select(seen >> column, load(logit), splat(masked_logit)));
    }
  }
  // These are two loops, because each body is a long dependency chain, and the CPU can then overlap several queries.
  for (std::int64_t query = 0; query < queries; ++query)
    store(corrections + query * widest_vector, raise_maximum(logits + query * tile_tokens, maxima + query * stride));
  for (std::int64_t query = 0; query < queries; ++query) {
    exponentiate(logits + query * tile_tokens, load(maxima + query * stride), load(corrections + query * widest_vector),
                 sums + query * stride);
  }
}

/// Merges the softmaxes over one more segment into the totals. An empty segment changes no bit. Never inlined, so
/// that the compiler cannot round differently for a work item that is split between threads.
[[KVCACHE_NOINLINE]] inline void merge_states(float* totals, const float* parts, int queries,
                                              const attention_shape& shape) noexcept {
  for (int query = 0; query < queries; ++query, totals += shape.state_stride(), parts += shape.state_stride()) {
    const vec total_maximum = load(totals + shape.maximum_offset());
    const vec part_maximum = load(parts + shape.maximum_offset());
    const vec new_maximum = maximum(total_maximum, part_maximum);
    const vec total_factor = exp2(subtract(total_maximum, new_maximum));
    const vec part_factor = exp2(subtract(part_maximum, new_maximum));
    for (int i = 0; i < shape.maximum_offset(); i += lanes) {
      store(totals + i, multiply_add(load(parts + i), part_factor, multiply(load(totals + i), total_factor)));
    }
    store(totals + shape.maximum_offset(), new_maximum);
  }
}

/// Divides a state's values by its sum, leaving zeros if it saw no key, and returns its log-sum-exp.
inline float normalise(float* state, const attend_arguments& arguments, int head,
                       const attention_shape& shape) noexcept {
  const softmax_end end = end_softmax(arguments, head, state[shape.maximum_offset()],
                                      first_lane(sum_of_lanes(load(state + shape.sum_offset()))));
  for (int i = 0; i < shape.value_stride(); i += lanes) store(state + i, multiply(load(state + i), splat(end.factor)));
  return end.log_sum_exp;
}
