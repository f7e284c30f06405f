#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <span>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/error.hpp"
#include "kvcache/core/float16.hpp"
#include "kvcache/view/attention_mask.hpp"
#include "kvcache/view/batch_view.hpp"
#include "kvcache/view/chosen_keys.hpp"
#include "kvcache/view/detail/causal_rule.hpp"
#include "kvcache/view/tensor.hpp"

namespace kvcache {

struct attend_options {
  /// Multiplies each query-key product. 0 means 1 / sqrt(key size).
  float scale = 0;
  /// If not 0, a logit x becomes soft_cap × tanh(x / soft_cap).
  float soft_cap = 0;
  /// The queries again, rotated to the batch's `sink_positions`. Needed once `sink_window` has dropped a
  /// token. A model without rotary positions passes its queries.
  input_tensor sink_queries{};
  /// [query head]: a learned logit that takes part in the softmax but has no value, as in gpt-oss.
  std::span<const float> sink_logits{};
  /// [token][query head]: receives the natural logarithm of the softmax's denominator.
  std::span<float> log_sum_exp{};
  /// Hides or biases keys, among those that the causal rule and any window leave.
  attention_mask mask{};
  /// [query head]: a logit loses its head's slope times the distance between the query's position and the key's.
  std::span<const float> alibi_slopes{};
  /// If false, each token of a row sees all that the row's last token does. The layer must have no window or chunk.
  bool is_causal = true;
  /// [token]: the last cache position that the token sees, if not its own. An image's tokens, which see each other, all
  /// give the image's last. Within a row these must not decrease, or leave the range from a token's own position to the
  /// row's last. Windows and chunks still count back from the token's own. CUDA clamps them, and does not check them.
  std::span<const std::int32_t> mask_positions{};
  /// If it has lists, each query reads only the keys on its own, and selective reading is not used.
  chosen_keys chosen{};
};

namespace detail {

/// The arguments of `attend`, checked, in the form that kernels use. Logits are in base 2 there.
struct attend_arguments {
  shaped_tensor<const void> queries;
  shaped_tensor<const void> sink_queries;
  shaped_tensor<void> output;
  float scale = 0;
  float soft_cap = 0;
  const float* sink_logits = nullptr;
  float* log_sum_exp = nullptr;
  logit_bias bias{};
  causal_rule causality{};
  key_lists chosen{};
};

inline constexpr float log2_e = std::numbers::log2e_v<float>;
inline constexpr float ln_2 = std::numbers::ln2_v<float>;

// Finite stand-ins for −∞, so that a softmax over nothing needs no special case: a masked logit is
// far enough below even the first running maximum to get a weight of exactly 0.
inline constexpr float masked_logit = -2e30F;
inline constexpr float initial_maximum = -1e30F;

struct softmax_end {
  float factor;  ///< Turns the weighted values into the output. 0 if no key was seen.
  float log_sum_exp;
};

/// Closes one head's running softmax, adding its sink logit if it has one.
[[nodiscard]] KVCACHE_HOST_DEVICE inline softmax_end end_softmax(const attend_arguments& arguments, int head,
                                                                 float maximum, float sum) noexcept {
  float factor = 1;
  if (arguments.sink_logits != nullptr) {
    const float logit = arguments.sink_logits[head] * log2_e;
    factor = ::exp2f(lesser(0.0F, maximum - logit));
    maximum = greater(maximum, logit);
    sum = sum * factor + ::exp2f(logit - maximum);
  }
  return {sum == 0 ? 0 : factor / sum, (maximum + ::log2f(sum)) * ln_2};
}

[[nodiscard]] inline causal_rule causality_of(const batch_view& batch, const attend_options& options) noexcept {
  return {options.is_causal, options.mask_positions.empty() ? nullptr : options.mask_positions.data(), batch.ancestors};
}

template <class Layer>
[[nodiscard]] attend_arguments check_attend(const Layer& layer, const batch_view& batch, std::int64_t tokens,
                                            const input_tensor& queries, const output_tensor& output,
                                            const attend_options& options) {
  const int heads = layer.query_heads;
  require(is_finite(options.scale), "scale must be finite");
  require(is_finite(options.soft_cap) && options.soft_cap >= 0, "soft_cap must be finite and not negative");
  require(options.sink_logits.empty() || std::ssize(options.sink_logits) == heads, "sink_logits has ",
          options.sink_logits.size(), " values, but needs one for each of the ", heads, " query heads");
  require(options.log_sum_exp.empty() || std::ssize(options.log_sum_exp) >= tokens * heads, "log_sum_exp has ",
          options.log_sum_exp.size(), " elements, too few for ", tokens, " tokens of ", heads, " heads");
  require(options.is_causal || layer.span() == attention_span{},
          "attention that is not causal takes a mask, and not a window (", layer.window, ") or a chunk (", layer.chunk,
          ")");
  require(options.mask_positions.empty() || std::ssize(options.mask_positions) >= tokens, "mask_positions has ",
          options.mask_positions.size(), " elements, too few for ", tokens, " tokens");

  const float scale = options.scale != 0 ? options.scale : 1 / std::sqrt(static_cast<float>(layer.key_size()));
  const input_tensor& sink_queries = options.sink_queries.empty() ? queries : options.sink_queries;
  return {.queries = shaped(queries, "queries", tokens, heads, layer.key_size()),
          .sink_queries = shaped(sink_queries, "sink_queries", tokens, heads, layer.key_size()),
          .output = shaped(output, "output", tokens, heads, layer.value_size()),
          .scale = scale * log2_e,
          .soft_cap = options.soft_cap * log2_e,
          .sink_logits = options.sink_logits.empty() ? nullptr : options.sink_logits.data(),
          .log_sum_exp = options.log_sum_exp.empty() ? nullptr : options.log_sum_exp.data(),
          .bias = check_bias(options.mask, options.alibi_slopes, tokens, heads),
          .causality = causality_of(batch, options),
          .chosen = check_chosen(options.chosen, tokens, layer.kv_heads)};
}

}  // namespace detail
}  // namespace kvcache
