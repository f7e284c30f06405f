#pragma once

// Lets a kernel state what each lane expects. The programs that use it also run on a GPU, which shows whether the
// expectations are right.

#include <catch2/catch_test_macros.hpp>
#include <cstdint>
#include <memory>

namespace test {

struct findings {
  unsigned checks;
  unsigned line;  ///< Of the first mismatch, or 0.
  std::uint64_t found;
  std::uint64_t expected;

  /// Not inlined, so that every check makes a call.
  __device__ __noinline__ void expect(std::uint64_t value, std::uint64_t wanted, unsigned at = __builtin_LINE()) {
    atomicAdd(&checks, 1);
    if (value == wanted || atomicCAS(&line, 0, at) != 0) return;
    found = value;
    expected = wanted;
  }
};

/// Zeros that the host and kernels can both reach.
template <class T>
auto make_pinned() {
  T* memory = nullptr;
  if (const cudaError_t error = cudaMallocHost(&memory, sizeof(T)); error != cudaSuccess)
    SKIP("no CUDA device: " << cudaGetErrorString(error));
  *memory = {};
  return std::unique_ptr<T, cudaError_t (*)(void*)>(memory, cudaFreeHost);
}

inline void check_kernel(void (*kernel)(findings&), unsigned threads = 32) {
  const auto result = make_pinned<findings>();
  findings* address = result.get();
  void* arguments[] = {&address};
  REQUIRE(cudaLaunchKernel(kernel, 1, threads, arguments) == cudaSuccess);
  REQUIRE(cudaDeviceSynchronize() == cudaSuccess);
  CHECK(result->checks > 0);
  INFO("at line " << result->line);
  CHECK(result->found == result->expected);
}

}  // namespace test

/// The word that `text` leaves in %0, given three more in %1 to %3. It may use h (16 bits) and p (a predicate).
#define PTX(text, a, b, c)                                             \
  [](std::uint32_t first, std::uint32_t second, std::uint32_t third) { \
    std::uint32_t result;                                              \
    asm volatile("{ .reg .b16 h; .reg .pred p; " text "; }"            \
                 : "=r"(result)                                        \
                 : "r"(first), "r"(second), "r"(third)                 \
                 : "memory");                                          \
    return result;                                                     \
  }(a, b, c)
