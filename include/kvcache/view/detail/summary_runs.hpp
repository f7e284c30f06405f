#pragma once

// The steps of summarizing keys that the CPU and CUDA back ends share. A summary is made from the stored keys alone, so
// it does not depend on how they got there.

#include <cstddef>
#include <cstdint>

#include "kvcache/storage/key_summary.hpp"
#include "kvcache/view/detail/store.hpp"

namespace kvcache::detail {

/// The keys that become final together, and are then summarized: a run, or a block if keys are staged.
template <class Layer>
[[nodiscard]] KVCACHE_HOST_DEVICE int final_tokens(const Layer& layer) noexcept {
  return staged_storage<typename Layer::storage> ? layer.block_size : summary_tokens;
}

/// Whether the batch's `token` is the last of such keys.
template <class Layer>
[[nodiscard]] KVCACHE_HOST_DEVICE bool makes_final(const Layer& layer, const batch_view& batch,
                                                   std::int64_t token) noexcept {
  return ((batch.slot(token, layer.group) + 1) & (final_tokens(layer) - 1)) == 0 && has_slots(layer, batch, token);
}

/// A run's keys as floats, [channel][token].
struct decoded_run {
  const float* keys;

  KVCACHE_HOST_DEVICE float operator()(int token, int channel) const noexcept {
    return keys[channel * summary_tokens + token];
  }
};

template <class Layer>
KVCACHE_HOST_DEVICE void decode_run(const Layer& layer, block_id block, int head, int run, float* keys,
                                    work_share share) noexcept {
  for (int channel = share.first; channel < layer.key_size(); channel += share.step) {
    for (int token = 0; token < summary_tokens; ++token)
      keys[channel * summary_tokens + token] = layer.key({block, run * summary_tokens + token}, head, channel);
  }
}

/// Calls `visit(layer, runs)` for each layer of a group that has summaries of its own. The first `tokens` of a block
/// have so many runs that are final.
template <class View, class Visit>
void for_each_summarized(const View& view, int group, int tokens, const Visit& visit) {
  for (int index = 0; index < view.layers(); ++index) {
    const auto layer = view.layer(index);
    if (layer.group == group && !layer.is_shared && !layer.summaries.empty())
      visit(layer, tokens / final_tokens(layer) * final_tokens(layer) / summary_tokens);
  }
}

}  // namespace kvcache::detail
