// One thread's share of `attend`. Part of kernel.inl.

template <class Layer>
class worker {
 public:
  worker(const Layer& layer, const attend_arguments& arguments, plane_dots dots, schedule& work, int index) noexcept
      : layer_(layer),
        arguments_(arguments),
        dots_(dots),
        work_(work),
        shape_(work.shape()),
        bias_(arguments_.bias, shape_),
        scratch_(work.scratch_of(index)),
        logits_(scratch_.logits),
        corrections_(scratch_.corrections),
        rows_alternate_(has_alternating_rows(layer)),
        first_ahead_(layer_.first, rows_alternate_ ? row_order::before_values : row_order::apart, run_tokens(layer),
                     dots.values != nullptr ? dot_turns(layer.first) : shape_.value_size, scratch_.turns),
        second_ahead_(layer_.second, rows_alternate_ ? row_order::after_keys : row_order::apart, run_tokens(layer),
                      dots.keys != nullptr && !Layer::storage::is_latent
                          ? dot_turns(layer.second)
                          : greater(layer.first.width, layer.key_plane().width),
                      first_ahead_.buffer_end()) {}

  void run() noexcept {
    while (const work_task* task = work_.claim()) {
      unit_ = work_.unit_of(*task);
      first_ahead_.join_heads(joins_heads() ? unit_.heads : 1);
      second_ahead_.join_heads(joins_heads() ? unit_.heads : 1);
      start_states(scratch_.total, unit_.carried.totals);
      int first_segment = 0;
      for (std::size_t part = 0; part < unit_.keys.size(); first_segment += segments_in(unit_.keys[part++]))
        attend_keys(*task, static_cast<key_part>(part), first_segment);
      if (!work_.finish(*task)) continue;
      for (int segment = 0; unit_.tasks > 1 && segment < unit_.closed_segments(); ++segment)
        merge_states(scratch_.total, states_of(segment), unit_.states(), shape_);
      unit_.sharers != nullptr ? carry_over() : write_output();
    }
  }

 private:
  [[nodiscard]] bool joins_heads() const noexcept { return shape_.is_token_major && unit_.heads > 1; }

  [[nodiscard]] float* states_of(int segment) const noexcept {
    return unit_.tasks > 1 ? work_.partial(unit_, segment) : scratch_.segment;
  }

  [[KVCACHE_NOINLINE]] void start_states(float* states, const float* carried) const noexcept {
    if (carried == nullptr) {
      clear_states(states, unit_.states(), shape_);
    } else {
      std::copy_n(carried, unit_.states() * shape_.state_stride(), states);
    }
  }

  /// Attends to the task's share of one part of the unit's keys. `first_segment` is the number that the
  /// first of their segments has in the unit.
  [[KVCACHE_NOINLINE]] void attend_keys(const work_task& task, key_part part, int first_segment) noexcept {
    const position_range keys = unit_.keys[static_cast<std::size_t>(part)];
    const int first = greater(task.first_segment, first_segment);
    const int end = lesser(task.end_segment, first_segment + segments_in(keys));
    if (first >= end) return;
    read_queries(part);
    if (shape_.has_bias) bias_.start(unit_, part);
    cell_shift_ = shape_.cell_shift(unit_.keys, part);

    const int shift = keys.begin / segment_tokens - first_segment;
    tile_walker walker(layer_.table, unit_.row, layer_.block_size,
                       intersect(keys, {(first + shift) * segment_tokens, (end + shift) * segment_tokens}));
    key_tile tiles[2];
    key_tile* tile = &tiles[0];
    key_tile* next = &tiles[1];
    find_tile(walker, *tile);
    for (int segment = first; segment < end; ++segment) {
      float* states = states_of(segment);
      start_states(states, segment == 0 ? unit_.carried.open : nullptr);
      for (; !tile->empty() && tile->first_position / segment_tokens == segment + shift; std::swap(tile, next)) {
        find_tile(walker, *next);
        attend_tile(*tile, next->empty() ? *tile : *next, states, is_staged(part));
      }
      if (unit_.tasks == 1 && segment < unit_.closed_segments())
        merge_states(scratch_.total, states, unit_.states(), shape_);
    }
  }

  /// The next that has a key which the mask leaves.
  template <class Walker>
  void find_tile(Walker& walker, key_tile& tile) const noexcept {
    for (walker.next(tile); arguments_.bias.has_mask() && !tile.empty(); walker.next(tile)) {
      bias_.drop_hidden_keys(tile, visible_);
      if (!tile.empty()) return;
    }
  }

  /// Each product fetches the operand of the next. Joined heads take each product together, and so read whole rows.
  void attend_tile(const key_tile& tile, const key_tile& next, float* states, bool is_staged) noexcept {
    const int together = joins_heads() ? unit_.heads : 1;
    const std::int64_t head_floats = std::int64_t{unit_.queries} * shape_.state_stride();
    for (int first = 0; first < unit_.heads; first += together) {
      const int head = unit_.first_head + first;
      const bool is_last = first + together == unit_.heads;
      const int later_head = is_last ? unit_.first_head : head + together;
      const key_tile& later_tile = is_last ? next : tile;
      for (int share = 0; share < together; ++share) {
        choose_weights(share);
        weigh_keys(tile, first + share, states + (first + share) * head_floats, is_staged,
                   second_ahead_.aim(rows_alternate_ ? later_head : head, share, rows_alternate_ ? later_tile : tile));
      }
      for (int share = 0; share < together; ++share) {
        choose_weights(share);
        sum_values({tile, head + share, unit_.queries}, states + (first + share) * head_floats,
                   first_ahead_.aim(later_head, share, later_tile));
      }
    }
  }

  /// Each joined head has its own.
  void choose_weights(std::int64_t share) noexcept {
    scratch_.logits = logits_ + share * unit_.queries * tile_tokens;
    scratch_.corrections = corrections_ + share * unit_.queries * widest_vector;
  }

  /// Leaves the weights and corrections of one of the unit's heads.
  void weigh_keys(const key_tile& tile, int index, float* states, bool is_staged, const fetch_list& ahead) noexcept {
    constexpr bool is_latent = Layer::storage::is_latent;
    const tile_step step{.tile = tile, .head = unit_.first_head + index, .queries = unit_.queries};
    const float* queries = query_of(index, 0);
    if constexpr (is_latent) {
      score<true>(layer_.first, step, queries, false, ahead, shape_, scratch_);
      queries += layer_.first.width;
    }
    if (!is_staged) {
      score_keys(step, queries, ahead);
    } else if constexpr (staged_storage<typename Layer::storage>) {
      key_tile staged;
      find_staged(layer_, unit_.row.table_row, tile, staged);
      const plane_view<f16>& keys = layer_.staging.keys;  // which no product has fetched
      for (const tile_piece& piece : staged.pieces())
        fetch_all(keys.row(piece.block, step.head, piece.offset), piece.tokens * keys.width);
      score<false>(keys, {staged, step.head, step.queries}, queries, is_latent, ahead, shape_, scratch_);
    }
    if (arguments_.soft_cap != 0) cap_logits(scratch_.logits, unit_.queries, arguments_.soft_cap);
    if (shape_.has_bias) bias_.add_to(scratch_.logits, tile, index);
    update_softmax(tile, visible_, unit_.queries, states, shape_, scratch_);
    if (unit_.observed != 0) {
      float* cells = work_.cells(unit_, index, 0) + (cell_shift_ + tile.first_position / shape_.cell_size());
      note_mass(unit_, scratch_.logits, states, shape_, cells);
    }
  }

  void score_keys(const tile_step& step, const float* queries, const fetch_list& ahead) const noexcept {
    constexpr bool adds = Layer::storage::is_latent;
    if constexpr (reads_in_place && dot_format<key_format_of<typename Layer::storage>>) {
      if (dots_.keys != nullptr) {
        return score_by_dots(dots_.keys, layer_.key_plane(), step, queries, arguments_.scale, adds, ahead, shape_,
                             scratch_);
      }
    }
    score<true>(layer_.key_plane(), step, queries, adds, ahead, shape_, scratch_);
  }

  void sum_values(const tile_step& step, float* states, const fetch_list& ahead) const noexcept {
    if constexpr (reads_in_place && dot_format<value_format_of<Layer>>) {
      if (dots_.values != nullptr)
        return accumulate_by_dots(dots_.values, layer_.value_plane(), step, states, ahead, shape_, scratch_);
    }
    accumulate(layer_.value_plane(), step, states, ahead, shape_, scratch_);
  }

  [[nodiscard]] float* query_of(std::int64_t index, int query) const noexcept {
    return scratch_.queries + (index * unit_.queries + query) * shape_.key_stride();
  }

  void read_queries(key_part part) noexcept {
    const shaped_tensor<const void>& queries = is_sinks(part) ? arguments_.sink_queries : arguments_.queries;
    for (int query = 0; query < unit_.queries; ++query) {
      visible_[query] = unit_.sharers != nullptr
                            ? unit_.keys[static_cast<std::size_t>(part)]
                            : shape_.visible(layer_.table, unit_.row, unit_.first_query + query, part);
      for (int index = 0; index < unit_.heads; ++index) {
        const auto [token, head] = unit_.place_of(index, query, shape_.group_size);
        read_head(queries, token, head, shape_.key_size, query_of(index, query), arguments_.scale);
      }
    }
  }

  /// Leaves the softmaxes over a shared prefix where each row's own unit takes them up.
  [[KVCACHE_NOINLINE]] void carry_over() noexcept {
    const int stride = shape_.state_stride();
    const int closed = unit_.closed_segments();
    if (closed == unit_.segments()) clear_states(scratch_.segment, unit_.states(), shape_);
    const float* total = scratch_.total;
    const float* open = closed == unit_.segments() ? scratch_.segment : states_of(closed);
    for (int index = 0; index < unit_.heads; ++index) {
      for (int query = 0; query < unit_.queries; ++query, total += stride, open += stride) {
        const carried_states carried =
            unit_.sharers[unit_.first_query + query].carried.of_head(unit_.first_head + index);
        std::copy_n(total, stride, carried.totals);
        std::copy_n(open, stride, carried.open);
      }
    }
  }

  [[KVCACHE_NOINLINE]] void write_output() noexcept {
    float* state = scratch_.total;
    for (int index = 0; index < unit_.heads; ++index) {
      for (int query = 0; query < unit_.queries; ++query, state += shape_.state_stride()) {
        const auto [token, head] = unit_.place_of(index, query, shape_.group_size);
        const float log_sum_exp = normalise(state, arguments_, head, shape_);
        if (arguments_.log_sum_exp != nullptr) arguments_.log_sum_exp[token * layer_.query_heads + head] = log_sum_exp;
        if (const int observed = query - (unit_.queries - unit_.observed); observed >= 0)
          share_out(work_.cells(unit_, index, observed), unit_.cells, log_sum_exp,
                    observed > 0 && head % shape_.group_size != 0);
        write_head(arguments_.output, token, head, {state, shape_.value_size});
      }
    }
  }

  Layer layer_;
  attend_arguments arguments_;
  plane_dots dots_;
  schedule& work_;
  attention_shape shape_;
  tile_bias bias_;
  scratch scratch_;
  float* logits_;
  float* corrections_;
  bool rows_alternate_;
  prefetcher<typename Layer::storage::first_format> first_ahead_;    // while the values are summed
  prefetcher<typename Layer::storage::second_format> second_ahead_;  // while the keys are scored
  work_item unit_{};
  int cell_shift_ = 0;
  position_range visible_[max_unit_queries];
};

/// The way in from code that is compiled for another instruction set.
template <class Layer>
[[KVCACHE_NOINLINE]] void attend_tasks(const Layer& layer, const attend_arguments& arguments, plane_dots dots,
                                       schedule& work, int index) noexcept {
  worker<Layer>(layer, arguments, dots, work, index).run();
}
