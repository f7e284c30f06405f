#pragma once

#include <cstdint>

#include "kvcache/core/array_ref.hpp"
#include "kvcache/core/error.hpp"
#include "kvcache/core/step_plan.hpp"

namespace kvcache {

/// A step's tokens, in the memory that the kernels read. For tensors of your own, fill in `rows` for
/// `attend` and `slots` for `write`.
struct batch_view {
  array_ref<const batch_row> rows{};  ///< In token order. A row of no tokens is padding.

  array_ref<const std::int64_t> slots{};  ///< [token][group]: block × block_size + offset, or −1 for padding
  int groups = 1;

  array_ref<const std::int32_t> positions{};       ///< [token]: rotate queries and keys to these
  array_ref<const std::int32_t> sink_positions{};  ///< [token]: rotate `sink_queries` to these

  [[nodiscard]] KVCACHE_HOST_DEVICE std::int64_t tokens() const noexcept { return slots.size() / groups; }
  [[nodiscard]] KVCACHE_HOST_DEVICE std::int64_t slot(std::int64_t token, int group) const noexcept {
    return slots[token * groups + group];
  }
};

namespace detail {

/// `group` is the last that the layer uses.
inline void validate(const batch_view& batch, int group) {
  require(0 <= group && group < batch.groups, "the layer's group (", group, ") must be below the batch's groups (",
          batch.groups, ")");
  require(batch.slots.size() % batch.groups == 0, "the batch's slots (", batch.slots.size(),
          ") must be a multiple of its groups (", batch.groups, ")");
}

}  // namespace detail
}  // namespace kvcache
