#pragma once

#include "tier/support.hpp"

namespace test::hybrid_cases {

using namespace kvcache;
using quantized = kv<int8, int4>;

inline const sequence_owner owner{.identity = identity, .salt = "a"};
inline const tiers_config patient{.identity = identity, .timeout = 60s, .rest = 0s};

[[nodiscard]] inline cache_config spaced(std::size_t spacing, cache_config config = hybrid_config()) {
  config.prompts.checkpoint_spacing = spacing;
  return config;
}

[[nodiscard]] inline int version_of(std::span<const std::byte> record) { return std::to_integer<int>(record[8]); }

}  // namespace test::hybrid_cases
