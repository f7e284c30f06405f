// Masks, ALiBi and trees of drafts. Part of kernel.inl.

/// Applies a call's `logit_bias`, and a row's tree, to the tiles of one work item.
class tile_bias {
 public:
  tile_bias(const logit_bias& bias, const attention_shape& shape) noexcept : bias_(bias), shape_(shape) {}

  /// Notes each query's token, head and position. Call it before the item reads each part of its keys.
  void start(const work_item& item, key_part part) noexcept {
    row_ = &item.row;
    queries_ = item.queries;
    heads_ = item.heads;
    for (int query = 0; query < queries_; ++query) {
      const auto [token, head] = item.place_of(0, query, shape_.group_size);
      const std::int32_t position = path_of(token).position;
      places_[query] = {token, head, is_sinks(part) ? item.row.retention.sink_position(position) : position};
    }
  }

  /// Takes the keys that no query sees out of the tile, so that they are never read.
  [[KVCACHE_NOINLINE]] void drop_hidden_keys(key_tile& tile, const position_range* visible) const noexcept {
    std::uint64_t seen = 0;
    std::uint64_t changed = 0;
    mask_row row;
    for (int index = 0; index < heads_; ++index) {
      for (int query = 0; query < queries_; ++query) {
        if (!read_mask(row, tile, index, query)) continue;
        seen |= row.open & tile.columns(visible[query]);
        changed |= columns_unlike(row.values, 0);
      }
    }
    tile.keep(seen);
    tile.is_masked = (changed & tile.present) != 0;
  }

  /// Adds the bias to `logits`, which is [query][column], for the item's KV head number `index`.
  [[KVCACHE_NOINLINE]] void add_to(float* logits, const key_tile& tile, int index) const noexcept {
    if (bias_.slopes != nullptr && !bias_.mask_holds_distances) add_distances(logits, tile, index);
    if (!tile.is_masked) return;
    mask_row row;
    for (int query = 0; query < queries_; ++query, logits += tile_tokens) {
      read_mask(row, tile, index, query);
      const vec factor = splat(bias_.mask_factor(head_of(index, query)) * log2_e);
      for (int column = 0; column < tile_tokens; column += lanes) {
        const vec biased = multiply_add(load(row.values + column), factor, load(logits + column));
        store(logits + column, select(row.open >> column, biased, splat(masked_logit)));
      }
    }
  }

  /// Hides from each draft the keys that its path through the tree does not see.
  [[KVCACHE_NOINLINE]] void hide_other_branches(float* logits, const key_tile& tile) const noexcept {
    const tile_piece& last = tile.pieces()[tile.piece_count - 1];
    if (last.position + last.tokens <= row_->length - row_->tree.count &&
        tile.pieces()[0].position >= visible_from(row_->length - 1, shape_.span, row_->retention).recent.begin)
      return;
    std::uint64_t seen = 0;
    for (int query = 0; query < queries_; ++query, logits += tile_tokens) {
      if (query == 0 || places_[query].token != places_[query - 1].token) {
        const tree_path path = path_of(places_[query].token);
        seen = 0;
        for (const tile_piece& piece : tile.pieces())
          seen |= (path.sees(piece.position, shape_.span, row_->retention) & low_bits(piece.tokens)) << piece.column;
      }
      for (int column = 0; column < tile_tokens; column += lanes)
        store(logits + column, select(seen >> column, load(logits + column), splat(masked_logit)));
    }
  }

 private:
  struct place {
    std::int64_t token;
    int head;  // the query head, for the item's first KV head
    std::int32_t position;
  };

  /// The mask of one token and head, over one tile.
  struct mask_row {
    std::int64_t offset = -1;
    std::uint64_t open = 0;  // a bit for each column that the mask leaves visible
    float values[tile_tokens];
  };

  [[nodiscard]] tree_path path_of(std::int64_t token) const noexcept {
    return shape_.causality.path(*row_, static_cast<std::int32_t>(token - row_->first_token));
  }

  /// A key's position, which for a draft in a tree is by its depth.
  [[nodiscard]] std::int32_t depth_position(std::int32_t key) const noexcept {
    if (key <= row_->length - shape_.causality.drafts(*row_)) return key;
    return shape_.causality.path(*row_, key - row_->cache_position(0)).position;
  }

  [[nodiscard]] int head_of(int index, int query) const noexcept {
    return places_[query].head + index * shape_.group_size;
  }

  [[nodiscard]] static std::uint64_t columns_unlike(const float* values, float plain) noexcept {
    std::uint64_t columns = 0;
#pragma GCC unroll 8
    for (int column = 0; column < tile_tokens; column += lanes)
      columns |= differing_lanes(load(values + column), splat(plain)) << column;
    return columns;
  }

  /// Loads a query's mask over the tile into `row`. Returns false if `row` holds it already, as happens when the heads
  /// of a token share a mask.
  bool read_mask(mask_row& row, const key_tile& tile, int index, int query) const noexcept {
    const shaped_tensor<const void>& mask = bias_.mask;
    const std::int64_t offset = places_[query].token * mask.strides.token + head_of(index, query) * mask.strides.head;
    if (std::exchange(row.offset, offset) == offset) return false;

    if (~tile.present != 0) std::fill_n(row.values, tile_tokens, hiding_mask_value);
    const tile_piece& first = tile.pieces()[0];
    fetch_elements(mask, offset + first.position + tile_tokens, tile_tokens);  // prefetches the next tile's mask
    const tile_piece& last = tile.pieces()[tile.piece_count - 1];
    if (last.position - first.position == last.column - first.column) {
      read_elements(mask, offset + first.position, last.column + last.tokens - first.column, row.values + first.column);
    } else {
      for (const tile_piece& piece : tile.pieces())
        read_elements(mask, offset + piece.position, piece.tokens, row.values + piece.column);
    }
#pragma GCC unroll 8
    for (int column = 0; column < tile_tokens; column += lanes)
      store(row.values + column, maximum(splat(hiding_mask_value), load(row.values + column)));
    row.open = columns_unlike(row.values, hiding_mask_value);
    return true;
  }

  /// Adds ALiBi's term. Positions count from the tile's first, so that they are exact as floats.
  void add_distances(float* logits, const key_tile& tile, int index) const noexcept {
    const std::int32_t origin = tile.pieces()[0].position;
    float positions[tile_tokens]{};
    for (const tile_piece& piece : tile.pieces()) {
      for (int token = 0; token < piece.tokens; ++token)
        positions[piece.column + token] = static_cast<float>(depth_position(piece.position + token) - origin);
    }
    for (int query = 0; query < queries_; ++query, logits += tile_tokens) {
      const vec own = splat(static_cast<float>(places_[query].position - origin));
      const vec factor = splat(-bias_.distance_factor(head_of(index, query)) * log2_e);
      for (int column = 0; column < tile_tokens; column += lanes) {
        const vec key = load(positions + column);
        const vec distance = maximum(subtract(own, key), subtract(key, own));
        store(logits + column, multiply_add(distance, factor, load(logits + column)));
      }
    }
  }

  const logit_bias& bias_;
  const attention_shape& shape_;
  const batch_row* row_ = nullptr;
  int queries_ = 0;
  int heads_ = 0;
  place places_[max_item_queries];
};
