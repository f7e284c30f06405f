#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kvcache/core/error.hpp"
#include "kvcache/core/host_device.hpp"
#include "kvcache/core/keep_chunk.hpp"
#include "kvcache/core/keep_window.hpp"

namespace kvcache {

/// An array that a layer keeps once for each sequence. The cache never looks at its bytes. A row is contiguous, and
/// two rows may lie in different blocks.
struct state_shape {
  int rows = 0;
  int row_bytes = 0;

  friend constexpr bool operator==(state_shape, state_shape) = default;
};

enum class index_format : std::uint8_t {
  f16,
  bf16,
  f32,
  fp8,  ///< e4m3, with a scale for each entry.
};

/// A further plane, such as an indexer's keys: one entry of `width` channels for each `tokens` tokens.
struct index_shape {
  int width = 0;  ///< 0 means that the layer has none.
  int tokens = 1;
  index_format format = index_format::f16;

  friend constexpr bool operator==(index_shape, index_shape) = default;
};

/// What one layer keeps: any of keys and values, an index plane and states. Without keys and values, its heads are 0.
struct layer_spec {
  int query_heads = 0;
  int kv_heads = 0;    ///< 1 for multi-query and latent attention.
  int head_size = 0;   ///< The width of a query and of a key. For latent attention: latent plus rotary.
  int value_size = 0;  ///< 0 means `head_size`. For latent attention: the latent width, which may be all of it.
  keep_rule keeps{};
  /// The earlier layer whose keys and values this one reads, or −1 for its own. The two may differ only in
  /// `query_heads`. A layer that shares takes no memory for them, and the engine does not `write` it.
  int keys_from = -1;

  index_shape index{};
  state_shape recurrent{};
  state_shape convolution{};
};

/// A model's layers. If they differ in no more than their windows, give all but `layer_specs`, with the
/// meanings that `layer_spec` states. Otherwise give `layer_specs` alone.
struct model_shape {
  int layers = 0;
  int query_heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int value_size = 0;

  /// Each layer's sliding window, current token included, or 0 for full attention. A short list
  /// repeats: `{1024, 1024, 0}` makes every third layer a full one. Empty means no windows.
  std::vector<int> windows{};

  std::vector<layer_spec> layer_specs{};
};

namespace detail {

inline constexpr int max_layers = 4096;
inline constexpr int max_heads = 4096;
inline constexpr int widest_head = 4096;
inline constexpr int largest_block = 4096;

struct head_shape {
  int query_heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int value_size = 0;  ///< Never 0 for `head_size`.

  friend constexpr bool operator==(const head_shape&, const head_shape&) = default;
};

[[nodiscard]] constexpr head_shape heads_of(const layer_spec& layer) noexcept {
  return {layer.query_heads, layer.kv_heads, layer.head_size,
          layer.value_size != 0 ? layer.value_size : layer.head_size};
}

constexpr void validate_heads(int query_heads, int kv_heads) {
  require_between("query_heads", query_heads, 1, max_heads);
  require_between("kv_heads", kv_heads, 1, max_heads);
  require(query_heads % kv_heads == 0, "query_heads (", query_heads, ") must be a multiple of kv_heads (", kv_heads,
          ")");
}

constexpr void validate(const head_shape& heads) {
  validate_heads(heads.query_heads, heads.kv_heads);
  require_between("head_size", heads.head_size, 1, widest_head);
  require_between("value_size", heads.value_size, 0, widest_head);
}

[[nodiscard]] KVCACHE_HOST_DEVICE constexpr int code_bytes(index_format format) noexcept {
  if (format == index_format::fp8) return 1;
  return format == index_format::f32 ? 4 : 2;
}

constexpr void validate(index_shape index) {
  require_between("index.width", index.width, 0, widest_head);
  require_between("index.tokens", index.tokens, 1, 1 << 20);
  require(index.format <= index_format::fp8, "index.format must be f16, bf16, f32 or fp8");
  require(index.width > 0 || index.tokens == 1, "an index with tokens (", index.tokens, ") needs a width");
}

constexpr void validate(state_shape state, const char* name) {
  if (state == state_shape()) return;
  constexpr std::int64_t max_bytes = std::int64_t{1} << 40U;
  require(0 < state.rows && state.rows < 1 << 30 && 0 < state.row_bytes &&
              std::int64_t{state.rows} * state.row_bytes <= max_bytes,
          name, ".rows (", state.rows, ") and row_bytes (", state.row_bytes,
          ") must both be positive, with fewer than 2^30 rows and at most 2^40 bytes in all");
}

/// A layer with no heads, no index plane and no states counts as having keys, since a manager needs no heads.
[[nodiscard]] KVCACHE_HOST_DEVICE constexpr bool has_keys(const head_shape& heads, index_shape index,
                                                          bool has_states) noexcept {
  return heads.kv_heads != 0 || (index.width == 0 && !has_states);
}

constexpr void validate_layer(std::span<const layer_spec> layers, int index) {
  const layer_spec& layer = layers[static_cast<std::size_t>(index)];
  const head_shape heads = heads_of(layer);
  if (heads != head_shape()) validate(heads);
  validate(layer.index);
  validate(layer.recurrent, "recurrent");
  validate(layer.convolution, "convolution");
  if (layer.keys_from == -1) return;
  require(0 <= layer.keys_from && layer.keys_from < index, "layer ", index, " has keys_from ", layer.keys_from,
          ", which must be an earlier layer or -1");
  layer_spec source = layers[static_cast<std::size_t>(layer.keys_from)];
  require(has_keys(heads_of(source), source.index, source.recurrent.rows > 0 || source.convolution.rows > 0), "layer ",
          index, " reads the keys of layer ", layer.keys_from, ", which has none");
  require(layer.index.width == 0, "layer ", index, " has keys_from, so its index needs a layer_spec of its own");
  source.query_heads = layer.query_heads;
  require(heads_of(source) == heads && source.keeps == layer.keeps, "layer ", index, " reads the keys of layer ",
          layer.keys_from, ", so it must have the same kv_heads, head_size, value_size and keep rule");
}

/// The model's layers, one by one. A manager needs no heads, so they may all be 0.
[[nodiscard]] KVCACHE_CONSTEXPR inline std::vector<layer_spec> layers_of(const model_shape& model) {
  const layer_spec alike{model.query_heads, model.kv_heads, model.head_size, model.value_size};
  const auto listed = std::ssize(model.layer_specs);
  if (listed > 0) {
    require(heads_of(alike) == head_shape() && model.windows.empty() && (model.layers == 0 || model.layers == listed),
            "a model with layer_specs must leave its other fields unset");
    require_between("layers", listed, 1, max_layers);
    for (int index = 0; index < listed; ++index) validate_layer(model.layer_specs, index);
    return model.layer_specs;
  }
  require_between("layers", model.layers, 1, max_layers);
  require(std::ssize(model.windows) <= model.layers, "windows has ", model.windows.size(),
          " entries, which is more than layers (", model.layers, ")");
  std::vector<layer_spec> layers(static_cast<std::size_t>(model.layers), alike);
  for (std::size_t index = 0; index < layers.size() && !model.windows.empty(); ++index) {
    const int window = model.windows[index % model.windows.size()];
    require_between("a window", window, 0, longest_sequence);
    if (window != 0) layers[index].keeps = keep_window{window};
  }
  return layers;
}

constexpr void validate_block_size(int block_size) {
  require_between("block_size", block_size, 1, largest_block);
  require((block_size & (block_size - 1)) == 0, "block_size (", block_size, ") must be a power of two");
}

}  // namespace detail
}  // namespace kvcache
