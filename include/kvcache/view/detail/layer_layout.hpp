#pragma once

#include <cstddef>
#include <cstdint>

#include "kvcache/core/config.hpp"
#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/view/layer_view.hpp"

namespace kvcache::detail {

inline constexpr std::int64_t pool_alignment = 16;

/// Where one layer's arrays are, within its part of a block. The part is cut into sections: one for each head, or one
/// in all if it is token-major. A section has the first plane's codes, the second's, and then their scales. With
/// `joined_rows`, the two planes' codes alternate token by token.
template <storage_policy Storage>
class layer_layout {
  using first_format = typename Storage::first_format;
  using second_format = typename Storage::second_format;

 public:
  static constexpr void validate(const head_shape& heads, block_layout layout) {
    constexpr std::size_t first_size = sizeof(typename packing<first_format>::stored);
    constexpr std::size_t second_size = sizeof(typename packing<second_format>::stored);
    detail::validate(heads);
    require(!Storage::is_latent || heads.value_size <= heads.head_size, "with latent storage, value_size (",
            heads.value_size, ") is the latent width and must be less than head_size (", heads.head_size,
            "), which adds the rotary width, or equal to it if there is no rotary part");
    require(layout != block_layout::joined_rows || first_size == second_size,
            "joined_rows needs codes of one size, but the planes' have ", first_size, " and ", second_size, " bytes");
  }

  KVCACHE_HOST_DEVICE constexpr layer_layout(const head_shape& heads, int block_size, block_layout layout) noexcept
      : layout_(layout),
        block_size_(block_size),
        heads_(heads.kv_heads),
        section_heads_(layout == block_layout::token_major ? heads.kv_heads : 1) {
    first_.width = Storage::is_latent ? heads.value_size : heads.head_size;
    second_.width = Storage::is_latent ? heads.head_size - heads.value_size : heads.value_size;
    if (layout == block_layout::joined_rows) {
      first_.codes = append(joined_row_bytes() * block_size_);
      second_.codes = first_.codes + row_bytes<first_format>(first_);
    } else {
      first_.codes = append(row_bytes<first_format>(first_) * block_size_);
      second_.codes = append(row_bytes<second_format>(second_) * block_size_);
    }
    append_scales<first_format>(first_);
    append_scales<second_format>(second_);
  }

  [[nodiscard]] constexpr std::int64_t bytes() const noexcept { return section_bytes_ * (heads_ / section_heads_); }

  /// Of the plane that only keys use.
  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr int key_width() const noexcept {
    return Storage::is_latent ? second_.width : first_.width;
  }

  /// How many parts of `bytes()` one block's staged keys take: a power of two, or 0 if the format stages none.
  [[nodiscard]] constexpr int staging_parts() const noexcept {
    if (!staged_storage<Storage>) return 0;
    int parts = 1;
    while (std::int64_t{sizeof(half)} * heads_ * key_width() * (block_size_ / parts) > bytes()) parts *= 2;
    return parts;
  }

  // `start` is the layer's part of block 0. A latent plane is also the values, so the rotary plane is the one that gets
  // transposed.
  [[nodiscard]] KVCACHE_HOST_DEVICE plane_view<first_format> first_plane(std::byte* start,
                                                                         std::int64_t block_bytes) const noexcept {
    return plane<first_format>(start, block_bytes, first_, !Storage::is_latent);
  }
  [[nodiscard]] KVCACHE_HOST_DEVICE plane_view<second_format> second_plane(std::byte* start,
                                                                           std::int64_t block_bytes) const noexcept {
    return plane<second_format>(start, block_bytes, second_, Storage::is_latent);
  }
  /// A block of staged keys is [head][token][channel], for `tokens` tokens.
  [[nodiscard]] KVCACHE_HOST_DEVICE plane_view<f16> staged_keys(std::byte* start, std::int64_t block_bytes,
                                                                int tokens) const noexcept {
    return {reinterpret_cast<half*>(start),
            key_width(),
            {block_bytes / 2, std::int64_t{tokens} * key_width(), key_width()}};
  }

 private:
  struct plane_offsets {
    int width = 0;
    std::int64_t codes = 0;
    std::int64_t scales = 0;
    std::int64_t centres = 0;
  };

  /// Adds an array with `head_bytes` for each head to the section, and returns its offset.
  KVCACHE_HOST_DEVICE constexpr std::int64_t append(std::int64_t head_bytes) noexcept {
    const std::int64_t offset = section_bytes_;
    section_bytes_ += round_up(head_bytes * section_heads_, pool_alignment);
    return offset;
  }

  template <class Format>
  [[nodiscard]] KVCACHE_HOST_DEVICE static constexpr std::int64_t row_bytes(const plane_offsets& plane) noexcept {
    return std::int64_t{sizeof(typename Format::code)} * packing<Format>::packs(plane.width);
  }
  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr std::int64_t joined_row_bytes() const noexcept {
    return row_bytes<first_format>(first_) + row_bytes<second_format>(second_);
  }

  template <class Format>
  KVCACHE_HOST_DEVICE constexpr void append_scales(plane_offsets& plane) noexcept {
    const std::int64_t bytes = std::int64_t{sizeof(typename scale_of<Format>::type)} * scales_per_head<Format>(plane);
    if (scaled_format<Format> || staged_format<Format>) plane.scales = append(bytes);
    if (staged_format<Format>) plane.centres = append(bytes);  // a centre is as large as a step
  }

  template <class Format>
  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr int scales_per_head(const plane_offsets& plane) const noexcept {
    return staged_format<Format> ? plane.width : block_size_;
  }

  [[nodiscard]] KVCACHE_HOST_DEVICE plane_strides strides(std::int64_t block_bytes, std::int64_t element_bytes,
                                                          std::int64_t width, bool is_key) const noexcept {
    const std::int64_t block = block_bytes / element_bytes;
    const std::int64_t section = section_bytes_ / element_bytes;
    if (layout_ == block_layout::token_major) return {.block = block, .head = width, .token = width * section_heads_};
    if ((layout_ == block_layout::transposed_keys || layout_ == block_layout::interleaved) && is_key)
      return {.block = block, .head = section, .token = 1, .channel = block_size_};
    return {.block = block, .head = section, .token = width};
  }

  template <class Format>
  [[nodiscard]] KVCACHE_HOST_DEVICE plane_view<Format> plane(std::byte* start, std::int64_t block_bytes,
                                                             const plane_offsets& offsets, bool is_key) const noexcept {
    plane_view<Format> view;
    view.width = offsets.width;
    view.codes = reinterpret_cast<decltype(view.codes)>(start + offsets.codes);
    view.strides = strides(block_bytes, sizeof(*view.codes), std::int64_t{view.packs()} * packing<Format>::pack_size,
                           is_key && !grouped_format<Format>);
    if (layout_ == block_layout::joined_rows)
      view.strides.token = joined_row_bytes() / std::int64_t{sizeof(*view.codes)};
    // A latent plane is summed over channels as a key and over tokens as a value, so no interleaving suits it.
    view.is_interleaved = layout_ == block_layout::interleaved && interleave_depth<Format> > 1 &&
                          (is_key || !Storage::is_latent) && block_size_ % (is_key ? 32 : 16) == 0 &&
                          suits_dot_products(is_key, view.width, packing<Format>::pack_channels);
    if (view.is_interleaved) (is_key ? view.strides.token : view.strides.channel) = interleave_depth<Format>;
    if constexpr (scaled_format<Format> || staged_format<Format>) {
      view.scales = reinterpret_cast<decltype(view.scales)>(start + offsets.scales);
      view.scale_strides = strides(block_bytes, sizeof(*view.scales), scales_per_head<Format>(offsets), false);
      view.scale_strides.token = staged_format<Format> ? 0 : 1;
    }
    if constexpr (staged_format<Format>)
      view.centres = reinterpret_cast<decltype(view.centres)>(start + offsets.centres);
    return view;
  }

  block_layout layout_;
  int block_size_;
  int heads_;
  int section_heads_;
  plane_offsets first_;
  plane_offsets second_;
  std::int64_t section_bytes_ = 0;
};

}  // namespace kvcache::detail
