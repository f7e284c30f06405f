#pragma once

#include <cstdint>
#include <span>

#include "kvcache/core/error.hpp"
#include "kvcache/view/tensor.hpp"

namespace kvcache {

/// Numbers that `attend` adds to the logits, after the scale and the soft cap.
struct attention_mask {
  /// [token][head][key position]. −∞, or anything up to −1e30, hides a key. A key that is hidden from every query of
  /// its row may hold anything, even NaN.
  input_tensor values{};
  int keys = 0;   ///< The last dimension: at least the length of the longest row.
  int heads = 1;  ///< 1 if all heads share the mask, and otherwise the number of query heads.
  /// If true, `values` holds the negated distances from query to key, as in ggml's ALiBi masks. Each head multiplies
  /// them by its ALiBi slope, and no distance is computed from positions.
  bool holds_distances = false;
};

namespace detail {

inline constexpr float hiding_mask_value = -1e30F;

/// A validated mask and ALiBi slopes, in the form that kernels read.
struct logit_bias {
  /// `data` is null without a mask. A mask that all heads share has a head stride of 0.
  shaped_tensor<const void> mask;
  int mask_keys = 0;
  bool mask_holds_distances = false;
  const float* slopes = nullptr;

  [[nodiscard]] KVCACHE_HOST_DEVICE bool has_mask() const noexcept { return mask.data != nullptr; }
  [[nodiscard]] KVCACHE_HOST_DEVICE bool empty() const noexcept { return !has_mask() && slopes == nullptr; }

  // A head's bias is mask_factor × the mask's value − distance_factor × |query position − key position|.
  [[nodiscard]] KVCACHE_HOST_DEVICE float mask_factor(int head) const noexcept {
    return mask_holds_distances ? slopes[head] : 1;
  }
  [[nodiscard]] KVCACHE_HOST_DEVICE float distance_factor(int head) const noexcept {
    return slopes == nullptr || mask_holds_distances ? 0 : slopes[head];
  }
};

[[nodiscard]] inline logit_bias check_bias(const attention_mask& mask, std::span<const float> slopes,
                                           std::int64_t tokens, int query_heads) {
  require(slopes.empty() || std::ssize(slopes) == query_heads, "alibi_slopes has ", slopes.size(),
          " values, but needs one for each of the ", query_heads, " query heads");
  logit_bias bias{.mask = {}, .slopes = slopes.empty() ? nullptr : slopes.data()};
  if (mask.values.empty() && mask.keys == 0) return bias;

  require_between("mask.keys", mask.keys, 1, INT32_MAX);
  require(mask.heads == 1 || mask.heads == query_heads, "mask.heads (", mask.heads, ") must be 1 or the query heads (",
          query_heads, ")");
  require(!mask.holds_distances || !slopes.empty(), "a mask that holds distances needs alibi_slopes");
  bias.mask = shaped(mask.values, "the mask", tokens, mask.heads, mask.keys);
  if (mask.heads == 1) bias.mask.strides.head = 0;
  bias.mask_keys = mask.keys;
  bias.mask_holds_distances = mask.holds_distances;
  return bias;
}

}  // namespace detail
}  // namespace kvcache
