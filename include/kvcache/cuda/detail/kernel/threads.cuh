#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <cub/warp/warp_reduce.cuh>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/cuda/runtime.cuh"

namespace kvcache::detail::cuda {

inline constexpr int warp_threads = 32;
inline constexpr unsigned all_lanes = 0xFFFF'FFFFU;

/// The size of a thread block, in every kernel but those for tensor cores.
inline constexpr int block_warps = 4;
inline constexpr int block_threads = block_warps * warp_threads;

[[nodiscard]] __device__ inline int thread_index() noexcept { return static_cast<int>(threadIdx.x); }
[[nodiscard]] __device__ inline int lane_index() noexcept { return static_cast<int>(threadIdx.x % warp_threads); }
[[nodiscard]] __device__ inline int warp_index() noexcept { return static_cast<int>(threadIdx.x / warp_threads); }

/// A launch with a warp for each job, and the job of the calling warp, which may be past the last.
[[nodiscard]] inline launch_shape warp_for_each(std::int64_t jobs) noexcept {
  return {.blocks = dim3(static_cast<unsigned>(ceil_div(jobs, block_warps))), .threads = block_threads};
}
[[nodiscard]] __device__ inline std::int64_t job_of_warp() noexcept {
  return std::int64_t{blockIdx.x} * block_warps + warp_index();
}

struct add {
  template <class T>
  KVCACHE_HOST_DEVICE T operator()(T a, T b) const noexcept {
    return a + b;
  }
};

struct take_greater {
  template <class T>
  KVCACHE_HOST_DEVICE T operator()(T a, T b) const noexcept {
    return greater(a, b);
  }
};

/// Reduces `value` over the warp. Every lane gets the result.
template <class T, class Operation>
[[nodiscard]] __device__ T reduce_lanes(T value, Operation operation) {
  __shared__ typename cub::WarpReduce<T>::TempStorage storage[block_warps];
  __syncwarp();
  return __shfl_sync(all_lanes, cub::WarpReduce<T>(storage[warp_index()]).Reduce(value, operation), 0);
}

/// The index of the first of `count` ascending values that is above `value`.
template <class T>
[[nodiscard]] __device__ int first_above(const T* values, int count, T value) noexcept {
  int low = 0;
  for (int high = count; low < high;) {
    const int middle = low + (high - low) / 2;
    if (values[middle] > value) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

}  // namespace kvcache::detail::cuda
