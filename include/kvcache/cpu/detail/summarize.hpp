#pragma once

#include <cstddef>

#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/view/detail/summary_runs.hpp"

namespace kvcache::detail::cpu {

/// Never inlined, so that every caller and format gets the same arithmetic.
template <class Summary>
[[KVCACHE_NOINLINE]] void summarize_floats(const float* keys, int key_size, std::byte* summary) noexcept {
  Summary::summarize(decoded_run{keys}, key_size, summary);
}

/// Summarizes one head's keys in the runs from `first` up to `end` of a block. `memory` has room for a `decoded_run`.
template <class Layer>
[[KVCACHE_NOINLINE]] void summarize_runs(const Layer& layer, block_id block, int head, int first, int end,
                                         float* memory) noexcept {
  for (int run = first; run < end; ++run) {
    decode_run(layer, block, head, run, memory, {});
    summarize_floats<summary_of<typename Layer::storage>>(memory, layer.key_size(),
                                                          layer.summaries.at(block, head, run));
  }
}

/// The same for the keys that the token at `last` has made final.
template <class Layer>
void summarize_up_to(const Layer& layer, token_place last, int head, float* memory) noexcept {
  const int end = last.offset + 1;
  summarize_runs(layer, last.block, head, (end - final_tokens(layer)) / summary_tokens, end / summary_tokens, memory);
}

}  // namespace kvcache::detail::cpu
