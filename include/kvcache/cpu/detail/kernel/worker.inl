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
                     dots.values != nullptr ? dot_prefetch_steps(layer.first) : shape_.value_size,
                     scratch_.prefetch_steps),
        second_ahead_(layer_.second, rows_alternate_ ? row_order::after_keys : row_order::apart, run_tokens(layer),
                      dots.keys != nullptr && !Layer::storage::is_latent
                          ? dot_prefetch_steps(layer.second)
                          : greater(layer.first.width, layer.key_plane().width),
                      first_ahead_.buffer_end()) {}

  void run() noexcept {
    while (const work_task* task = work_.claim()) {
      item_ = work_.item_of(*task);
      first_ahead_.start(joins_heads() ? item_.heads : 1, spread());
      second_ahead_.start(joins_heads() ? item_.heads : 1, spread());
      start_states(scratch_.total, item_.carried.totals);
      int first_segment = 0;
      for (std::size_t part = 0; part < item_.keys.size(); first_segment += segments_in(item_.keys[part++]))
        attend_keys(*task, static_cast<key_part>(part), first_segment);
      if (!work_.finish(*task)) continue;
      for (int segment = 0; item_.tasks > 1 && segment < item_.closed_segments(); ++segment)
        merge_states(scratch_.total, states_of(segment), item_.states(), shape_);
      item_.sharers != nullptr ? carry_over() : write_output();
    }
  }

 private:
  [[nodiscard]] bool joins_heads() const noexcept { return shape_.is_token_major && item_.heads > 1; }

  [[nodiscard]] key_spread spread() const noexcept {
    if (!item_.list.is_given()) return key_spread::whole_blocks;
    const bool is_integer = staged_storage<typename Layer::storage> && dots_.keys != nullptr && dots_.values != nullptr;
    return is_integer ? key_spread::short_runs : key_spread::listed;
  }

  [[nodiscard]] bool has_tree() const noexcept {
    return item_.sharers == nullptr && shape_.causality.drafts(item_.row) != 0;
  }

  [[nodiscard]] float* states_of(int segment) const noexcept {
    return item_.tasks > 1 ? work_.partial(item_, segment) : scratch_.segment;
  }

  void start_states(float* states, const float* carried) const noexcept {
    if (carried == nullptr) {
      clear_states(states, item_.states(), shape_);
    } else {
      std::copy_n(carried, item_.states() * shape_.state_stride(), states);
    }
  }

  /// Attends to the task's share of one part of the item's keys. `first_segment` is the number, within the item, of
  /// that part's first segment.
  [[KVCACHE_NOINLINE]] void attend_keys(const work_task& task, key_part part, int first_segment) noexcept {
    const position_range keys = item_.keys[static_cast<std::size_t>(part)];
    const int first = greater(task.first_segment, first_segment);
    const int end = lesser(task.end_segment, first_segment + segments_in(keys));
    if (first >= end) return;
    read_queries(part);
    if (shape_.has_bias || has_tree()) bias_.start(item_, part);
    bin_shift_ = shape_.bin_shift(item_.keys, part);

    const int shift = keys.begin / segment_tokens - first_segment;
    key_walker walker(layer_.table, item_.row, layer_.block_size, item_.list,
                      intersect(keys, {(first + shift) * segment_tokens, (end + shift) * segment_tokens}));
    key_tile tiles[2];
    key_tile* tile = &tiles[0];
    key_tile* next = &tiles[1];
    find_tile(walker, *tile);
    for (int segment = first; segment < end; ++segment) {
      if (item_.list.is_given()) touch_runs(keys, (segment + shift) * segment_tokens + tile_tokens);
      float* states = states_of(segment);
      start_states(states, segment == 0 ? item_.carried.open : nullptr);
      for (; !tile->empty() && tile->first_position / segment_tokens == segment + shift; std::swap(tile, next)) {
        find_tile(walker, *next);
        attend_tile(*tile, next->empty() ? *tile : *next, states, is_staged(part));
      }
      if (item_.tasks == 1 && segment < item_.closed_segments())
        merge_states(scratch_.total, states, item_.states(), shape_);
    }
  }

  /// Prefetches one line of each subtile in a segment's worth of the list's `keys`, from number `first`. A prefetch
  /// that misses the TLB holds up the thread, so it is better that they all miss together.
  [[KVCACHE_NOINLINE]] void touch_runs(position_range keys, std::int32_t first) const noexcept {
    if (item_.list.run_tokens < subtile_tokens) return;
    const void* rows[segment_tokens / subtile_tokens];
    int count = 0;
    keys = intersect(keys, {first, first + segment_tokens});
    for (std::int32_t number = keys.begin; number < keys.end; number += subtile_tokens) {
      const std::int32_t position = item_.list.position_of(number);
      const block_id block = block_at(layer_.table, item_.row.table_row, position, layer_.block_size);
      if (index_of(block) >= 0)
        rows[count++] = layer_.value_plane().row(block, item_.first_head, position % layer_.block_size);
    }
    for (int index = 0; index < count; ++index) fetch(reinterpret_cast<std::uintptr_t>(rows[index]));
  }

  /// Advances to the next tile in which the mask leaves some key visible.
  template <class Walker>
  void find_tile(Walker& walker, key_tile& tile) const noexcept {
    for (walker.next(tile); arguments_.bias.has_mask() && !tile.empty(); walker.next(tile)) {
      bias_.drop_hidden_keys(tile, visible_);
      if (!tile.empty()) return;
    }
  }

  /// Runs both products of a tile for each of the item's heads, and each product prefetches the next one's operand.
  /// Joined heads all score the keys before any sums the values, so that token-major rows are read whole.
  void attend_tile(const key_tile& tile, const key_tile& next, float* states, bool is_staged) noexcept {
    const int together = joins_heads() ? item_.heads : 1;
    const std::int64_t head_floats = std::int64_t{item_.queries} * shape_.state_stride();
    for (int first = 0; first < item_.heads; first += together) {
      const int head = item_.first_head + first;
      const bool is_last = first + together == item_.heads;
      const int later_head = is_last ? item_.first_head : head + together;
      const key_tile& later_tile = is_last ? next : tile;
      for (int share = 0; share < together; ++share) {
        choose_weights(share);
        weigh_keys(
            tile, first + share, states + (first + share) * head_floats, is_staged,
            second_ahead_.list_for(rows_alternate_ ? later_head : head, share, rows_alternate_ ? later_tile : tile));
      }
      for (int share = 0; share < together; ++share) {
        choose_weights(share);
        sum_values({tile, head + share, item_.queries}, states + (first + share) * head_floats,
                   first_ahead_.list_for(later_head, share, later_tile));
      }
    }
  }

  /// Points the scratch logits and corrections at the buffers of joined head number `share`.
  void choose_weights(std::int64_t share) noexcept {
    scratch_.logits = logits_ + share * item_.queries * tile_tokens;
    scratch_.corrections = corrections_ + share * item_.queries * widest_vector;
  }

  /// Scores a tile for the item's head number `index`, and leaves its weights and corrections in the scratch memory.
  void weigh_keys(const key_tile& tile, int index, float* states, bool is_staged, const prefetch_list& ahead) noexcept {
    constexpr bool is_latent = Layer::storage::is_latent;
    const tile_step step{.tile = tile, .head = item_.first_head + index, .queries = item_.queries};
    const float* queries = query_of(index, 0);
    if constexpr (is_latent) {
      score<true>(layer_.first, step, queries, false, ahead, shape_, scratch_);
      queries += layer_.first.width;
    }
    if (!is_staged || (is_latent && layer_.second.width == 0)) {
      score_keys(step, queries, ahead);
    } else if constexpr (staged_storage<typename Layer::storage>) {
      key_tile staged;
      find_staged(layer_, item_.row.table_row, tile, staged);
      const plane_view<f16>& keys = layer_.staging.keys;  // no product has prefetched these
      for (const tile_piece& piece : staged.pieces())
        fetch_all(keys.row(piece.block, step.head, piece.offset), piece.tokens * keys.width);
      score<false>(keys, {staged, step.head, step.queries}, queries, is_latent, ahead, shape_, scratch_);
    }
    if (arguments_.soft_cap != 0) cap_logits(scratch_.logits, item_.queries, arguments_.soft_cap);
    if (shape_.has_bias) bias_.add_to(scratch_.logits, tile, index);
    if (has_tree()) bias_.hide_other_branches(scratch_.logits, tile);
    update_softmax(tile, visible_, item_.queries, states, shape_, scratch_);
    if (item_.observed != 0) {
      float* bins = work_.bins(item_, index, 0) + (bin_shift_ + tile.first_position / shape_.bin_size());
      record_mass(item_, scratch_.logits, states, shape_, bins);
    }
  }

  void score_keys(const tile_step& step, const float* queries, const prefetch_list& ahead) const noexcept {
    constexpr bool adds = Layer::storage::is_latent;
    if (adds && layer_.second.width == 0) return;
    if constexpr (reads_in_place && dot_format<key_format_of<typename Layer::storage>>) {
      if (dots_.keys != nullptr && !(staged_storage<typename Layer::storage> && step.tile.is_scattered())) {
        return score_by_dots(dots_.keys, layer_.key_plane(), step, queries, arguments_.scale, adds, ahead, shape_,
                             scratch_);
      }
    }
    score<true>(layer_.key_plane(), step, queries, adds, ahead, shape_, scratch_);
  }

  void sum_values(const tile_step& step, float* states, const prefetch_list& ahead) const noexcept {
    if constexpr (reads_in_place && dot_format<value_format_of<Layer>>) {
      if (dots_.values != nullptr)
        return accumulate_by_dots(dots_.values, layer_.value_plane(), step, states, ahead, shape_, scratch_);
    }
    accumulate(layer_.value_plane(), step, states, ahead, shape_, scratch_);
  }

  [[nodiscard]] float* query_of(std::int64_t index, int query) const noexcept {
    return scratch_.queries + (index * item_.queries + query) * shape_.key_stride();
  }

  void read_queries(key_part part) noexcept {
    const shaped_tensor<const void>& queries = is_sinks(part) ? arguments_.sink_queries : arguments_.queries;
    for (int query = 0; query < item_.queries; ++query) {
      visible_[query] = item_.sees_all_keys()
                            ? item_.keys[static_cast<std::size_t>(part)]
                            : shape_.visible(layer_.table, item_.row, item_.first_query + query, part);
      for (int index = 0; index < item_.heads; ++index) {
        const auto [token, head] = item_.place_of(index, query, shape_.group_size);
        read_head(queries, token, head, shape_.key_size, query_of(index, query), arguments_.scale);
      }
    }
  }

  /// Stores the softmaxes over a shared prefix, from which each row's own work item continues.
  void carry_over() noexcept {
    const int stride = shape_.state_stride();
    const int closed = item_.closed_segments();
    if (closed == item_.segments()) clear_states(scratch_.segment, item_.states(), shape_);
    const float* total = scratch_.total;
    const float* open = closed == item_.segments() ? scratch_.segment : states_of(closed);
    for (int index = 0; index < item_.heads; ++index) {
      for (int query = 0; query < item_.queries; ++query, total += stride, open += stride) {
        const carried_states carried =
            item_.sharers[item_.first_query + query].carried.of_head(item_.first_head + index);
        std::copy_n(total, stride, carried.totals);
        std::copy_n(open, stride, carried.open);
      }
    }
  }

  void write_output() noexcept {
    float* state = scratch_.total;
    for (int index = 0; index < item_.heads; ++index) {
      for (int query = 0; query < item_.queries; ++query, state += shape_.state_stride()) {
        const auto [token, head] = item_.place_of(index, query, shape_.group_size);
        const float log_sum_exp = normalise(state, arguments_, head, shape_);
        if (arguments_.log_sum_exp != nullptr) arguments_.log_sum_exp[token * layer_.query_heads + head] = log_sum_exp;
        if (const int observed = query - (item_.queries - item_.observed); observed >= 0)
          normalize_mass(work_.bins(item_, index, observed), item_.bins, log_sum_exp,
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
  prefetcher<typename Layer::storage::first_format> first_ahead_;    // issued while values are summed
  prefetcher<typename Layer::storage::second_format> second_ahead_;  // issued while keys are scored
  work_item item_{};
  int bin_shift_ = 0;
  position_range visible_[max_item_queries];
};

/// Runs tasks until none is left. This is the entry point from code compiled for another instruction set, so it is
/// never inlined.
template <class Layer>
[[KVCACHE_NOINLINE]] void attend_tasks(const Layer& layer, const attend_arguments& arguments, plane_dots dots,
                                       schedule& work, int index) noexcept {
  worker<Layer>(layer, arguments, dots, work, index).run();
}
