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

  // These are as in `step_plan`.
  int state_parts = 0;
  array_ref<const block_id> state_blocks{};
  array_ref<const std::uint64_t> ancestors{};
  array_ref<const std::int32_t> mask_positions{};
  array_ref<const batch_row> encoder_rows{};

  /// A pool's blocks from this one on may be on disk, so the CPU's `attend` asks for their pages before it reads them.
  std::int32_t paged_from = INT32_MAX;

  /// [block]: with chosen keys or selective reading, `attend` adds the keys that each KV head read there. A pool with
  /// slower memory sets it up, to learn which blocks to keep fast.
  array_ref<float> block_reads{};
  /// No token outside this range of the batch reads selectively. CUDA then launches nothing to select for it.
  position_range selective_tokens{0, INT32_MAX};

  /// The batch for cross-attention, in which each row reads its encoder's keys.
  [[nodiscard]] KVCACHE_HOST_DEVICE batch_view cross() const noexcept {
    return {.rows = encoder_rows, .slots = slots, .groups = groups, .positions = positions, .paged_from = paged_from};
  }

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

[[nodiscard]] inline position_range selective_tokens_of(const step_plan& plan) noexcept {
  position_range tokens{INT32_MAX, 0};
  for (const batch_row& row : plan.rows) {
    if (row.selective_from >= row.length) continue;
    const std::int32_t end = row.first_token + row.tokens;
    tokens = {lesser(tokens.begin, end - lesser(row.length - row.selective_from, row.tokens)), end};
  }
  return tokens;
}

/// `group` is the last that the layer uses.
inline void validate(const batch_view& batch, int group) {
  require(0 <= group && group < batch.groups, "the layer's group (", group, ") must be below the batch's groups (",
          batch.groups, ")");
  require(batch.slots.size() % batch.groups == 0, "the batch's slots (", batch.slots.size(),
          ") must be a multiple of its groups (", batch.groups, ")");
}

}  // namespace detail
}  // namespace kvcache
