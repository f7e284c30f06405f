// `write` for the plain formats, a vector at a time. It stores the same bytes as scalar_write.hpp. An instruction
// set that has `store_codes` includes this after kernel.inl. `write_run` and `seal_head` are called from code compiled
// for another instruction set, so they are never inlined.

/// The minimum and maximum of some values, in each lane.
struct value_span {
  vec lows;
  vec highs;
  vec zero;  // NaN if a value is not finite

  [[KVCACHE_ALWAYS_INLINE]] void cover(vec values) noexcept {
    lows = minimum(values, lows);
    highs = maximum(values, highs);
    zero = add(zero, subtract(values, values));
  }
  [[nodiscard]] bool is_finite() const noexcept {
    return is_finite_rank(magnitude_rank(first_lane(sum_of_lanes(zero))));
  }
};

/// `values` are finite and within the format's range, and both arrays are padded to whole vectors.
template <class Format>
void encode_row(const float* values, int packs, typename Format::code* codes) noexcept {
  for (int pack = 0; pack < packs; pack += lanes) {
    if constexpr (nibble_format<Format>) {
      store_nibbles(codes + pack, load(values + pack), load(values + packs + pack));
    } else {
      store_codes(codes + pack, load(values + pack));
    }
  }
}

/// Collects the codes of up to a subtile of tokens, and then copies or transposes them into their block.
template <class Format>
class row_buffer {
  using code = typename Format::code;

 public:
  row_buffer(const plane_view<Format>& plane, int head, token_place first, void* memory) noexcept
      : plane_(plane), head_(head), next_(first), memory_(static_cast<code*>(memory)) {}

  void add(const float* values) noexcept {
    const bool is_direct = plane_.strides.channel == 1 && plane_.packs() % lanes == 0;
    code* const codes = is_direct ? plane_.row(next_.block, head_, next_.offset++)
                                  : memory_ + std::int64_t{count_} * round_up(plane_.packs(), lanes);
    encode_row<Format>(values, plane_.packs(), codes);
    if (!is_direct) rows_[count_++] = codes;
    if (count_ == subtile_tokens) flush();
  }

  /// Steps over a row that the caller writes by other means.
  void skip() noexcept {
    flush();
    ++next_.offset;
  }

  void flush() noexcept {
    if constexpr (interleave_depth<Format> > 1) {
      if (plane_.is_interleaved) return flush_interleaved();
    }
    const int together = plane_.strides.token == 1 ? count_ : 1;
    for (int done = 0; done < count_; done += together, next_.offset += together) {
      transpose_codes(rows_ + done, 1, together, plane_.packs(), plane_.row(next_.block, head_, next_.offset),
                      plane_.strides.channel);
    }
    count_ = 0;
  }

 private:
  void flush_interleaved() noexcept {
    constexpr int depth = interleave_depth<Format>;
    const int packs = plane_.packs();
    for (int done = 0, together = 0; done < count_; done += together, next_.offset += together) {
      code* const to = plane_.row(next_.block, head_, next_.offset);
      if constexpr (staged_format<Format>) {
        using group = code_group<std::size_t{depth}>;
        const group* rows[subtile_tokens];
        for (together = 0; together < count_; ++together)
          rows[together] = reinterpret_cast<const group*>(rows_[together]);
        transpose_codes(rows, 1, count_, packs / depth, reinterpret_cast<group*>(to), plane_.strides.channel);
      } else {
        together = next_.offset % depth == 0 && done + depth <= count_ ? depth : 1;
        together == depth ? interleave_rows<depth>(rows_[done], packs, packs, to)
                          : transpose_codes(rows_ + done, 1, 1, packs, to, depth);
      }
    }
    count_ = 0;
  }

  const plane_view<Format>& plane_;
  int head_;
  token_place next_;
  code* memory_;
  const code* rows_[subtile_tokens]{};
  int count_ = 0;
};

template <plain_format Format>
[[KVCACHE_NOINLINE]] void write_run(const plane_view<Format>& plane, const shaped_tensor<const void>& tensor,
                                    const token_run& run, int head, float* memory) noexcept {
  const int padded = round_up(plane.width, lanes) + (nibble_format<Format> ? lanes : 0);
  row_buffer<Format> rows(plane, head, run.place, memory + padded);
  std::fill(memory + plane.width, memory + padded, 0.0F);
  for (int token = 0; token < run.tokens; ++token) {
    const token_place place{run.place.block, run.place.offset + token};
    read_head(tensor, run.first_token + token, head, plane.width, memory);
    value_span span{splat(0), splat(0), splat(0)};
    for (int i = 0; i < plane.width; i += lanes) span.cover(load(memory + i));
    const std::uint32_t rank = greater(magnitude_rank(first_lane(maximum_of_lanes(span.highs))),
                                       magnitude_rank(-first_lane(maximum_of_lanes(subtract(splat(0), span.lows)))));
    float scale = 1;
    if constexpr (scaled_format<Format>) scale = store_scale(plane, place, head, rank);
    const bool saturates = std::same_as<Format, saturating_f16> && bit_cast<float>(rank / 2) > saturating_f16::limit;
    if (!span.is_finite() || scale == 0 || saturates) {
      rows.skip();
      write_row(plane, place, head, memory);
      continue;
    }
    if constexpr (scaled_format<Format>) {
      const vec lowest = splat(-Format::largest_code);
      const vec highest = splat(nibble_format<Format> ? 7 : Format::largest_code);
      for (int i = 0; i < plane.width; i += lanes)
        store(memory + i, maximum(minimum(divide(load(memory + i), splat(scale)), highest), lowest));
    }
    rows.add(memory);
  }
  rows.flush();
}

/// Quantizes one head's staged keys of the block that the batch's `token` fills.
template <class Layer>
[[KVCACHE_NOINLINE]] void seal_head(const Layer& layer, const batch_view& batch, std::int64_t token, int head,
                                    float* memory) noexcept {
  using format = key_format_of<typename Layer::storage>;
  const plane_view<format>& plane = layer.key_plane();
  const plane_view<f16>& staged = layer.staging.keys;
  const int width = plane.width;
  const int part_tokens = layer.staging.part_tokens;
  if (width % subtile_tokens != 0) return seal_packs(layer, batch, token, head);

  float* const steps = memory + width;   // holds each channel's minimum at first
  float* const centres = steps + width;  // holds each channel's maximum at first
  for (int channel = 0; channel < width; channel += subtile_tokens) {
    value_span spans[std::size_t{subtile_vectors}];
    for (value_span& span : spans) span = {splat(1e5F), splat(-1e5F), splat(0)};
    for (int first = 0; first < layer.block_size; first += part_tokens) {
      const half* keys = staged.row(staged_place(layer, batch, token, first).block, head, 0) + channel;
      for (int i = 0; i < part_tokens; ++i) {
        const subtile values = load_subtile(keys + i * staged.strides.token);
#pragma GCC unroll 4
        for (int v = 0; v < subtile_vectors; ++v) spans[v].cover(values.part[v]);
      }
    }
#pragma GCC unroll 4
    for (std::int64_t v = 0; v < subtile_vectors; ++v) {
      if (!spans[v].is_finite()) return seal_packs(layer, batch, token, head);
      store(steps + channel + v * lanes, spans[v].lows);
      store(centres + channel + v * lanes, spans[v].highs);
    }
  }

  const auto block = static_cast<block_id>(batch.slot(token, layer.group) / layer.block_size);
  const std::int64_t first_range = plane.scale_strides.at(block, head, 0);
  for (int channel = 0; channel < width; ++channel) {
    const auto range = channel_range<format>::covering(steps[channel], centres[channel], true);
    plane.scales[first_range + channel] = range.step;
    plane.centres[first_range + channel] = range.centre;
    const auto step = static_cast<float>(range.step);
    steps[channel] = step > 0 ? step : (std::numeric_limits<float>::max)();  // which makes every code 0
    centres[channel] = static_cast<float>(range.centre);
  }

  row_buffer<format> rows(plane, head, {block, 0}, centres + width);
  for (int first = 0; first < layer.block_size; first += part_tokens) {
    const half* keys = staged.row(staged_place(layer, batch, token, first).block, head, 0);
    for (int i = 0; i < part_tokens; ++i) {
      convert_run(keys + i * staged.strides.token, 1, width, memory);
      for (int channel = 0; channel < width; channel += lanes) {
        const vec codes = divide(subtract(load(memory + channel), load(centres + channel)), load(steps + channel));
        store(memory + channel, maximum(minimum(codes, splat(format::highest_code)), splat(format::lowest_code)));
      }
      rows.add(memory);
    }
  }
  rows.flush();
}
