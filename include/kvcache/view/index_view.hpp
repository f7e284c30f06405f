#pragma once

#include <cstddef>
#include <cstdint>

#include "kvcache/core/detail/float8.hpp"
#include "kvcache/core/float16.hpp"
#include "kvcache/core/ids.hpp"
#include "kvcache/core/model_shape.hpp"

namespace kvcache {

/// One layer's index plane: an array [block][entry][channel]. An entry is stored in the block of its last token, so
/// `layer.find(table_row, last_position(entry))` gives the `block` and the `offset` that the calls here take.
struct index_view {
  std::byte* codes = nullptr;
  std::int64_t block_bytes = 0;
  int width = 0;          ///< 0 if the layer has no index plane.
  int tokens = 1;         ///< For each entry.
  int scales_offset = 0;  ///< Bytes from a block's codes to its scales, which only fp8 has.
  index_format format = index_format::f16;

  [[nodiscard]] KVCACHE_HOST_DEVICE bool empty() const noexcept { return width == 0; }
  [[nodiscard]] KVCACHE_HOST_DEVICE std::int32_t last_position(std::int32_t entry) const noexcept {
    return (entry + 1) * tokens - 1;
  }

  /// The entry's `width` codes, which are contiguous. `Code` must suit the format.
  template <class Code = std::byte>
  [[nodiscard]] KVCACHE_HOST_DEVICE Code* row(block_id block, int offset) const noexcept {
    const std::int64_t in_block = std::int64_t{offset / tokens} * width * detail::code_bytes(format);
    return reinterpret_cast<Code*>(codes + index_of(block) * block_bytes + in_block);
  }
  [[nodiscard]] KVCACHE_HOST_DEVICE bfloat16& scale(block_id block, int offset) const noexcept {
    return reinterpret_cast<bfloat16*>(codes + index_of(block) * block_bytes + scales_offset)[offset / tokens];
  }

  /// One stored value, decoded.
  [[nodiscard]] KVCACHE_HOST_DEVICE float read(block_id block, int offset, int channel) const noexcept {
    if (format == index_format::f32) return row<float>(block, offset)[channel];
    if (format == index_format::f16) return static_cast<float>(row<half>(block, offset)[channel]);
    if (format == index_format::bf16) return static_cast<float>(row<bfloat16>(block, offset)[channel]);
    return static_cast<float>(row<detail::float8_e4m3>(block, offset)[channel]) *
           static_cast<float>(scale(block, offset));
  }
};

}  // namespace kvcache
