#pragma once

#include <cstdint>

#include "kvcache/cuda/detail/hardware.cuh"
#include "kvcache/view/batch_view.hpp"

namespace kvcache::detail::cuda {

/// A block's share of attention is known only once a query's softmax has ended, perhaps in another thread
/// block. So the attention kernels leave the base-2 logarithm of each cell's weights here, and `collect_mass`
/// divides. The array is [plane][query head][index in block_mass]. There is a plane for each cell of a
/// block, the same again for sinks, and one whose first entry for a token is its softmax's denominator.
struct mass_cells {
  /// Each byte of a float that is far below any logit.
  static constexpr int empty_byte = 0xFE;

  layer_mass mass{};  ///< Empty if none is wanted.
  float* logarithms = nullptr;
  int query_heads = 0;
  int block_size = 0;
  int keys = 0;  ///< In a cell, which lies in one block.

  [[nodiscard]] KVCACHE_HOST_DEVICE int block_cells() const noexcept { return block_size / keys; }
  [[nodiscard]] KVCACHE_HOST_DEVICE std::int64_t plane_size() const noexcept { return query_heads * mass.size; }
  [[nodiscard]] std::int64_t size() const noexcept { return (2 * block_cells() + 1) * plane_size(); }

  /// Where a query's cells start in each plane, or −1 if the row's token number `token` reports nothing.
  [[nodiscard]] __device__ std::int64_t first_of(const batch_row& row, int token, int head) const noexcept {
    const int observed = token - (row.tokens - row.mass.tokens);
    if (mass.empty() || observed < 0) return -1;
    return head * mass.size + row.mass.first + std::int64_t{observed} * row.mass.entries;
  }

  [[nodiscard]] __device__ float& at(std::int64_t first, int entry, int plane) const noexcept {
    return logarithms[plane * plane_size() + first + entry];
  }
  [[nodiscard]] __device__ float& denominator(std::int64_t first) const noexcept {
    return at(first, 0, 2 * block_cells());
  }

  /// Notes that the weights of the cell at key number `key` add up to sum × 2^maximum.
  __device__ void note(const batch_row& row, std::int64_t first, key_part part, int key, float maximum,
                       float sum) const noexcept {
    if (first < 0 || sum == 0 || key / block_size >= row.mass.entries) return;
    at(first, key / block_size, key % block_size / keys + (is_sinks(part) ? block_cells() : 0)) =
        maximum + ::log2f(sum);
  }
};

}  // namespace kvcache::detail::cuda
