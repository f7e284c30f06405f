#pragma once

#include <cstdint>

#include "kvcache/core/model_shape.hpp"
#include "kvcache/core/visibility.hpp"
#include "kvcache/storage/storage.hpp"
#include "kvcache/table/table_view.hpp"
#include "kvcache/view/plane_view.hpp"

namespace kvcache {

enum class memory_space : std::uint8_t { host, device };

/// Where a token is stored.
struct token_place {
  block_id block = detail::no_block;
  int offset = 0;  ///< Tokens from the start of the block.

  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr bool is_held() const noexcept { return index_of(block) >= 0; }
};

/// All that a kernel needs to read or write one layer. Get one from `cache.view().layer(i)`, or fill
/// one in to describe tensors and a table of your own.
template <storage_policy Storage, table_view Table>
struct layer_view {
  using storage = Storage;

  plane_view<typename Storage::first_format> first{};    ///< Keys, or the latent vectors.
  plane_view<typename Storage::second_format> second{};  ///< Values, or the rotary parts.
  Table table{};

  int blocks = 0;  ///< Block ids are below this.
  int block_size = 0;
  int query_heads = 0;
  int kv_heads = 0;
  int window = 0;  ///< 0 for full attention.
  int group = 0;   ///< Which of a token's slots belongs to this layer.
  memory_space space = memory_space::host;

  [[nodiscard]] KVCACHE_HOST_DEVICE const auto& value_plane() const noexcept {
    if constexpr (Storage::is_latent) {
      return first;
    } else {
      return second;
    }
  }

  [[nodiscard]] KVCACHE_HOST_DEVICE int key_size() const noexcept {
    return first.width + (Storage::is_latent ? second.width : 0);
  }
  [[nodiscard]] KVCACHE_HOST_DEVICE int value_size() const noexcept { return value_plane().width; }
  [[nodiscard]] KVCACHE_HOST_DEVICE int queries_per_kv_head() const noexcept { return query_heads / kv_heads; }

  [[nodiscard]] KVCACHE_HOST_DEVICE bool has(block_id block) const noexcept {
    return 0 <= index_of(block) && index_of(block) < blocks;
  }

  /// Not held if the sequence has dropped that position, or has no block for it yet.
  [[nodiscard]] KVCACHE_HOST_DEVICE token_place find(std::int32_t table_row, std::int32_t position) const noexcept {
    const std::int32_t index = find_entry(table, table_row, position, block_size);
    if (index == table.size(table_row)) return {};
    const table_entry entry = table.entry(table_row, index);
    if (position < entry.first_position || !has(entry.block)) return {};
    return {entry.block, position - entry.first_position};
  }

  /// One stored value, decoded.
  [[nodiscard]] KVCACHE_HOST_DEVICE float key(token_place place, int kv_head, int channel) const noexcept {
    const auto [block, offset] = place;
    if (Storage::is_latent && channel >= first.width) return second.read(block, kv_head, offset, channel - first.width);
    return first.read(block, kv_head, offset, channel);
  }
  [[nodiscard]] KVCACHE_HOST_DEVICE float value(token_place place, int kv_head, int channel) const noexcept {
    return value_plane().read(place.block, kv_head, place.offset, channel);
  }
};

namespace detail {

inline void validate(position_range positions) {
  require_between("positions.end", positions.end, 0, longest_sequence);
  require_between("positions.begin", positions.begin, 0, positions.end);
}

template <class Format>
void validate(const plane_view<Format>& plane, const char* name) {
  require(plane.codes != nullptr, name, ".codes is null");
  require(0 < plane.width && plane.width <= widest_head, name, ".width (", plane.width, ") must be between 1 and ",
          widest_head);
  require(plane.strides.token > 0 && plane.strides.channel > 0, name,
          ".strides must be positive for tokens and channels");
  require(!scaled_format<Format> || plane.scales != nullptr, name, ".scales is null, but its format has scales");
}

template <class Storage, class Table>
void validate(const layer_view<Storage, Table>& layer, memory_space space) {
  require(layer.space == space, space == memory_space::host ? "a CPU kernel was given a view of device memory"
                                                            : "a CUDA kernel was given a view of host memory");
  validate(layer.first, "first");
  validate(layer.second, "second");
  validate_heads(layer.query_heads, layer.kv_heads);
  require_between("blocks", layer.blocks, 1, INT32_MAX);
  require_between("block_size", layer.block_size, 1, largest_block);
  require_between("window", layer.window, 0, longest_sequence);
  if constexpr (requires { layer.table.block_size; }) {
    require(layer.table.block_size == layer.block_size, "table.block_size (", layer.table.block_size,
            ") must equal the layer's block_size (", layer.block_size, ")");
  }
}

}  // namespace detail
}  // namespace kvcache
