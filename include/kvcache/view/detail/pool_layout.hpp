#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kvcache/core/layer_groups.hpp"
#include "kvcache/view/detail/layer_layout.hpp"

namespace kvcache::detail {

/// Where each layer is inside a block. A block is one run of bytes, with its group's layers one after another, and is
/// as large as the largest group needs.
template <storage_policy Storage>
class pool_layout {
 public:
  /// A `block_size` of 0 is the formats' own choice.
  KVCACHE_CONSTEXPR pool_layout(std::span<const layer_place> places, int block_size, block_layout layout)
      : places_(places.begin(), places.end()),
        layout_(layout),
        block_size_(block_size != 0 ? block_size : default_block_size()) {
    validate_block_size(block_size_);
    std::vector<std::int64_t> group_bytes;
    for (layer_place& place : places_) {
      layer_layout<Storage>::validate(place.heads, layout);
      if (place.keys_from >= 0) {
        place.offset = places_[static_cast<std::size_t>(place.keys_from)].offset;
        continue;
      }
      const auto group = static_cast<std::size_t>(place.group);
      while (group_bytes.size() <= group) group_bytes.push_back(0);
      place.offset = group_bytes[group];
      block_bytes_ = greater(block_bytes_, group_bytes[group] += layer(place).bytes());
      staging_parts_ = greater(staging_parts_, layer(place).staging_parts());
    }
  }

  /// With their offsets.
  [[nodiscard]] KVCACHE_CONSTEXPR std::span<const layer_place> places() const noexcept { return places_; }
  [[nodiscard]] constexpr layer_layout<Storage> layer(const layer_place& place) const noexcept {
    return {place.heads, block_size_, layout_};
  }

  [[nodiscard]] constexpr block_layout layout() const noexcept { return layout_; }
  [[nodiscard]] constexpr int block_size() const noexcept { return block_size_; }
  [[nodiscard]] constexpr std::size_t block_bytes() const noexcept { return static_cast<std::size_t>(block_bytes_); }
  /// The blocks that one block's staged keys take.
  [[nodiscard]] constexpr int staging_parts() const noexcept { return staging_parts_; }

 private:
  static constexpr int default_block_size() noexcept {
    if constexpr (staged_storage<Storage>) {
      return key_format_of<Storage>::block_size;
    } else {
      return 16;
    }
  }

  std::vector<layer_place> places_;
  block_layout layout_;
  int block_size_;
  int staging_parts_ = 0;
  std::int64_t block_bytes_ = 0;
};

}  // namespace kvcache::detail
