#pragma once

#include <cstdint>

#include "kvcache/core/model_shape.hpp"
#include "kvcache/core/visibility.hpp"
#include "kvcache/storage/floats.hpp"
#include "kvcache/storage/storage.hpp"
#include "kvcache/table/foreign_tables.hpp"
#include "kvcache/table/table_view.hpp"
#include "kvcache/view/index_view.hpp"
#include "kvcache/view/memory_space.hpp"
#include "kvcache/view/plane_view.hpp"
#include "kvcache/view/state_view.hpp"
#include "kvcache/view/summary_view.hpp"

namespace kvcache {

/// Where a token is stored.
struct token_place {
  block_id block = detail::no_block;
  int offset = 0;                      ///< Tokens from the start of the block.
  block_id staged = detail::no_block;  ///< Holds its key, if that is to be read from staging.

  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr bool is_held() const noexcept { return index_of(block) >= 0; }
};

namespace detail {

/// Where a staged format has the f16 keys of a sequence's newest block. They take more room than the block,
/// so they are cut by tokens into parts, each a block of the pool in a layer group of its own.
struct key_staging {
  plane_view<f16> keys{};
  int part_tokens = 0;
  int group = 0;  ///< That of the first part.
};

}  // namespace detail

/// All that a kernel needs to read or write one layer. Get one from `cache.view().layer(i)`, or fill
/// one in to describe tensors and a table of your own.
template <storage_policy Storage, table_view Table>
struct layer_view {
  using storage = Storage;
  static_assert(
      !detail::staged_storage<Storage> || requires(Table table) { table.of_group(0); },
      "int8 and int4 keys are staged, which takes a cache's own tables");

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
  detail::key_staging staging{};  ///< Only a cache's own views have it.
  int chunk = 0;                  ///< If not 0, a query sees only its own chunk of so many positions.
  bool is_shared = false;         ///< The keys and values are an earlier layer's, so `write` refuses this one.

  // Each of these is empty unless the layer has it.
  index_view index{};
  state_view recurrent{};
  state_view convolution{};
  summary_view summaries{};

  /// False for a layer with only an index plane or states, which `write`, `attend` and `gather` refuse.
  [[nodiscard]] KVCACHE_HOST_DEVICE bool has_keys() const noexcept {
    return kv_heads != 0 || (index.empty() && recurrent.empty() && convolution.empty());
  }

  [[nodiscard]] KVCACHE_HOST_DEVICE attention_span span() const noexcept { return {window, chunk}; }

  /// The plane that only keys use.
  [[nodiscard]] KVCACHE_HOST_DEVICE const auto& key_plane() const noexcept {
    if constexpr (Storage::is_latent) {
      return second;
    } else {
      return first;
    }
  }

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
    const std::int32_t number = find_entry(table, table_row, position, block_size);
    if (number == table.size(table_row)) return {};
    const table_entry entry = table.entry(table_row, number);
    if (position < entry.first_position || !has(entry.block)) return {};
    token_place place{entry.block, position - entry.first_position};
    if (number + 1 == table.size(table_row)) place.staged = staged_block(table_row, position);
    return place;
  }

  /// The block in which the key at `position` is staged, if it is.
  [[nodiscard]] KVCACHE_HOST_DEVICE block_id staged_block([[maybe_unused]] std::int32_t table_row,
                                                          [[maybe_unused]] std::int32_t position) const noexcept {
    if constexpr (detail::staged_storage<Storage>) {
      const Table part = table.of_group(staging.group + position % block_size / staging.part_tokens);
      const std::int32_t number = find_entry(part, table_row, position, block_size);
      if (number < part.size(table_row) && part.entry(table_row, number).first_position <= position)
        return part.entry(table_row, number).block;
    }
    return detail::no_block;
  }

  /// One stored value, decoded.
  [[nodiscard]] KVCACHE_HOST_DEVICE float key(token_place place, int kv_head, int channel) const noexcept {
    if constexpr (Storage::is_latent) {
      if (channel < first.width) return first.read(place.block, kv_head, place.offset, channel);
      channel -= first.width;
    }
    if (detail::staged_storage<Storage> && index_of(place.staged) >= 0)
      return staging.keys.read(place.staged, kv_head, place.offset % staging.part_tokens, channel);
    return key_plane().read(place.block, kv_head, place.offset, channel);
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

template <class Layer>
[[nodiscard]] int last_group(const Layer& layer) noexcept {
  const int part_tokens = layer.staging.part_tokens;
  return part_tokens == 0 ? layer.group : layer.staging.group + layer.block_size / part_tokens - 1;
}

/// The block size if the layer's keys are staged, and else 0.
template <class Layer>
[[nodiscard]] int staged_block_size(const Layer& layer) noexcept {
  return staged_storage<typename Layer::storage> ? layer.block_size : 0;
}

/// One channel of the layer's first or second plane.
template <class Layer>
[[nodiscard]] KVCACHE_HOST_DEVICE float read_plane(const Layer& layer, bool is_second, token_place place, int kv_head,
                                                   int channel) noexcept {
  if (!is_second) return layer.key(place, kv_head, channel);
  return Layer::storage::is_latent ? layer.key(place, kv_head, layer.first.width + channel)
                                   : layer.value(place, kv_head, channel);
}

template <class Layer>
void require_writable(const Layer& layer) {
  require(!layer.is_shared, "this layer reads an earlier layer's keys and values: call attend for it, but not write");
}

template <class Format>
void validate(const plane_view<Format>& plane, const char* name, bool is_of_cells) {
  require(plane.codes != nullptr, name, ".codes is null");
  require(0 < plane.width && plane.width <= widest_head, name, ".width (", plane.width, ") must be between 1 and ",
          widest_head);
  require(plane.strides.token > 0 && plane.strides.channel > 0, name,
          ".strides must be positive for tokens and channels");
  require(!scaled_format<Format> || plane.scales != nullptr, name, ".scales is null, but its format has scales");
  require(!is_of_cells ||
              (plane.strides.block == plane.strides.token && plane.scale_strides.block == plane.scale_strides.token),
          "with a table of cells, the strides of ", name, " for blocks and for tokens must be equal");
}

template <class Storage, class Table>
void validate(const layer_view<Storage, Table>& layer, memory_space space) {
  require_space(layer.space, space);
  require(layer.has_keys(),
          "this layer has only an index plane or states, and no keys and values for write, attend or gather");
  validate(layer.first, "first", lists_cells<Table>);
  if (layer.key_plane().width != 0 || !Storage::is_latent) validate(layer.second, "second", lists_cells<Table>);
  validate_heads(layer.query_heads, layer.kv_heads);
  require_between("blocks", layer.blocks, 1, INT32_MAX);
  require_between("block_size", layer.block_size, 1, largest_block);
  require_between("group", layer.group, 0, INT32_MAX);
  require_between("window", layer.window, 0, longest_sequence);
  require_between("chunk", layer.chunk, 0, longest_sequence);
  if constexpr (requires { layer.table.block_size; }) {
    require(layer.table.block_size == layer.block_size, "table.block_size (", layer.table.block_size,
            ") must equal the layer's block_size (", layer.block_size, ")");
  }
}

}  // namespace detail
}  // namespace kvcache
