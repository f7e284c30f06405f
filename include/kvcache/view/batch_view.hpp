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

  array_ref<const std::int32_t> positions{};       ///< [token]: for plain text, rotate queries and keys to these
  array_ref<const std::int32_t> sink_positions{};  ///< [token]: rotate `sink_queries` to these

  /// `attend` adds to this the share of a token's attention that each block got, averaged over the heads,
  /// wherever a row's `mass` asks for it. A budget that watches attention sets all of that up itself.
  array_ref<float> block_mass{};
  /// If not 0, `block_mass` has a last dimension of this size, which keeps the layer groups apart.
  int mass_groups = 0;

  [[nodiscard]] KVCACHE_HOST_DEVICE std::int64_t tokens() const noexcept { return slots.size() / groups; }
  [[nodiscard]] KVCACHE_HOST_DEVICE std::int64_t slot(std::int64_t token, int group) const noexcept {
    return slots[token * groups + group];
  }
};

namespace detail {

/// The part of `block_mass` that one layer adds to.
struct layer_mass {
  float* first = nullptr;
  std::int64_t size = 0;
  int stride = 1;

  [[nodiscard]] KVCACHE_HOST_DEVICE bool empty() const noexcept { return size == 0; }
  [[nodiscard]] KVCACHE_HOST_DEVICE float& operator[](std::int64_t index) const noexcept {
    return first[index * stride];
  }
};

[[nodiscard]] inline layer_mass block_mass_of(const batch_view& batch, int group) {
  if (batch.mass_groups == 0 || batch.block_mass.empty()) return {batch.block_mass.data(), batch.block_mass.size()};
  require(group < batch.mass_groups, "the layer's group (", group, ") must be below the batch's mass_groups (",
          batch.mass_groups, ")");
  return {batch.block_mass.data() + group, batch.block_mass.size() / batch.mass_groups, batch.mass_groups};
}

[[nodiscard]] KVCACHE_HOST_DEVICE constexpr bool mass_fits(const batch_row& row, std::int64_t masses) noexcept {
  const mass_span span = row.mass;
  return span.tokens == 0 || (0 < span.tokens && span.tokens <= row.tokens && 0 < span.entries && 0 <= span.first &&
                              span.first + std::int64_t{span.tokens} * span.entries <= masses);
}

/// Where each query's view of its row begins and ends.
struct causal_rule {
  bool is_causal = true;
  const std::int32_t* mask_positions = nullptr;  ///< [token of the batch], or null

  /// The position from which windows and chunks count back. Without causality, that of the row's last token.
  [[nodiscard]] KVCACHE_HOST_DEVICE std::int32_t origin(const batch_row& row, std::int32_t token) const noexcept {
    return is_causal ? row.cache_position(token) : row.length - 1;
  }

  /// The last cache position that the token sees.
  [[nodiscard]] KVCACHE_HOST_DEVICE std::int32_t mask_position(const batch_row& row,
                                                               std::int32_t token) const noexcept {
    if (mask_positions == nullptr) return origin(row, token);
    return lesser(greater(mask_positions[row.first_token + token], origin(row, token)), row.length - 1);
  }

  [[nodiscard]] KVCACHE_HOST_DEVICE position_range visible(const batch_row& row, std::int32_t token, key_part part,
                                                           attention_span span,
                                                           std::int32_t staged_block) const noexcept {
    return visible_part(part, origin(row, token), mask_position(row, token), span, row.retention, staged_block);
  }
};

/// `group` is the last that the layer uses.
inline void validate(const batch_view& batch, int group) {
  require(0 <= group && group < batch.groups, "the layer's group (", group, ") must be below the batch's groups (",
          batch.groups, ")");
  require(batch.slots.size() % batch.groups == 0, "the batch's slots (", batch.slots.size(),
          ") must be a multiple of its groups (", batch.groups, ")");
}

}  // namespace detail
}  // namespace kvcache
