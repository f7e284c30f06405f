#pragma once

#include <cstdint>
#include <string_view>

namespace size {

/// Which layers have a window or attention at all, where a config does not list that.
enum class pattern : std::uint8_t {
  all_full,  ///< Even if a window is stated.
  all_windows,
  last_full,  ///< The last of each `period` layers is full, and the others have a window.
  first_full,
  late_windows,  ///< From layer `period` on.
  qwen2_moe,     ///< Every other layer, before layer `period`.
  without_rope,  ///< The layers that have no rotary positions differ from the others.
  last_attends,  ///< The last of each `period` layers, and the others are recurrent.
  listed,        ///< In a field of the family's own.
  recurrent,     ///< No layer has keys.
  with_encoder,  ///< Every layer is full, and also reads an encoder's keys.
  unsupported,
};

/// What a `model_type` implies, and the defaults of its class in Transformers. 0 is no default: the KV heads are then
/// the query heads, and the head size is their share of the hidden size.
struct family {
  std::string_view model_type;
  pattern layers_follow;
  int period = 0;
  int window = 0;
  int kv_heads = 0;
  int head_size = 0;

  // Only for a config inside another, which is saved without the values that equal its defaults.
  int layers = 0;
  int query_heads = 0;
  int hidden_size = 0;

  bool is_latent = false;
};

/// Null if it is not known.
[[nodiscard]] const family* family_of(std::string_view model_type);

}  // namespace size
