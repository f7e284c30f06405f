#pragma once

#include <cuda_runtime.h>

namespace thrust::cuda {

struct policy {
  cudaStream_t stream = nullptr;
  policy& on(cudaStream_t chosen) {
    stream = chosen;
    return *this;
  }
};

policy par_nosync(auto& /*allocator*/) { return {}; }

}  // namespace thrust::cuda
