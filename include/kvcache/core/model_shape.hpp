#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "kvcache/core/error.hpp"
#include "kvcache/core/keep_chunk.hpp"
#include "kvcache/core/keep_window.hpp"

namespace kvcache {

/// One attention layer.
struct layer_spec {
  int query_heads = 0;
  int kv_heads = 0;    ///< 1 for multi-query and latent attention.
  int head_size = 0;   ///< The width of a query and of a key. For latent attention: latent plus rotary.
  int value_size = 0;  ///< 0 means `head_size`. For latent attention: the latent width.
  keep_rule keeps{};
  /// The earlier layer whose keys and values this one reads, or −1 for its own. The two may differ only in
  /// `query_heads`. A layer that shares takes no memory, and the engine does not `write` it.
  int keys_from = -1;
};

/// A model's attention layers. If they differ in no more than their windows, give all but `layer_specs`, with the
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

constexpr void validate_layer(std::span<const layer_spec> layers, int index) {
  const layer_spec& layer = layers[static_cast<std::size_t>(index)];
  const head_shape heads = heads_of(layer);
  if (heads != head_shape()) validate(heads);
  if (layer.keys_from == -1) return;
  require(0 <= layer.keys_from && layer.keys_from < index, "layer ", index, " has keys_from ", layer.keys_from,
          ", which must be an earlier layer or -1");
  layer_spec source = layers[static_cast<std::size_t>(layer.keys_from)];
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
