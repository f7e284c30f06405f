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

}  // namespace test
