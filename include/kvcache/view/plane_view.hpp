#pragma once

#include <cstdint>
#include <cstring>

#include "kvcache/core/host_device.hpp"
#include "kvcache/core/ids.hpp"
#include "kvcache/storage/detail/interleaving.hpp"
#include "kvcache/storage/detail/packing.hpp"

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
  using code = typename detail::packing<Format>::stored;
  using scale_type = typename detail::scale_of<Format>::type;

  code* codes = nullptr;
  int width = 0;  ///< Channels in a head.
  plane_strides strides{};

  /// [block][head][token] for a `scaled_format`, and [block][head][channel] for staged keys.
  scale_type* scales = nullptr;
  plane_strides scale_strides{};
  /// The offsets of staged keys, laid out like `scales`.
  typename detail::scale_of<Format>::centre* centres = nullptr;
  bool is_interleaved = false;  ///< True for `block_layout::interleaved`, which only a cache's own views use.

  /// The code of a token's first channel. `offset` counts tokens from the start of the block.
  [[nodiscard]] KVCACHE_HOST_DEVICE code* row(block_id block, int head, int offset) const noexcept {
    return codes + strides.at(block, head, offset) - interleave_shift<false>(offset, strides.token);
  }

  /// A *pack* is the smallest part of a head that can be written alone: one code, a byte of two 4-bit codes, or a
  /// group.
  [[nodiscard]] KVCACHE_HOST_DEVICE int packs() const noexcept { return detail::packing<Format>::packs(width); }
  [[nodiscard]] KVCACHE_HOST_DEVICE code* pack(block_id block, int head, int offset, int index) const noexcept {
    return row(block, head, offset) + index * strides.channel * detail::packing<Format>::pack_size -
           interleave_shift<true>(index, strides.channel);
  }
  // Older names of `packs` and `pack`.
  [[nodiscard]] KVCACHE_HOST_DEVICE int units() const noexcept { return packs(); }
  [[nodiscard]] KVCACHE_HOST_DEVICE code* unit(block_id block, int head, int offset, int index) const noexcept {
    return pack(block, head, offset, index);
  }

  /// Decodes one pack of a `grouped_format` into its channels.
  template <std::size_t Channels>
  KVCACHE_HOST_DEVICE void decode(block_id block, int head, int offset, int index,
                                  float (&values)[Channels]) const noexcept {
    typename Format::code group;
    std::memcpy(static_cast<void*>(&group), pack(block, head, offset, index), sizeof group);
    Format::decode(group, values);
  }

  [[nodiscard]] KVCACHE_HOST_DEVICE float read(block_id block, int head, int offset, int channel) const noexcept {
    float value = read_code(block, head, offset, channel);
    const std::int64_t index = scale_strides.at(block, head, offset) + (detail::staged_format<Format> ? channel : 0);
    if constexpr (scaled_format<Format> || detail::staged_format<Format>) value *= static_cast<float>(scales[index]);
    if constexpr (detail::staged_format<Format>) value += static_cast<float>(centres[index]);
    return value;
  }

 private:
  /// In an interleaved plane, an element lies this far before the address that its stride gives. `index` is a pack's
  /// index for keys, and a token's offset for values. The result is 0 if the plane is not interleaved along that axis.
  template <bool IsOfKeys>
  [[nodiscard]] KVCACHE_HOST_DEVICE std::int64_t interleave_shift([[maybe_unused]] int index,
                                                                  [[maybe_unused]] std::int64_t stride) const noexcept {
    if constexpr (detail::interleave_depth<Format> > 1 && IsOfKeys == detail::staged_format<Format>) {
      if (is_interleaved) return index % detail::interleave_depth<Format> * (stride - 1);
    }
    return 0;
  }

  [[nodiscard]] KVCACHE_HOST_DEVICE float read_code(block_id block, int head, int offset, int channel) const noexcept {
    if constexpr (grouped_format<Format>) {
      float values[std::size_t{Format::channels}];
      decode(block, head, offset, channel / Format::channels, values);
      return values[channel % Format::channels];
    } else if constexpr (detail::nibble_format<Format>) {
      if (channel < packs()) return static_cast<float>(detail::nibble<0>{*pack(block, head, offset, channel)});
      return static_cast<float>(detail::nibble<1>{*pack(block, head, offset, channel - packs())});
    } else {
      return static_cast<float>(*pack(block, head, offset, channel));
    }
  }
};

}  // namespace kvcache
