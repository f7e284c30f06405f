#pragma once

#include <cuda_runtime.h>

namespace thrust::cuda {

struct policy {
  cudaStream_t stream = nullptr;
  static policy on(cudaStream_t stream) { return {stream}; }
};

policy par_nosync(auto& /*allocator*/) { return {}; }

}  // namespace thrust::cuda
