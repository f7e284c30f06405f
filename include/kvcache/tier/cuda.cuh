#pragma once

// Lets tiers and saved sequences serve a cache on CUDA. Include it before they are made for one.

#include <cstddef>
#include <cstdint>
#include <memory>

#include "kvcache/cuda/cuda_backend.cuh"
#include "kvcache/tier/detail/pool_io.hpp"

namespace kvcache {

/// For a `host_store`, from which the GPU then reads directly.
[[nodiscard]] inline std::shared_ptr<std::byte> pinned_bytes(std::size_t bytes) {
  return {detail::cuda::allocate_pinned<std::byte>(static_cast<std::int64_t>(bytes)).release(),
          detail::cuda::releaser<cudaFreeHost>()};
}

/// Copies run on a stream of their own, behind an event on the stream of the latest `prepare`. Only the thread that
/// asked for a copy waits for it.
template <>
struct detail::link_to<cuda_backend> {
  static device_link make(cuda_backend& backend) {
    using cuda::check;
    const int device = cuda::current_device();
    cudaStream_t made = nullptr;
    check(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking), "could not create a stream for transfers");
    const std::shared_ptr<std::remove_pointer_t<cudaStream_t>> stream(made, cuda::releaser<cudaStreamDestroy>());
    return {.mark = [&backend] { return fence(backend.mark()); },
            .copy =
                [device, stream](const fence& after, std::byte* to, const std::byte* from, std::size_t bytes) {
                  constexpr const char* failure = "could not transfer a block";
                  const cuda::relaxed_capture engine_may_be_capturing;
                  check(cudaSetDevice(device), failure);
                  check(cudaStreamWaitEvent(stream.get(), static_cast<cudaEvent_t>(after.get()), 0), failure);
                  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream.get()), failure);
                  check(cudaStreamSynchronize(stream.get()), failure);
                }};
  }
};

}  // namespace kvcache
