#pragma once

#include <memory>
#include <type_traits>

#include "kvcache/cuda/runtime.cuh"
#include "kvcache/view/detail/pool_description.hpp"

namespace kvcache::detail::cuda {

/// A stream of the current device for the tiers' work, which any thread may use. Copies of it share the stream.
class transfer_stream {
 public:
  transfer_stream() {
    cudaStream_t made = nullptr;
    check(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking), "could not create a stream for transfers");
    stream_.reset(made, releaser<cudaStreamDestroy>());
  }

  /// Calls `enqueue(stream)`, whose work starts after the fence, and waits for that work.
  void run(const fence& after, const auto& enqueue) const {
    constexpr const char* failure = "could not transfer a block";
    const relaxed_capture engine_may_be_capturing;
    check(cudaSetDevice(device_), failure);
    check(cudaStreamWaitEvent(stream_.get(), static_cast<cudaEvent_t>(after.get()), 0), failure);
    enqueue(stream_.get());
    check(cudaStreamSynchronize(stream_.get()), failure);
  }

 private:
  int device_ = current_device();
  std::shared_ptr<std::remove_pointer_t<cudaStream_t>> stream_;
};

}  // namespace kvcache::detail::cuda
