// One thread's share of `attend`. Part of kernel.inl.

/// Up to this many queries read a tile in place; more share one conversion of it.
inline constexpr int most_direct_queries = 8;

template <class Layer>
class worker {
 public:
  worker(const Layer& layer, const attend_arguments& arguments, schedule& work, int index) noexcept
      : layer_(layer), arguments_(arguments), work_(work), shape_(work.shape()), scratch_(work.scratch_of(index)) {}

  void run() noexcept {
    while (const work_task* task = work_.claim()) {
      unit_ = work_.unit_of(*task);
      clear_states(scratch_.total, unit_.queries, shape_);
      attend_keys(*task, &visible_keys::sinks, 0, arguments_.sink_queries);
      attend_keys(*task, &visible_keys::recent, segments_in(unit_.keys.sinks), arguments_.queries);
      if (!work_.finish(*task)) continue;
      for (int segment = 0; unit_.tasks > 1 && segment < unit_.segments(); ++segment) {
        merge_states(scratch_.total, work_.partial(unit_, segment), unit_.queries, shape_);
      }
      write_output();
    }
  }

 private:
  using value_format = typename std::remove_cvref_t<decltype(std::declval<Layer>().value_plane())>::format;

  /// Attends to the task's share of the unit's sinks, or of its recent keys. `first_segment` is the
  /// number that the first of their segments has in the unit.
  [[gnu::noinline]] void attend_keys(const work_task& task, position_range visible_keys::* part, int first_segment, const shaped_tensor<const void>& queries) noexcept {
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
      clear_states(states, unit_.queries, shape_);
      for (; !tile->empty() && tile->first_position / segment_tokens == segment + shift; std::swap(tile, next)) {
        walker.next(*next);
        score(layer_.first, 0, *tile);
        if constexpr (Layer::storage::is_latent) score(layer_.second, layer_.first.width, *tile);
        update_softmax(*tile, states);
        accumulate(*tile, *next, states);
      }
      if (unit_.tasks == 1) merge_states(scratch_.total, states, unit_.queries, shape_);
    }
  }

  template <class Format>
  void score(const plane_view<Format>& plane, int first_channel, const key_tile& tile) noexcept {
    float scales[tile_tokens];
    read_scales(plane, unit_.kv_head, tile, scales);
    const float* queries = scratch_.queries + first_channel;
    if (unit_.queries <= most_direct_queries && has_key_strips(plane, layer_.block_size)) {
      using direct = score_product<typename Format::code, prefetcher>;
      direct product{strips_of(plane, unit_.kv_head, tile), plane.width, scales, queries, shape_.key_stride(), scratch_.logits, first_channel != 0,
                     prefetcher(layer_.value_plane(), unit_.kv_head, tile, turns_of<direct>(unit_.queries, plane.width))};
      run_product(product, unit_.queries);
    } else {
      score_product<float, no_prefetch> product{stage_keys(plane, unit_.kv_head, layer_.block_size, tile, scratch_.staged),
                                                plane.width, scales, queries, shape_.key_stride(), scratch_.logits, first_channel != 0, {}};
      run_product(product, unit_.queries);
    }
  }

  void update_softmax(const key_tile& tile, float* states) noexcept {
    if (arguments_.soft_cap != 0) {
      for (int i = 0; i < unit_.queries * tile_tokens; i += lanes) store(scratch_.logits + i, soft_cap(load(scratch_.logits + i), arguments_.soft_cap));
    }
    float scales[tile_tokens];
    read_scales(layer_.value_plane(), unit_.kv_head, tile, scales);
    for (std::int64_t query = 0; query < unit_.queries; ++query) {
      const vec correction = weigh<scaled_format<value_format>>(scratch_.logits + query * tile_tokens, tile.present & tile.columns(visible_[query]),
                                                                scales, states + query * shape_.state_stride(), shape_);
      store(scratch_.corrections + query * widest_vector, correction);
    }
  }

  void accumulate(const key_tile& tile, const key_tile& next, float* states) noexcept {
    const auto& plane = layer_.value_plane();
    if (unit_.queries <= most_direct_queries && plane.strides.channel == 1 && plane.width % lanes == 0) {
      using direct = value_product<typename value_format::code, prefetcher>;
      value_pieces<typename value_format::code> values;
      values.pieces = tile.pieces();
      values.token_stride = plane.strides.token;
      for (int index = 0; index < tile.piece_count; ++index) {
        values.first_row[index] = plane.row(tile.pieces()[index].block, unit_.kv_head, tile.pieces()[index].offset);
      }
      direct product{values, plane.width, scratch_.logits, scratch_.corrections, states, shape_.state_stride(),
                     prefetcher(layer_.first, unit_.kv_head, next, turns_of<direct>(unit_.queries, plane.width))};
      run_product(product, unit_.queries);
    } else {
      value_pieces<float> values;
      stage_values(plane, unit_.kv_head, tile, scratch_.staged, values);
      value_product<float, no_prefetch> product{values, round_up(plane.width, lanes), scratch_.logits, scratch_.corrections, states, shape_.state_stride(), {}};
      run_product(product, unit_.queries);
    }
  }

  [[nodiscard]] std::int32_t token_of(int query) const noexcept {
    return static_cast<std::int32_t>((unit_.first_query + query) / shape_.group_size);
  }
  [[nodiscard]] int head_of(int query) const noexcept {
    return unit_.kv_head * shape_.group_size + static_cast<int>((unit_.first_query + query) % shape_.group_size);
  }

  void read_queries(const shaped_tensor<const void>& queries, position_range visible_keys::* part) noexcept {
    for (int query = 0; query < unit_.queries; ++query) {
      visible_[query] = visible_from(unit_.row.position(token_of(query)), shape_.window, unit_.row.retention).*part;
      float* scaled = scratch_.queries + std::int64_t{query} * shape_.key_stride();
      read_head(queries, unit_.row.first_token + token_of(query), head_of(query), {scaled, shape_.key_size});
      for (int i = 0; i < shape_.key_size; ++i) scaled[i] *= arguments_.scale;
    }
  }

  void write_output() noexcept {
    for (int query = 0; query < unit_.queries; ++query) {
      const std::int64_t token = unit_.row.first_token + token_of(query);
      const int head = head_of(query);
      float* state = scratch_.total + std::int64_t{query} * shape_.state_stride();
      const float log_sum_exp = normalise(state, arguments_.sink_logits != nullptr ? arguments_.sink_logits + head : nullptr, shape_);
      if (arguments_.log_sum_exp != nullptr) arguments_.log_sum_exp[token * layer_.query_heads + head] = log_sum_exp;
      write_head(arguments_.output, token, head, {state, shape_.value_size});
    }
  }

  Layer layer_;
  attend_arguments arguments_;
  schedule& work_;
  attention_shape shape_;
  scratch scratch_;
  work_unit unit_{};
  position_range visible_[most_unit_queries];
};

/// The way in from code that is compiled for another instruction set.
template <class Layer>
[[gnu::noinline]] void attend_tasks(const Layer& layer, const attend_arguments& arguments, schedule& work, int index) noexcept {
  worker<Layer>(layer, arguments, work, index).run();
}
