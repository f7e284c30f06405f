#pragma once

#include <cstdint>

#include "kvcache/cuda/checks.cuh"

namespace kvcache::detail::cuda {

/// The device memory that `attend` works in. Its size depends on the GPU alone.
struct workspace {
  static constexpr int max_rows = 1 << 16;
  // For each multiprocessor.
  static constexpr int blocks_each = 16;
  static constexpr int floats_each = 72 << 10;

  int multiprocessors;
  unsigned* arrivals;  ///< [thread block]: counters for merging, which every kernel leaves at 0
  float* partials;
  volatile fault* found;

  [[nodiscard]] int max_blocks() const noexcept { return multiprocessors * blocks_each; }
  [[nodiscard]] std::int64_t partial_floats() const noexcept { return std::int64_t{multiprocessors} * floats_each; }
};

}  // namespace kvcache::detail::cuda
