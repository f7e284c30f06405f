#pragma once

#include <cstddef>
#include <cstdint>

#include "kvcache/core/config.hpp"
#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/view/layer_view.hpp"

namespace kvcache::detail {

/// Where everything is inside a block. A block is one run of bytes: its group's layers in turn, each
/// cut into sections (one a head, or one in all if token-major) of first-plane codes, second-plane
/// codes and then their scales. With `joined_rows`, the two planes' codes alternate token by token.
template <storage_policy Storage>
class pool_layout {
  using first_format = typename Storage::first_format;
  using second_format = typename Storage::second_format;

 public:
  static constexpr std::int64_t alignment = 16;

  /// A `block_size` of 0 is the formats' own choice.
  constexpr pool_layout(const model_shape& model, int layers_per_group, int block_size, block_layout layout)
      : layout_(layout),
        block_size_(block_size != 0 ? block_size : usual_block_size()),
        section_heads_(layout == block_layout::token_major ? model.kv_heads : 1) {
    validate(model);
    validate_block_size(block_size_);
    const int value_size = value_size_of(model);
    require(!Storage::is_latent || value_size < model.head_size, "with latent storage, value_size (", value_size,
            ") is the latent width and must be less than head_size (", model.head_size,
            "), which adds the rotary width");
    first_.width = Storage::is_latent ? value_size : model.head_size;
    second_.width = Storage::is_latent ? model.head_size - value_size : value_size;

    if (layout == block_layout::joined_rows) {
      append_joined_codes();
    } else {
      first_.codes = append(row_bytes<first_format>(first_) * block_size_);
      second_.codes = append(row_bytes<second_format>(second_) * block_size_);
    }
    append_scales<first_format>(first_);
    append_scales<second_format>(second_);
    layer_bytes_ = section_bytes_ * (model.kv_heads / section_heads_);
    block_bytes_ = layer_bytes_ * layers_per_group;

    if constexpr (staged_storage<Storage>) {
      const std::int64_t token_bytes = std::int64_t{sizeof(half)} * model.kv_heads * staged_width();
      for (staging_parts_ = 1; token_bytes * (block_size_ / staging_parts_) > layer_bytes_;) staging_parts_ *= 2;
    }
  }

  [[nodiscard]] block_layout layout() const noexcept { return layout_; }
  [[nodiscard]] constexpr int block_size() const noexcept { return block_size_; }
  /// The blocks that one block's staged keys take.
  [[nodiscard]] constexpr int staging_parts() const noexcept { return staging_parts_; }

  /// For the first layer of the first of `groups`, which the groups for staging follow.
  [[nodiscard]] key_staging staging(std::byte* pool, int groups) const noexcept {
    if (staging_parts_ == 0) return {};
    const int tokens = block_size_ / staging_parts_;
    const std::int64_t width = staged_width();
    return {.keys = {.codes = reinterpret_cast<half*>(pool),
                     .width = staged_width(),
                     .strides = {.block = block_bytes_ / 2, .head = tokens * width, .token = width}},
            .part_tokens = tokens,
            .group = groups};
  }

  [[nodiscard]] constexpr std::int64_t layer_bytes() const noexcept { return layer_bytes_; }
  [[nodiscard]] constexpr std::size_t block_bytes() const noexcept { return static_cast<std::size_t>(block_bytes_); }

  // A latent plane is also the values, so it is the rotary plane that gets transposed.
  [[nodiscard]] plane_view<first_format> first_plane(std::byte* pool) const noexcept {
    return plane<first_format>(pool, first_, !Storage::is_latent);
  }
  [[nodiscard]] plane_view<second_format> second_plane(std::byte* pool) const noexcept {
    return plane<second_format>(pool, second_, Storage::is_latent);
  }

 private:
  struct plane_offsets {
    int width = 0;
    std::int64_t codes = 0;
    std::int64_t scales = 0;
    std::int64_t centres = 0;
  };

  static constexpr int usual_block_size() noexcept {
    if constexpr (staged_storage<Storage>) {
      return key_format_of<Storage>::block_size;
    } else {
      return 16;
    }
  }

  [[nodiscard]] constexpr int staged_width() const noexcept { return (Storage::is_latent ? second_ : first_).width; }

  /// Adds an array with `head_bytes` for each head to the section, and returns its offset.
  constexpr std::int64_t append(std::int64_t head_bytes) noexcept {
    const std::int64_t offset = section_bytes_;
    section_bytes_ += round_up(head_bytes * section_heads_, alignment);
    return offset;
  }

  template <class Format>
  [[nodiscard]] static constexpr std::int64_t row_bytes(const plane_offsets& plane) noexcept {
    return std::int64_t{sizeof(typename Format::code)} * packing<Format>::packs(plane.width);
  }
  [[nodiscard]] constexpr std::int64_t joined_row_bytes() const noexcept {
    return row_bytes<first_format>(first_) + row_bytes<second_format>(second_);
  }

  constexpr void append_joined_codes() {
    constexpr std::size_t first_size = sizeof(typename packing<first_format>::stored);
    constexpr std::size_t second_size = sizeof(typename packing<second_format>::stored);
    require(first_size == second_size, "joined_rows needs codes of one size, but the planes' have ", first_size,
            " and ", second_size, " bytes");
    first_.codes = append(joined_row_bytes() * block_size_);
    second_.codes = first_.codes + row_bytes<first_format>(first_);
  }

  template <class Format>
  constexpr void append_scales(plane_offsets& plane) noexcept {
    const std::int64_t bytes = std::int64_t{sizeof(typename scale_of<Format>::type)} * scales_a_head<Format>(plane);
    if (scaled_format<Format> || staged_format<Format>) plane.scales = append(bytes);
    if (staged_format<Format>) plane.centres = append(bytes);  // each as large as a step
  }

  template <class Format>
  [[nodiscard]] constexpr int scales_a_head(const plane_offsets& plane) const noexcept {
    return staged_format<Format> ? plane.width : block_size_;
  }

  [[nodiscard]] plane_strides strides(std::int64_t element_bytes, std::int64_t width, bool is_key) const noexcept {
    const std::int64_t block = block_bytes_ / element_bytes;
    const std::int64_t section = section_bytes_ / element_bytes;
    if (layout_ == block_layout::token_major) return {.block = block, .head = width, .token = width * section_heads_};
    if ((layout_ == block_layout::transposed_keys || layout_ == block_layout::interleaved) && is_key)
      return {.block = block, .head = section, .token = 1, .channel = block_size_};
    return {.block = block, .head = section, .token = width};
  }

  template <class Format>
  [[nodiscard]] plane_view<Format> plane(std::byte* pool, const plane_offsets& offsets, bool is_key) const noexcept {
    plane_view<Format> view{.width = offsets.width};
    view.codes = reinterpret_cast<decltype(view.codes)>(pool + offsets.codes);
    view.strides = strides(sizeof(*view.codes), std::int64_t{view.packs()} * packing<Format>::pack_size,
                           is_key && !grouped_format<Format>);
    if (layout_ == block_layout::joined_rows)
      view.strides.token = joined_row_bytes() / std::int64_t{sizeof(*view.codes)};
    // A latent plane is summed both ways, so no interleaving suits it.
    view.is_interleaved = layout_ == block_layout::interleaved && interleave_depth<Format> > 1 &&
                          (is_key || !Storage::is_latent) && block_size_ % (is_key ? 32 : 16) == 0 &&
                          suits_dot_products(is_key, view.width, packing<Format>::pack_channels);
    if (view.is_interleaved) (is_key ? view.strides.token : view.strides.channel) = interleave_depth<Format>;
    if constexpr (scaled_format<Format> || staged_format<Format>) {
      view.scales = reinterpret_cast<decltype(view.scales)>(pool + offsets.scales);
      view.scale_strides = strides(sizeof(*view.scales), scales_a_head<Format>(offsets), false);
      view.scale_strides.token = staged_format<Format> ? 0 : 1;
    }
    if constexpr (staged_format<Format>)
      view.centres = reinterpret_cast<decltype(view.centres)>(pool + offsets.centres);
    return view;
  }

  block_layout layout_;
  int block_size_;
  int section_heads_;
  int staging_parts_ = 0;
  plane_offsets first_;
  plane_offsets second_;
  std::int64_t section_bytes_ = 0;
  std::int64_t layer_bytes_ = 0;
  std::int64_t block_bytes_ = 0;
};

}  // namespace kvcache::detail
