#pragma once

#include <cstdint>

#include "kvcache/core/host_device.hpp"
#include "kvcache/core/ids.hpp"
#include "kvcache/storage/storage_format.hpp"

namespace kvcache {

/// In elements, not bytes.
struct plane_strides {
  std::int64_t block = 0;
  std::int64_t head = 0;
  std::int64_t token = 0;
  std::int64_t channel = 1;

  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr std::int64_t at(block_id in_block, int in_head,
                                                              int offset) const noexcept {
    return index_of(in_block) * block + in_head * head + offset * token;
  }
};

/// One layer's keys, or its values: a strided array [block][head][token][channel] of codes.
template <storage_format Format>
struct plane_view {
  using format = Format;
  using code = typename Format::code;

  code* codes = nullptr;
  int width = 0;  ///< Channels in a head.
  plane_strides strides{};

  /// [block][head][token], for a `scaled_format` only.
  float* scales = nullptr;
  plane_strides scale_strides{};

  /// The code of a token's first channel. `offset` counts tokens from the start of the block.
  [[nodiscard]] KVCACHE_HOST_DEVICE code* row(block_id block, int head, int offset) const noexcept {
    return codes + strides.at(block, head, offset);
  }

  [[nodiscard]] KVCACHE_HOST_DEVICE float scale([[maybe_unused]] block_id block, [[maybe_unused]] int head,
                                                [[maybe_unused]] int offset) const noexcept {
    if constexpr (scaled_format<Format>) {
      return scales[scale_strides.at(block, head, offset)];
    } else {
      return 1;
    }
  }

  [[nodiscard]] KVCACHE_HOST_DEVICE float read(block_id block, int head, int offset, int channel) const noexcept {
    return static_cast<float>(row(block, head, offset)[channel * strides.channel]) * scale(block, head, offset);
  }
};

}  // namespace kvcache
