// `two_centroids::score`, for a vector of runs and `scoring_rows` query heads at a time. summaries.inl includes this,
// and so does a header of extensions that has a faster `Product`. `float_centroid_product` describes a product.

template <class Product>
class centroid_scorer {
 public:
  explicit centroid_scorer(const scoring_task& task) noexcept
      : task_(task), shape_(task.shape), bytes_(static_cast<std::uintptr_t>(two_centroids::bytes(shape_.key_size))) {}

  void run() noexcept {
    step ahead;
    for (int done = 0; done < lookahead; done += lanes, advance(ahead)) {
      for (int run = 0; run < lanes && ahead.first_run < task_.summaries.size(); ++run)
        fetch_summary(task_.summaries[ahead.first_run + run] + ahead.kv_head * task_.head_bytes);
    }
    for (int head = 0; head < shape_.kv_heads * shape_.group_size; ++head) read_query(head);
    for (step now; now.first_run < task_.summaries.size(); advance(now), advance(ahead)) {
      for (int query = 0; query < shape_.group_size; query += scoring_rows)
        score(now, query, ahead.first_run < task_.summaries.size() ? ahead : now);
    }
  }

 private:
  static constexpr int lookahead = 32;  // summaries
  static constexpr int parts_per_sum = lanes / Product::runs;

  /// A vector of runs in one KV head.
  struct step {
    std::int64_t first_run = 0;
    int kv_head = 0;
  };

  /// The trailers of a step's summaries, a field at a time.
  struct trailers {
    float steps[2][lanes];
    float spreads[lanes];
    half log_sizes[2][subtile_tokens]{};
  };

  void advance(step& place) const noexcept {
    if (++place.kv_head == shape_.kv_heads) place = {.first_run = place.first_run + lanes};
  }

  [[nodiscard]] float* channels_of(std::int64_t head) const noexcept {
    return task_.queries + head * (shape_.key_stride() + widest_vector);
  }

  void read_query(int head) const noexcept {
    float* const channels = channels_of(head);
    std::fill(channels + shape_.key_size, channels + shape_.key_stride(), 0.0F);
    read_head(task_.arguments.queries, task_.token, head, shape_.key_size, channels, task_.arguments.scale);
    vec squares = splat(0);
    for (int i = 0; i < shape_.key_stride(); i += lanes)
      squares = multiply_add(load(channels + i), load(channels + i), squares);
    scoring_query query{.length = std::sqrt(first_lane(sum_of_lanes(squares)))};
    Product::prepare(query, channels, shape_.key_size);
    std::memcpy(channels + shape_.key_stride(), &query, sizeof query);
  }

  [[KVCACHE_ALWAYS_INLINE]] void fetch_summary(const std::byte* summary) const noexcept {
    const auto begin = reinterpret_cast<std::uintptr_t>(summary);
    for (std::uintptr_t line = begin; line < begin + bytes_; line += line_bytes) fetch_near(line);
  }

  /// Leaves the products in `parts`, which is [query][centroid][parts_per_sum], and prefetches the step `ahead`.
  [[KVCACHE_NOINLINE]] void multiply_step(step now, step ahead, const float* const* queries, vec* parts,
                                          trailers& fields) const noexcept {
    const std::byte* const* const summaries = &task_.summaries[now.first_run];
    const std::byte* const* const later = &task_.summaries[ahead.first_run];
    const std::int64_t offset = now.kv_head * task_.head_bytes;
    const std::int64_t later_offset = ahead.kv_head * task_.head_bytes;
    const int width = shape_.key_size;
    for (std::int64_t first = 0; first < lanes; first += Product::runs) {
      const std::int8_t* codes[std::size_t{Product::runs}];
#pragma GCC unroll 4
      for (std::int64_t run = first; run < first + Product::runs; ++run) {
        fetch_summary(later[run] + later_offset);
        codes[run - first] = reinterpret_cast<const std::int8_t*>(summaries[run] + offset);
        const two_centroids::trailer trailer = two_centroids::trailer_of(summaries[run] + offset, width);
        fields.spreads[run] = trailer.spread;
#pragma GCC unroll 2
        for (int i = 0; i < 2; ++i) {
          fields.steps[i][run] = trailer.steps[i];
          fields.log_sizes[i][run] = trailer.log_sizes[i];
        }
      }
      Product::multiply(codes, width, queries, parts++);
    }
  }

  [[KVCACHE_NOINLINE]] void score(step now, int first_query, step ahead) const noexcept {
    const int count = lesser(scoring_rows, shape_.group_size - first_query);
    const int first_head = now.kv_head * shape_.group_size + first_query;
    const float* queries[scoring_rows];
    for (int r = 0; r < scoring_rows; ++r) queries[r] = channels_of(first_head + lesser(r, count - 1));
    vec parts[std::size_t{2} * scoring_rows * parts_per_sum];
    trailers fields;
    multiply_step(now, ahead, queries, parts, fields);

    for (std::int64_t r = 0; r < count; ++r) {
      scoring_query query;
      std::memcpy(static_cast<void*>(&query), queries[r] + shape_.key_stride(), sizeof query);
      vec logits[2];
#pragma GCC unroll 2
      for (std::int64_t i = 0; i < 2; ++i) {
        const vec sums = sum_each<parts_per_sum>(parts + (2 * r + i) * parts_per_sum);
        logits[i] = multiply_add(multiply_add(sums, splat(query.scale), splat(query.bias)), load(fields.steps[i]),
                                 multiply(load_subtile(fields.log_sizes[i]).part[0], splat(log2_e)));
      }
      store(task_.scores + (first_head + r) * task_.score_stride + now.first_run,
            multiply_add(load(fields.spreads), splat(query.length), add_logarithms(logits[0], logits[1])));
    }
  }

  const scoring_task& task_;
  const attention_shape& shape_;
  std::uintptr_t bytes_;
};

template <class Product>
[[KVCACHE_NOINLINE]] void score_centroids(const scoring_task& task) noexcept {
  centroid_scorer<Product>(task).run();
}
