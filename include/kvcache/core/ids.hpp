#pragma once

#include <cstdint>

#include "kvcache/core/host_device.hpp"

namespace kvcache {

using token_id = std::int32_t;

/// A block of the pool, numbered from 0.
enum class block_id : std::int32_t {};

[[nodiscard]] KVCACHE_HOST_DEVICE constexpr std::int32_t index_of(block_id block) noexcept {
  return static_cast<std::int32_t>(block);
}

/// Names a live sequence. An id that outlives its sequence is refused, even once its index is reused.
struct sequence_id {
  std::int32_t index = -1;  ///< The sequence's row in every block table.
  std::uint32_t generation = 0;

  friend constexpr bool operator==(sequence_id, sequence_id) = default;
};

namespace detail {
inline constexpr block_id no_block{-1};
}  // namespace detail

}  // namespace kvcache
