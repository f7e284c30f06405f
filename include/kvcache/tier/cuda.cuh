#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "kvcache/cuda/cuda_backend.cuh"

namespace kvcache {

/// For a `host_store`, from which the GPU then reads directly.
[[nodiscard]] inline std::shared_ptr<std::byte> pinned_bytes(std::size_t bytes) {
  return {detail::cuda::allocate_pinned<std::byte>(static_cast<std::int64_t>(bytes)).release(),
          detail::cuda::releaser<cudaFreeHost>()};
}

}  // namespace kvcache
