#pragma once

#include <cuda_runtime.h>

// NOLINTBEGIN(readability-identifier-naming)
namespace cub {

template <class T, int Threads>
class BlockScan {
 public:
  struct TempStorage {
    T inputs[std::size_t{Threads}];
  };
  explicit BlockScan(TempStorage& storage) : inputs_(storage.inputs) {}

  /// As in CUB, the storage needs a barrier before it is used again.
  void InclusiveSum(T input, T& output, T& total) {
    inputs_[threadIdx.x] = input;
    __syncthreads();
    output = sum_of_first(threadIdx.x + 1);
    total = sum_of_first(Threads);
  }

 private:
  [[nodiscard]] __attribute__((no_sanitize("address", "undefined"))) T sum_of_first(unsigned count) const {
    T sum = 0;
    for (unsigned i = 0; i < count; ++i) sum += inputs_[i];
    return sum;
  }

  T* inputs_;
};

}  // namespace cub
// NOLINTEND(readability-identifier-naming)
