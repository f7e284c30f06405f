#pragma once

#include <cstddef>
#include <vector>

#include "kvcache/core/error.hpp"

namespace kvcache {

/// What a cache needs to know about a model's attention layers.
struct model_shape {
  int layers = 0;
  int query_heads = 0;
  int kv_heads = 0;    ///< 1 for multi-query and latent attention.
  int head_size = 0;   ///< The width of a query and of a key. For latent attention: latent plus rotary.
  int value_size = 0;  ///< 0 means `head_size`. For latent attention: the latent width.

  /// Each layer's sliding window, current token included, or 0 for full attention. A short list
  /// repeats: `{1024, 1024, 0}` makes every third layer a full one. Empty means no windows.
  std::vector<int> windows{};
};

namespace detail {

inline constexpr int max_layers = 4096;
inline constexpr int max_heads = 4096;
inline constexpr int widest_head = 4096;
inline constexpr int largest_block = 4096;
/// Positions are 32-bit. The margin lets kernels round one up without overflow.
inline constexpr int longest_sequence = 2'000'000'000;

[[nodiscard]] constexpr int value_size_of(const model_shape& model) noexcept {
  return model.value_size != 0 ? model.value_size : model.head_size;
}

[[nodiscard]] constexpr int window_of(const model_shape& model, int layer) noexcept {
  return model.windows.empty() ? 0 : model.windows[static_cast<std::size_t>(layer) % model.windows.size()];
}

constexpr void validate_heads(int query_heads, int kv_heads) {
  require_between("query_heads", query_heads, 1, max_heads);
  require_between("kv_heads", kv_heads, 1, max_heads);
  require(query_heads % kv_heads == 0, "query_heads (", query_heads, ") must be a multiple of kv_heads (", kv_heads,
          ")");
}

/// The manager needs only this part of a shape.
constexpr void validate_layers(const model_shape& model) {
  require_between("layers", model.layers, 1, max_layers);
  require(std::ssize(model.windows) <= model.layers, "windows has ", model.windows.size(),
          " entries, which is more than layers (", model.layers, ")");
  for (const int window : model.windows) require_between("a window", window, 0, longest_sequence);
}

constexpr void validate(const model_shape& model) {
  validate_layers(model);
  validate_heads(model.query_heads, model.kv_heads);
  require_between("head_size", model.head_size, 1, widest_head);
  require_between("value_size", model.value_size, 0, widest_head);
}

constexpr void validate_block_size(int block_size) {
  require_between("block_size", block_size, 1, largest_block);
  require((block_size & (block_size - 1)) == 0, "block_size (", block_size, ") must be a power of two");
}

}  // namespace detail
}  // namespace kvcache
