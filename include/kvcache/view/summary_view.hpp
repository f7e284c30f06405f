#pragma once

#include <cstddef>
#include <cstdint>

#include "kvcache/core/config.hpp"
#include "kvcache/core/host_device.hpp"
#include "kvcache/core/ids.hpp"

namespace kvcache {

/// One layer's key summaries, for selective reading: an array [block][KV head][run of 16 keys], apart from the pool.
///
/// A run is summarized from its stored keys once they are final: when the run is full, or with staged keys, its block.
struct summary_view {
  std::byte* data = nullptr;  ///< Null unless the cache reads selectively, and the layer keeps every token.
  std::int64_t block_bytes = 0;
  int bytes = 0;  ///< Of one summary.
  int runs = 0;   ///< In a block, for each head.
  selective_reading reading{};
  std::int32_t max_tokens = INT32_MAX;  ///< No sequence holds more.

  [[nodiscard]] KVCACHE_HOST_DEVICE bool empty() const noexcept { return data == nullptr; }
  [[nodiscard]] KVCACHE_HOST_DEVICE std::byte* at(block_id block, int kv_head, int run) const noexcept {
    return data + index_of(block) * block_bytes + (std::int64_t{kv_head} * runs + run) * bytes;
  }
};

}  // namespace kvcache
