#pragma once

// What the tiers need to know of a pool's bytes, with no template arguments left.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "kvcache/core/layer_groups.hpp"
#include "kvcache/view/detail/index_layout.hpp"
#include "kvcache/view/detail/layer_layout.hpp"

namespace kvcache::detail {

/// A point in the engine's stream of work, which a transfer waits for. Empty for host memory.
using fence = std::shared_ptr<void>;

/// Reaches a pool that is not in host memory. The copies block, and may come from any thread.
struct device_link {
  std::function<fence()> mark;
  std::function<void(const fence&, std::byte* to, const std::byte* from, std::size_t bytes)> copy;
};

/// One array of a layer, [head][token][pack]: codes, scales, steps or centres.
struct layer_array {
  /// In bytes.
  struct strides {
    std::int64_t offset;
    std::int64_t head;
    std::int64_t token;
    std::int64_t pack;
  };

  std::int64_t element_bytes;
  int tokens;
  int packs;
  bool is_staged;  ///< It is written only when its block is full.
  strides own;     ///< In the pool.
  strides stored;  ///< In the stored layout, which is `head_major`.
  int interleaved_tokens = 1;
};

/// The codes or the scales of an index plane, entry after entry.
struct index_array {
  std::int64_t offset;  ///< From the layer's own.
  std::int64_t entry_bytes;
};

struct layer_description {
  template <class Storage>
  layer_description(const layer_place& given, int block_tokens, block_layout layout, Storage /*storage*/)
      : place(given), block_size(block_tokens) {
    const index_layout index(place.index_keys, block_size);
    const std::int64_t start = place.index_offset - place.offset;
    if (index.row_bytes() > 0) index_arrays.push_back({start, index.row_bytes()});
    if (index.scale_bytes() > 0) index_arrays.push_back({start + index.scales_offset(), index.scale_bytes()});
    if (!place.has_keys() || place.keys_from >= 0) return;

    const layer_layout<Storage> own(place.heads, block_size, layout);
    const layer_layout<Storage> stored(place.heads, block_size, block_layout::head_major);
    own_bytes = static_cast<std::size_t>(own.bytes());
    stored_bytes = static_cast<std::size_t>(stored.bytes());
    key_width = own.key_width();
    std::vector<std::byte> origin(greater(own_bytes, stored_bytes) + 1);
    add_plane(own.first_plane(origin.data(), 0), stored.first_plane(origin.data(), 0), origin.data());
    if (key_width > 0)
      add_plane(own.second_plane(origin.data(), 0), stored.second_plane(origin.data(), 0), origin.data());
  }

  /// How many entries a block's first `tokens` write. They are the first of each index array.
  [[nodiscard]] std::int64_t index_entries(std::int64_t first_position, int tokens) const noexcept {
    return (first_position + tokens) / place.index_keys.tokens - first_position / place.index_keys.tokens;
  }

  layer_place place;
  int block_size;
  std::vector<index_array> index_arrays;
  // These are of the layer's own keys and values, if it has any.
  int key_width = 0;
  std::size_t own_bytes = 0;
  std::size_t stored_bytes = 0;
  std::vector<layer_array> arrays;

 private:
  template <class Format>
  void add_plane(const plane_view<Format>& own, const plane_view<Format>& stored, const std::byte* origin) {
    const auto add = [&](auto field, auto strides, int tokens, int packs) {
      constexpr std::int64_t size = sizeof(*(own.*field));
      const auto strides_in = [&](const plane_view<Format>& plane) {
        const plane_strides& steps = plane.*strides;
        return layer_array::strides{reinterpret_cast<const std::byte*>(plane.*field) - origin, steps.head * size,
                                    steps.token * size, steps.channel * size};
      };
      arrays.push_back({size, tokens, packs, staged_format<Format>, strides_in(own), strides_in(stored)});
    };
    using view = plane_view<Format>;
    add(&view::codes, &view::strides, block_size, own.packs() * packing<Format>::pack_size);
    if (own.is_interleaved) note_interleaving(arrays.back(), interleave_depth<Format>);
    if constexpr (scaled_format<Format>) add(&view::scales, &view::scale_strides, block_size, 1);
    if constexpr (staged_format<Format>) {
      add(&view::scales, &view::scale_strides, 1, own.width);
      add(&view::centres, &view::scale_strides, 1, own.width);
    }
  }

  /// Interleaved keys are described as transposed keys with wider elements.
  static void note_interleaving(layer_array& codes, int depth) noexcept {
    if (!codes.is_staged) {
      codes.interleaved_tokens = depth;
      return;
    }
    codes.element_bytes = depth;
    codes.packs /= depth;
    codes.own.pack *= depth;
    codes.stored.pack *= depth;
  }
};

/// Adjacent rows of a state, in one of its blocks.
struct state_run {
  int part;
  std::int64_t offset;
  std::int64_t bytes;
};

struct pool_description {
  std::byte* bytes;
  std::size_t block_bytes;
  block_layout layout;
  memory_space space;
  device_link link;
  std::string_view first_format;  ///< Empty if the format has no name.
  std::string_view second_format;
  bool is_latent;
  std::vector<layer_description> layers;
  /// All the rows of a sequence's states, layer by layer, with the recurrent state before the convolution's.
  std::vector<state_run> state_runs{};
  /// Makes the key summaries of a block's first `tokens` again, from its keys. It is empty if the pool keeps none. It
  /// blocks, and may be called from any thread.
  std::function<void(const fence&, int group, block_id block, int tokens)> summarize{};

  void add_state(const state_view& state) {
    for (int row = 0, rows = 0; row < state.rows; row += rows) {
      rows = lesser(state.rows - row, state.block_rows - (state.first_row + row) % state.block_rows);
      state_runs.push_back({state.part_of(row), state.offset_of(row), std::int64_t{rows} * state.row_bytes});
    }
  }
};

}  // namespace kvcache::detail
