#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "support/device.hpp"

namespace test {

/// For four query heads.
inline const std::vector<float> alibi_slopes{0.25F, 0.0625F, 0.015625F, 0.00390625F};

/// Hides a quarter of the keys, and biases the others by up to 2 either way.
inline float speckled(mask_place at) {
  const std::uint64_t hash = mix(mix(mix(static_cast<std::uint64_t>(at.row), at.position), at.head), at.key);
  return hash % 4 == 0 ? -INFINITY : static_cast<float>(hash / 4 % 257) / 64 - 2;
}

/// ggml's mask for causal ALiBi.
inline float negated_distance(mask_place at) {
  return at.key > at.position ? -INFINITY : static_cast<float>(at.key - at.position);
}

/// Lists of `count` different indices below `end`, which is a power of two, in no order. Some are replaced by negative
/// ones, and by ones far past any row's end.
inline test_lists shuffled_lists(int count, int end, int heads = 1, int run_tokens = 1) {
  const auto rule = [end](list_place at) {
    const std::uint64_t hash = mix(mix(static_cast<std::uint64_t>(at.row), at.position), at.head);
    const auto index =
        static_cast<int>(((hash | 1U) * static_cast<unsigned>(at.entry) + (hash >> 32U)) % static_cast<unsigned>(end));
    if (at.entry % 11 == 5) return index % 2 == 0 ? -1 - index : INT32_MAX - index;
    return index;
  };
  return {.rule = rule, .count = count, .heads = heads, .run_tokens = run_tokens};
}

}  // namespace test
