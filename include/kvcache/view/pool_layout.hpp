#pragma once

#include <cstddef>
#include <cstdint>

#include "kvcache/core/arithmetic.hpp"
#include "kvcache/core/config.hpp"
#include "kvcache/view/layer_view.hpp"

namespace kvcache::detail {

/// Where everything is inside a block. A block is one run of bytes: its group's layers in turn, each
/// cut into sections (one a head, or one in all if token-major) of first-plane codes, second-plane
/// codes and then their scales.
template <storage_policy Storage>
class pool_layout {
  using first_format = typename Storage::first_format;
  using second_format = typename Storage::second_format;

 public:
  static constexpr std::int64_t alignment = 16;

  pool_layout(const model_shape& model, int layers_per_group, int block_size, block_layout layout)
      : layout_(layout),
        block_size_(block_size),
        section_heads_(layout == block_layout::token_major ? model.kv_heads : 1) {
    validate(model);
    validate_block_size(block_size);
    const int value_size = value_size_of(model);
    require(!Storage::is_latent || value_size < model.head_size, "with latent storage, value_size (", value_size,
            ") is the latent width and must be less than head_size (", model.head_size,
            "), which adds the rotary width");
    first_.width = Storage::is_latent ? value_size : model.head_size;
    second_.width = Storage::is_latent ? model.head_size - value_size : value_size;

    first_.codes = append(first_.width * std::int64_t{sizeof(typename first_format::code)});
    second_.codes = append(second_.width * std::int64_t{sizeof(typename second_format::code)});
    if constexpr (scaled_format<first_format>) first_.scales = append(sizeof(float));
    if constexpr (scaled_format<second_format>) second_.scales = append(sizeof(float));
    layer_bytes_ = section_bytes_ * (model.kv_heads / section_heads_);
    block_bytes_ = layer_bytes_ * layers_per_group;
  }

  [[nodiscard]] std::int64_t layer_bytes() const noexcept { return layer_bytes_; }
  [[nodiscard]] std::size_t block_bytes() const noexcept { return static_cast<std::size_t>(block_bytes_); }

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
  };

  /// Adds an array with `row_bytes` for each token and head to the section, and returns its offset.
  std::int64_t append(std::int64_t row_bytes) noexcept {
    const std::int64_t offset = section_bytes_;
    section_bytes_ += round_up(row_bytes * block_size_ * section_heads_, alignment);
    return offset;
  }

  [[nodiscard]] plane_strides strides(std::int64_t element_bytes, std::int64_t width, bool is_key) const noexcept {
    const std::int64_t block = block_bytes_ / element_bytes;
    const std::int64_t section = section_bytes_ / element_bytes;
    if (layout_ == block_layout::token_major) return {.block = block, .head = width, .token = width * section_heads_};
    if (layout_ == block_layout::transposed_keys && is_key)
      return {.block = block, .head = section, .token = 1, .channel = block_size_};
    return {.block = block, .head = section, .token = width};
  }

  template <class Format>
  [[nodiscard]] plane_view<Format> plane(std::byte* pool, const plane_offsets& offsets, bool is_key) const noexcept {
    using code = typename Format::code;
    plane_view<Format> view{.codes = reinterpret_cast<code*>(pool + offsets.codes),
                            .width = offsets.width,
                            .strides = strides(sizeof(code), offsets.width, is_key)};
    if constexpr (scaled_format<Format>) {
      view.scales = reinterpret_cast<float*>(pool + offsets.scales);
      view.scale_strides = strides(sizeof(float), 1, false);
    }
    return view;
  }

  block_layout layout_;
  int block_size_;
  int section_heads_;
  plane_offsets first_;
  plane_offsets second_;
  std::int64_t section_bytes_ = 0;
  std::int64_t layer_bytes_ = 0;
  std::int64_t block_bytes_ = 0;
};

}  // namespace kvcache::detail
