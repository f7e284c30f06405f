// One thread's share of `attend`. Part of kernel.inl.

template <class Layer>
class worker {
 public:
  worker(const Layer& layer, const attend_arguments& arguments, schedule& work, int index) noexcept
      : layer_(layer), arguments_(arguments), work_(work), shape_(work.shape()), scratch_(work.scratch_of(index)) {}

  void run() noexcept {
    while (const work_task* task = work_.claim()) {
      unit_ = work_.unit_of(*task);
      clear_states(scratch_.total, unit_.states(), shape_);
      int first_segment = 0;
      for (std::size_t part = 0; part < unit_.keys.size(); first_segment += segments_in(unit_.keys[part++]))
        attend_keys(*task, static_cast<key_part>(part), first_segment);
      if (!work_.finish(*task)) continue;
      for (int segment = 0; unit_.tasks > 1 && segment < unit_.segments(); ++segment) {
        merge_states(scratch_.total, work_.partial(unit_, segment), unit_.states(), shape_);
      }
      write_output();
    }
  }

 private:
  using value_format = typename std::remove_cvref_t<decltype(std::declval<Layer>().value_plane())>::format;

  /// Attends to the task's share of one part of the unit's keys. `first_segment` is the number that the
  /// first of their segments has in the unit.
  [[gnu::noinline]] void attend_keys(const work_task& task, key_part part, int first_segment) noexcept {
    const position_range keys = unit_.keys[static_cast<std::size_t>(part)];
    const int first = std::max(task.first_segment, first_segment);
    const int end = std::min(task.end_segment, first_segment + segments_in(keys));
    if (first >= end) return;
    read_queries(part);
    cell_shift_ = shape_.cell_shift(unit_.keys, part);

    const int shift = keys.begin / segment_tokens - first_segment;
    tile_walker walker(layer_.table, unit_.row, layer_.block_size,
                       intersect(keys, {(first + shift) * segment_tokens, (end + shift) * segment_tokens}));
    key_tile tiles[2];
    key_tile* tile = &tiles[0];
    key_tile* next = &tiles[1];
    walker.next(*tile);
    for (int segment = first; segment < end; ++segment) {
      float* states = unit_.tasks > 1 ? work_.partial(unit_, segment) : scratch_.segment;
      clear_states(states, unit_.states(), shape_);
      for (; !tile->empty() && tile->first_position / segment_tokens == segment + shift; std::swap(tile, next)) {
        walker.next(*next);
        attend_tile(*tile, *next, states, is_staged(part));
      }
      if (unit_.tasks == 1) merge_states(scratch_.total, states, unit_.states(), shape_);
    }
  }

  void attend_tile(const key_tile& tile, const key_tile& next, float* states,
                   [[maybe_unused]] bool is_staged) noexcept {
    constexpr bool is_latent = Layer::storage::is_latent;
    for (int index = 0; index < unit_.heads; ++index, states += std::int64_t{unit_.queries} * shape_.state_stride()) {
      const int head = unit_.first_head + index;
      const float* queries = packed_query(index, 0);
      if constexpr (is_latent) {
        score(layer_.first, head, tile, queries, false);
        queries += layer_.first.width * most_rows;
      }
      if (!is_staged) {
        score(layer_.key_plane(), head, tile, queries, is_latent);
      } else if constexpr (staged_storage<typename Layer::storage>) {
        key_tile staged;
        find_staged(layer_, unit_.row.table_row, tile, staged);
        score_converted(plane_field<f16, 0>{layer_.staging.keys}, head, staged, unit_scales.data(), queries, is_latent);
      }
      update_softmax(head, tile, states);
      const bool is_last = index + 1 == unit_.heads;
      accumulate(head, tile, states, is_last ? unit_.first_head : head + 1, is_last ? next : tile);
    }
  }

  template <class Format>
  void score(const plane_view<Format>& plane, int head, const key_tile& tile, const float* queries,
             bool adds) noexcept {
    const float* scales = scales_of(plane, head, tile, scales_);
    if constexpr (element_format<Format>) {
      if (unit_.queries <= most_direct_queries && has_key_strips(plane, layer_.block_size)) {
        prefetcher ahead(layer_.value_plane(), head, tile,
                         turns_of<score_product<float, prefetcher>>(unit_.queries, plane.width));
        score_in_place(plane_field<Format, 0>{plane}, head, tile, scales, queries, adds, ahead);
        if constexpr (nibble_format<Format>)
          score_in_place(plane_field<Format, 1>{plane}, head, tile, scales, queries, true, ahead);
        return;
      }
    }
    score_converted(plane_field<Format, 0>{plane}, head, tile, scales, queries, adds);
    if constexpr (nibble_format<Format>)
      score_converted(plane_field<Format, 1>{plane}, head, tile, scales, queries, true);
  }

  template <class Format, int Field>
  void score_in_place(plane_field<Format, Field> field, int head, const key_tile& tile, const float* scales,
                      const float* queries, bool adds, prefetcher& ahead) noexcept {
    score_product<typename plane_field<Format, Field>::code, prefetcher,
                  std::conditional_t<staged_format<Format>, Format, f32>>
        product{strips_of(field, head, tile),
                {},
                field.width(),
                scales,
                queries + field.first_channel() * most_rows,
                shape_.key_stride(),
                scratch_.logits,
                adds,
                ahead};
    if constexpr (staged_format<Format>) product.ranges = ranges_of(field, head, tile, scratch_.ranges);
    run_product(product, unit_.queries);
    ahead = product.prefetch;
  }

  template <class Format, int Field>
  void score_converted(plane_field<Format, Field> field, int head, const key_tile& tile, const float* scales,
                       const float* queries, bool adds) noexcept {
    score_product<float, no_prefetch> product{convert_keys(field, head, layer_.block_size, tile, scratch_),
                                              {},
                                              field.width(),
                                              scales,
                                              queries + field.first_channel() * most_rows,
                                              shape_.key_stride(),
                                              scratch_.logits,
                                              adds,
                                              {}};
    run_product(product, unit_.queries);
  }

  void update_softmax(int head, const key_tile& tile, float* states) noexcept {
    if (arguments_.soft_cap != 0) {
      for (int i = 0; i < unit_.queries * tile_tokens; i += lanes)
        store(scratch_.logits + i, soft_cap(load(scratch_.logits + i), arguments_.soft_cap));
    }
    // Two loops, because each step is a long chain and the CPU can overlap those of several queries.
    for (std::int64_t query = 0; query < unit_.queries; ++query) {
      store(scratch_.corrections + query * widest_vector,
            raise_maximum(scratch_.logits + query * tile_tokens, tile.present & tile.columns(visible_[query]),
                          states + query * shape_.state_stride(), shape_));
    }
    for (std::int64_t query = 0; query < unit_.queries; ++query) {
      weigh(scratch_.logits + query * tile_tokens, load(scratch_.corrections + query * widest_vector),
            states + query * shape_.state_stride(), shape_);
    }
    if (unit_.observed != 0) note_mass(head - unit_.first_head, tile, states);
    if constexpr (scaled_format<value_format>) {
      const float* scales = scales_of(layer_.value_plane(), head, tile, scales_);
      for (std::int64_t query = 0; query < unit_.queries; ++query)
        scale_weights(scratch_.logits + query * tile_tokens, scales);
    }
  }

  void note_mass(int index, const key_tile& tile, const float* states) noexcept {
    const int cell = cell_shift_ + tile.first_position / shape_.cell_size();
    for (int observed = 0; observed < unit_.observed; ++observed) {
      const std::int64_t query = unit_.queries - unit_.observed + observed;
      float* sums = work_.cells(unit_, index, observed) + cell;
      note_cells(scratch_.logits + query * tile_tokens, states[query * shape_.state_stride() + shape_.maximum_offset()],
                 shape_.cell_size(), sums, sums + unit_.cells);
    }
  }

  void accumulate(int head, const key_tile& tile, float* states, int next_head, const key_tile& next) noexcept {
    const auto& plane = layer_.value_plane();
    if constexpr (element_format<value_format>) {
      if (unit_.queries <= most_direct_queries && plane.strides.channel == 1 &&
          plane.width % (lanes * fields<value_format>) == 0) {
        const int turns =
            fields<value_format> * turns_of<value_product<float, prefetcher>>(unit_.queries, plane.units());
        prefetcher ahead(layer_.first, next_head, next, turns);
        accumulate_in_place(plane_field<value_format, 0>{plane}, head, tile, states, ahead);
        if constexpr (nibble_format<value_format>)
          accumulate_in_place(plane_field<value_format, 1>{plane}, head, tile, states, ahead);
        return;
      }
    }
    value_pieces<float> values;
    convert_values(plane, head, tile, scratch_.converted, values);
    value_product<float, no_prefetch> product{
        values, round_up(plane.width, lanes), scratch_.logits, scratch_.corrections, states, shape_.state_stride(), {}};
    run_product(product, unit_.queries);
  }

  template <int Field>
  // NOLINTNEXTLINE(readability-non-const-parameter): the product writes to `states`
  void accumulate_in_place(plane_field<value_format, Field> field, int head, const key_tile& tile, float* states,
                           prefetcher& ahead) noexcept {
    using code = typename plane_field<value_format, Field>::code;
    value_pieces<code> values;
    values.pieces = tile.pieces();
    values.token_stride = field.plane.strides.token;
    for (int index = 0; index < tile.piece_count; ++index)
      values.first_row[index] = field.row(tile.pieces()[index].block, head, tile.pieces()[index].offset);
    value_product<code, prefetcher> product{values,
                                            field.width(),
                                            scratch_.logits,
                                            scratch_.corrections,
                                            states + field.first_channel(),
                                            shape_.state_stride(),
                                            ahead};
    run_product(product, unit_.queries);
    ahead = product.prefetch;
  }

  [[nodiscard]] std::int32_t token_of(int query) const noexcept {
    return static_cast<std::int32_t>((unit_.first_query + query) / shape_.group_size);
  }
  [[nodiscard]] int head_of(int index, int query) const noexcept {
    return (unit_.first_head + index) * shape_.group_size +
           static_cast<int>((unit_.first_query + query) % shape_.group_size);
  }

  [[nodiscard]] float* packed_query(std::int64_t index, int query) const noexcept {
    const int lane = query % most_rows;
    return scratch_.queries + (index * round_up(unit_.queries, most_rows) + query - lane) * shape_.key_stride() + lane;
  }

  void read_queries(key_part part) noexcept {
    const shaped_tensor<const void>& queries = is_sinks(part) ? arguments_.sink_queries : arguments_.queries;
    for (int query = 0; query < unit_.queries; ++query) {
      const std::int32_t token = token_of(query);
      visible_[query] = shape_.visible(layer_.table, unit_.row, unit_.first_query + query, part);
      for (int index = 0; index < unit_.heads; ++index) {
        read_head(queries, unit_.row.first_token + token, head_of(index, query), {scratch_.converted, shape_.key_size});
        float* packed = packed_query(index, query);
        for (std::int64_t i = 0; i < shape_.key_size; ++i)
          packed[i * most_rows] = scratch_.converted[i] * arguments_.scale;
      }
    }
  }

  void write_output() noexcept {
    float* state = scratch_.total;
    for (int index = 0; index < unit_.heads; ++index) {
      for (int query = 0; query < unit_.queries; ++query, state += shape_.state_stride()) {
        const std::int64_t token = unit_.row.first_token + token_of(query);
        const int head = head_of(index, query);
        const float log_sum_exp = normalise(state, arguments_, head, shape_);
        if (arguments_.log_sum_exp != nullptr) arguments_.log_sum_exp[token * layer_.query_heads + head] = log_sum_exp;
        if (const int observed = query - (unit_.queries - unit_.observed); observed >= 0)
          share_out(work_.cells(unit_, index, observed), unit_.cells, log_sum_exp);
        write_head(arguments_.output, token, head, {state, shape_.value_size});
      }
    }
  }

  Layer layer_;
  attend_arguments arguments_;
  schedule& work_;
  attention_shape shape_;
  scratch scratch_;
  work_unit unit_{};
  int cell_shift_ = 0;
  alignas(64) float scales_[tile_tokens];
  position_range visible_[most_unit_queries];
};

/// The way in from code that is compiled for another instruction set.
template <class Layer>
[[gnu::noinline]] void attend_tasks(const Layer& layer, const attend_arguments& arguments, schedule& work,
                                    int index) noexcept {
  worker<Layer>(layer, arguments, work, index).run();
}
