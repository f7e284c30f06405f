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
      attend_keys(*task, &visible_keys::sinks, 0, arguments_.sink_queries);
      attend_keys(*task, &visible_keys::recent, segments_in(unit_.keys.sinks), arguments_.queries);
      if (!work_.finish(*task)) continue;
      for (int segment = 0; unit_.tasks > 1 && segment < unit_.segments(); ++segment) {
        merge_states(scratch_.total, work_.partial(unit_, segment), unit_.states(), shape_);
      }
      write_output();
    }
  }

 private:
  using value_format = typename std::remove_cvref_t<decltype(std::declval<Layer>().value_plane())>::format;

  /// Attends to the task's share of the unit's sinks, or of its recent keys. `first_segment` is the
  /// number that the first of their segments has in the unit.
  [[gnu::noinline]] void attend_keys(const work_task& task, position_range visible_keys::* part, int first_segment,
                                     const shaped_tensor<const void>& queries) noexcept {
    const position_range keys = unit_.keys.*part;
    const int first = std::max(task.first_segment, first_segment);
    const int end = std::min(task.end_segment, first_segment + segments_in(keys));
    if (first >= end) return;
    read_queries(queries, part);

    const int shift = keys.begin / segment_tokens - first_segment;
    tile_walker walker(layer_.table, unit_.row.table_row, layer_.block_size,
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
        attend_tile(*tile, *next, states);
      }
      if (unit_.tasks == 1) merge_states(scratch_.total, states, unit_.states(), shape_);
    }
  }

  void attend_tile(const key_tile& tile, const key_tile& next, float* states) noexcept {
    for (int index = 0; index < unit_.heads; ++index, states += std::int64_t{unit_.queries} * shape_.state_stride()) {
      const int head = unit_.first_head + index;
      score(layer_.first, head, tile, packed_query(index, 0), false);
      if constexpr (Layer::storage::is_latent)
        score(layer_.second, head, tile, packed_query(index, 0) + layer_.first.width * most_rows, true);
      update_softmax(head, tile, states);
      const bool is_last = index + 1 == unit_.heads;
      accumulate(head, tile, states, is_last ? unit_.first_head : head + 1, is_last ? next : tile);
    }
  }

  template <class Format>
  void score(const plane_view<Format>& plane, int head, const key_tile& tile, const float* queries,
             bool adds) noexcept {
    const float* scales = scales_of(plane, head, tile, scales_);
    if (unit_.queries <= most_direct_queries && has_key_strips(plane, layer_.block_size)) {
      using direct = score_product<typename Format::code, prefetcher>;
      direct product{strips_of(plane, head, tile),
                     plane.width,
                     scales,
                     queries,
                     shape_.key_stride(),
                     scratch_.logits,
                     adds,
                     prefetcher(layer_.value_plane(), head, tile, turns_of<direct>(unit_.queries, plane.width))};
      run_product(product, unit_.queries);
    } else {
      score_product<float, no_prefetch> product{stage_keys(plane, head, layer_.block_size, tile, scratch_.staged),
                                                plane.width,
                                                scales,
                                                queries,
                                                shape_.key_stride(),
                                                scratch_.logits,
                                                adds,
                                                {}};
      run_product(product, unit_.queries);
    }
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
    const float* scales = scales_of(layer_.value_plane(), head, tile, scales_);
    for (std::int64_t query = 0; query < unit_.queries; ++query) {
      weigh<scaled_format<value_format>>(scratch_.logits + query * tile_tokens,
                                         load(scratch_.corrections + query * widest_vector), scales,
                                         states + query * shape_.state_stride(), shape_);
    }
  }

  void accumulate(int head, const key_tile& tile, float* states, int next_head, const key_tile& next) noexcept {
    const auto& plane = layer_.value_plane();
    if (unit_.queries <= most_direct_queries && plane.strides.channel == 1 && plane.width % lanes == 0) {
      using direct = value_product<typename value_format::code, prefetcher>;
      value_pieces<typename value_format::code> values;
      values.pieces = tile.pieces();
      values.token_stride = plane.strides.token;
      for (int index = 0; index < tile.piece_count; ++index) {
        values.first_row[index] = plane.row(tile.pieces()[index].block, head, tile.pieces()[index].offset);
      }
      direct product{values,
                     plane.width,
                     scratch_.logits,
                     scratch_.corrections,
                     states,
                     shape_.state_stride(),
                     prefetcher(layer_.first, next_head, next, turns_of<direct>(unit_.queries, plane.width))};
      run_product(product, unit_.queries);
    } else {
      value_pieces<float> values;
      stage_values(plane, head, tile, scratch_.staged, values);
      value_product<float, no_prefetch> product{
          values, round_up(plane.width, lanes), scratch_.logits, scratch_.corrections, states, shape_.state_stride(),
          {}};
      run_product(product, unit_.queries);
    }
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

  void read_queries(const shaped_tensor<const void>& queries, position_range visible_keys::* part) noexcept {
    for (int query = 0; query < unit_.queries; ++query) {
      const std::int32_t token = token_of(query);
      visible_[query] = visible_from(unit_.row.position(token), shape_.window, unit_.row.retention).*part;
      for (int index = 0; index < unit_.heads; ++index) {
        read_head(queries, unit_.row.first_token + token, head_of(index, query), {scratch_.staged, shape_.key_size});
        float* packed = packed_query(index, query);
        for (std::int64_t i = 0; i < shape_.key_size; ++i)
          packed[i * most_rows] = scratch_.staged[i] * arguments_.scale;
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
  alignas(64) float scales_[tile_tokens];
  position_range visible_[most_unit_queries];
};

/// The way in from code that is compiled for another instruction set.
template <class Layer>
[[gnu::noinline]] void attend_tasks(const Layer& layer, const attend_arguments& arguments, schedule& work,
                                    int index) noexcept {
  worker<Layer>(layer, arguments, work, index).run();
}
