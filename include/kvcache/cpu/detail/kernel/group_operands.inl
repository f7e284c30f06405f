// Describes a tile of a `scaled_group_format` to a `dot_kernel`, one group of channels at a time. Part of kernel.inl.

/// The prefetch steps that are issued before a group is copied, to keep memory busy meanwhile.
inline constexpr int group_copy_prefetches = 4;

/// The rows of one head of a tile. A column with no token repeats another, and gets a scale of 0.
template <scaled_group_format Format>
class group_rows {
  using layout = typename Format::group_layout;

 public:
  /// 4-bit codes are stored with 8 added. An exclusive or with this makes both codes of a byte signed.
  static constexpr std::uint8_t flip = layout::bits == 4 ? 0x88 : 0;
  static constexpr int depth = dot_depth<dot_code<Format>>;

  group_rows(const plane_view<Format>& plane, int head, const key_tile& tile) noexcept
      : present_(tile.present), group_stride_(plane.strides.channel * packing<Format>::pack_size) {
    find_rows(plane, head, tile, rows_);
  }

  /// Copies one group's codes to [byte ÷ depth][column][depth].
  void copy_keys(std::int64_t group, std::byte* to) const noexcept {
    constexpr int columns = square_bytes / depth;
    for (std::int64_t byte = 0; byte < layout::code_bytes; byte += 16) {
      for (std::int64_t column = 0; column < tile_tokens; column += columns) {
        transpose_rows<depth, flip>(rows_ + column, codes_of(group) + byte, to + byte * tile_tokens + column * depth,
                                    tile_tokens * depth);
      }
    }
  }

  /// Copies one group's codes to [column ÷ depth][byte][depth].
  void copy_values(std::int64_t group, std::byte* to) const noexcept {
#pragma GCC unroll 4
    for (std::int64_t column = 0; column < tile_tokens; column += depth)
      zip_rows<depth, flip>(rows_ + column, codes_of(group), to + column * layout::code_bytes);
  }

  void copy_scales(std::int64_t group, half* to) const noexcept {
#pragma GCC unroll 16
    for (int column = 0; column < tile_tokens; ++column)
      std::memcpy(static_cast<void*>(to + column), rows_[column] + group * group_stride_, sizeof(half));
  }

  /// Converts the scales to floats. It is separate from `copy_scales`, so that the 2-byte stores there have reached the
  /// cache before they are loaded here as vectors.
  void widen_scales(const half* scales, float* to) const noexcept {
    convert_run(scales, 1, tile_tokens, to);
    for (int column = 0; ~present_ != 0 && column < tile_tokens; column += lanes)
      store(to + column, select(present_ >> column, load(to + column), splat(0)));
  }

 private:
  [[nodiscard]] std::int64_t codes_of(std::int64_t group) const noexcept {
    return group * group_stride_ + layout::scale_bytes;
  }

  const std::byte* rows_[tile_tokens];
  std::uint64_t present_;
  std::int64_t group_stride_;
};

/// logits (+)= queries · keys
template <scaled_group_format Format>
void score_by_dots(dot_kernel kernel, const plane_view<Format>& plane, const tile_step& step, const float* queries,
                   float /*scale*/, bool adds, prefetch_list ahead, const attention_shape& shape,
                   const scratch& memory) noexcept {
  auto* const copy = static_cast<std::byte*>(memory.codes);
  const group_rows<Format> rows(plane, step.head, step.tile);
  dot_product task;
  task.row_stride = tile_tokens;
  task.packs = Format::group_layout::code_bytes;
  task.queries = step.queries;
  task.query_stride = shape.key_stride();
  task.sums = memory.logits;
  task.column_scales = memory.scales;
  task.memory = memory.converted;
  for (std::int64_t panel = 0; panel < tile_panels; ++panel) {
    task.starts[panel] = copy + panel * panel_columns * rows.depth;
    task.scales[panel] = all_ones.data();
  }
  for (int group = 0, groups = plane.packs(); group < groups; ++group) {
    prefetch_list share = ahead.split_off(groups - group);
    share.fetch_some(group_copy_prefetches);
    half scales[tile_tokens];
    rows.copy_scales(group, scales);
    rows.copy_keys(group, copy);
    rows.widen_scales(scales, memory.scales);
    task.factors = queries + std::int64_t{group} * Format::channels;
    task.adds = adds || group > 0;
    kernel(task, share);
  }
}

/// states = corrections × states + weights · values
template <scaled_group_format Format>
void accumulate_by_dots(dot_kernel kernel, const plane_view<Format>& plane, const tile_step& step, float* states,
                        prefetch_list ahead, const attention_shape& shape, const scratch& memory) noexcept {
  auto* const copy = static_cast<std::byte*>(memory.codes);
  const group_rows<Format> rows(plane, step.head, step.tile);
  dot_product task;
  task.row_stride = task.packs = Format::group_layout::code_bytes;
  task.scales[0] = memory.scales;
  task.queries = step.queries;
  task.query_stride = shape.state_stride();
  task.factors = memory.logits;
  task.corrections = memory.corrections;
  task.memory = memory.converted;
  for (std::int64_t subtile = 0; subtile < tile_subtiles; ++subtile)
    task.starts[subtile] = copy + subtile * subtile_tokens * task.packs;
  for (int group = 0, groups = plane.packs(); group < groups; ++group) {
    prefetch_list share = ahead.split_off(groups - group);
    share.fetch_some(group_copy_prefetches);
    half scales[tile_tokens];
    rows.copy_scales(group, scales);
    rows.copy_values(group, copy);
    rows.widen_scales(scales, memory.scales);
    task.sums = states + std::int64_t{group} * Format::channels;
    kernel(task, share);
  }
}
