#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kvcache/core/layer_groups.hpp"
#include "kvcache/view/detail/index_layout.hpp"
#include "kvcache/view/detail/layer_layout.hpp"
#include "kvcache/view/detail/state_layout.hpp"

namespace kvcache::detail {

/// Where each layer is inside a block. A block is one run of bytes, with its group's layers one after another, each
/// with its index plane after its keys and values. It is as large as the largest group needs, or as the states do.
template <storage_policy Storage>
class pool_layout {
 public:
  /// A `block_size` of 0 is the formats' own choice, or more if the model needs it. The states take at most
  /// `state_parts` blocks.
  KVCACHE_CONSTEXPR pool_layout(std::span<const layer_place> places, int block_size, block_layout layout,
                                int state_parts = max_state_parts)
      : places_(places.begin(), places.end()),
        layout_(layout),
        block_size_(block_size != 0 ? block_size : default_block_size()) {
    validate_block_size(block_size_);
    for (const layer_place& place : places_) {
      if (!place.has_keys()) continue;
      layer_layout<Storage>::validate(place.heads, layout);
      require(!Storage::is_latent || place.has_value_size,
              "latent storage needs value_size, the latent width, which must be less than head_size (",
              place.heads.head_size, "), or equal to it if there is no rotary part");
    }
    place_tokens();
    // More tokens make a block larger without padding it, but hits then end at fewer places.
    while (block_size == 0 && block_size_ < 256 &&
           !states_fit(places_, greater(block_bytes_, widest_state_row(places_)), state_parts)) {
      block_size_ *= 2;
      place_tokens();
    }
    place_summaries();
    block_bytes_ = bytes_to_fit_states(places_, block_bytes_, state_parts);
    state_parts_ = static_cast<int>(place_states(places_, block_bytes_));
  }

  /// With their offsets.
  [[nodiscard]] KVCACHE_CONSTEXPR std::span<const layer_place> places() const noexcept { return places_; }
  /// The bytes of a layer's own keys and values in one block.
  [[nodiscard]] constexpr std::int64_t key_bytes(const layer_place& place) const noexcept {
    return place.has_keys() && place.keys_from < 0 ? layer(place).bytes() : 0;
  }
  [[nodiscard]] constexpr layer_layout<Storage> layer(const layer_place& place) const noexcept {
    return {place.heads, block_size_, layout_};
  }

  [[nodiscard]] constexpr block_layout layout() const noexcept { return layout_; }
  [[nodiscard]] constexpr int block_size() const noexcept { return block_size_; }
  [[nodiscard]] constexpr std::size_t block_bytes() const noexcept { return static_cast<std::size_t>(block_bytes_); }
  /// The blocks that one block's staged keys take.
  [[nodiscard]] constexpr int staging_parts() const noexcept { return staging_parts_; }
  /// The blocks that one sequence's states take.
  [[nodiscard]] constexpr int state_parts() const noexcept { return state_parts_; }
  /// The bytes that each block has in the array of key summaries. Throws if `reading` does not suit the blocks.
  [[nodiscard]] constexpr std::size_t summary_bytes(selective_reading reading) const {
    validate(reading);
    if (!reading.is_on()) return 0;
    require(block_size_ >= summary_tokens, "selective reading needs a block_size (", block_size_, ") of at least ",
            summary_tokens);
    return static_cast<std::size_t>(summary_bytes_);
  }

 private:
  /// It holds an entry of every index plane.
  [[nodiscard]] KVCACHE_CONSTEXPR int default_block_size() const noexcept {
    int size = 16;
    if constexpr (staged_storage<Storage>) size = key_format_of<Storage>::block_size;
    for (const layer_place& place : places_) {
      while (place.index_keys.width > 0 && size < lesser(place.index_keys.tokens, largest_block)) size *= 2;
    }
    return size;
  }

  KVCACHE_CONSTEXPR void place_tokens() {
    std::vector<std::int64_t> group_bytes;
    staging_parts_ = staged_storage<Storage> ? 1 : 0;
    for (layer_place& place : places_) {
      if (place.keys_from >= 0) place.offset = places_[static_cast<std::size_t>(place.keys_from)].offset;
      if (!place.stores_tokens()) continue;
      const auto group = static_cast<std::size_t>(place.group);
      while (group_bytes.size() <= group) group_bytes.push_back(0);
      place.offset = group_bytes[group];
      place.index_offset = place.offset + key_bytes(place);
      group_bytes[group] = place.index_offset + index_layout(place.index_keys, block_size_).bytes();
      block_bytes_ = greater(block_bytes_, group_bytes[group]);
      if (place.has_keys()) staging_parts_ = greater(staging_parts_, layer(place).staging_parts());
    }
  }

  /// Only the layers that keep every token have summaries.
  KVCACHE_CONSTEXPR void place_summaries() {
    std::vector<std::int64_t> group_bytes;
    for (layer_place& place : places_) {
      if (!place.has_keys() || place.window != 0 || place.chunk != 0) continue;
      place.summary_bytes = summary_of<Storage>::bytes(place.heads.head_size);
      if (place.keys_from >= 0) {
        place.summary_offset = places_[static_cast<std::size_t>(place.keys_from)].summary_offset;
        continue;
      }
      const auto group = static_cast<std::size_t>(place.group);
      while (group_bytes.size() <= group) group_bytes.push_back(0);
      place.summary_offset = group_bytes[group];
      group_bytes[group] +=
          round_up(place.summary_bytes * place.heads.kv_heads * (block_size_ / summary_tokens), pool_alignment);
      summary_bytes_ = greater(summary_bytes_, group_bytes[group]);
    }
  }

  std::vector<layer_place> places_;
  block_layout layout_;
  int block_size_;
  int staging_parts_ = 0;
  int state_parts_ = 0;
  std::int64_t block_bytes_ = pool_alignment;
  std::int64_t summary_bytes_ = 0;
};

}  // namespace kvcache::detail
