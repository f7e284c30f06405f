#pragma once

#include <cstddef>
#include <cstdint>

#include "kvcache/view/detail/layer_layout.hpp"
#include "kvcache/view/index_view.hpp"

namespace kvcache::detail {

/// The index plane's part of a block: its entries' codes, and then any scales. It is the same in every `block_layout`.
class index_layout {
 public:
  KVCACHE_HOST_DEVICE constexpr index_layout(index_shape shape, int block_size) noexcept
      : shape_(shape), entries_(ceil_div(block_size, shape.tokens)) {}

  /// These two are for one entry.
  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr std::int64_t row_bytes() const noexcept {
    return std::int64_t{shape_.width} * code_bytes(shape_.format);
  }
  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr std::int64_t scale_bytes() const noexcept {
    return shape_.width > 0 && shape_.format == index_format::fp8 ? sizeof(bfloat16) : 0;
  }

  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr std::int64_t scales_offset() const noexcept {
    return round_up(entries_ * row_bytes(), pool_alignment);
  }
  [[nodiscard]] constexpr std::int64_t bytes() const noexcept {
    return scales_offset() + round_up(entries_ * scale_bytes(), pool_alignment);
  }

  /// `start` is the plane's part of block 0.
  [[nodiscard]] KVCACHE_HOST_DEVICE index_view view(std::byte* start, std::int64_t block_bytes) const noexcept {
    return {start, block_bytes, shape_.width, shape_.tokens, static_cast<int>(scales_offset()), shape_.format};
  }

 private:
  index_shape shape_;
  int entries_;
};

}  // namespace kvcache::detail
