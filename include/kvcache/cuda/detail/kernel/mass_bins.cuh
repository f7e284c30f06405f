#pragma once

#include <cstdint>

#include "kvcache/cuda/detail/hardware.cuh"
#include "kvcache/view/batch_view.hpp"

namespace kvcache::detail::cuda {

/// Scratch memory for attention mass. A *bin* is a few adjacent keys of one cache block. Their share of attention is
/// known only once the query's softmax has ended, perhaps in another thread block. So the attention kernels leave the
/// base-2 logarithm of each bin's summed weights here, and `collect_mass` normalizes them. The array is [plane][query
/// head][index in block_mass]. There is a plane for each bin of a block, as many again for sinks, and a last plane
/// whose first entry for a token is the logarithm of its softmax's denominator.
struct mass_bins {
  /// A memset with this byte makes floats that are far below any logit.
  static constexpr int empty_byte = 0xFE;

  layer_mass mass{};  ///< Empty if no mass is wanted.
  float* logarithms = nullptr;
  int query_heads = 0;
  int block_size = 0;
  int keys = 0;  ///< Keys in a bin.

  [[nodiscard]] KVCACHE_HOST_DEVICE int block_bins() const noexcept { return block_size / keys; }
  [[nodiscard]] KVCACHE_HOST_DEVICE std::int64_t plane_size() const noexcept { return query_heads * mass.size; }
  [[nodiscard]] std::int64_t size() const noexcept { return (2 * block_bins() + 1) * plane_size(); }

  /// Where a query's bins start in each plane, or −1 if the row's token number `token` reports nothing.
  [[nodiscard]] __device__ std::int64_t first_of(const batch_row& row, int token, int head) const noexcept {
    const int observed = token - (row.tokens - row.mass.tokens);
    if (mass.empty() || observed < 0) return -1;
    return head * mass.size + row.mass.first + std::int64_t{observed} * row.mass.entries;
  }

  [[nodiscard]] __device__ float& at(std::int64_t first, int entry, int plane) const noexcept {
    return logarithms[plane * plane_size() + first + entry];
  }
  [[nodiscard]] __device__ float& denominator(std::int64_t first) const noexcept {
    return at(first, 0, 2 * block_bins());
  }

  /// Records that the weights of the bin at key number `key` add up to sum × 2^maximum.
  __device__ void record(const batch_row& row, std::int64_t first, key_part part, int key, float maximum,
                         float sum) const noexcept {
    if (first < 0 || sum == 0 || key / block_size >= row.mass.entries) return;
    at(first, key / block_size, key % block_size / keys + (is_sinks(part) ? block_bins() : 0)) = maximum + ::log2f(sum);
  }
};

}  // namespace kvcache::detail::cuda
