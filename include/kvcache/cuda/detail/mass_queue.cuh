#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kvcache/core/array_ref.hpp"
#include "kvcache/cuda/runtime.cuh"

namespace kvcache::detail::cuda {

/// Brings batches' attention mass to the host, through pinned memory, and never waits for the GPU.
class mass_queue {
 public:
  explicit mass_queue(std::int64_t max_masses) {
    while (max_masses > 0 && slots_.size() < depth)
      slots_.push_back({.values = allocate_pinned<float>(max_masses), .arrived = make_event()});
  }

  /// Starts to copy a batch's mass to the host. Returns false if the queue is full.
  bool push(array_ref<const float> mass, cudaStream_t stream) {
    if (pushed_ - popped_ == slots_.size()) return false;
    slot& next = slots_[pushed_ % depth];
    next.size = static_cast<std::size_t>(mass.size());
    check(cudaMemcpyAsync(next.values.get(), mass.data(), next.size * sizeof(float), cudaMemcpyDeviceToHost, stream),
          "could not fetch the attention mass");
    check(cudaEventRecord(next.arrived.get(), stream), "could not record a CUDA event");
    ++pushed_;
    return true;
  }

  /// Removes and returns the oldest batch's mass. Empty if its copy has not finished.
  std::span<const float> pop() noexcept {
    if (popped_ == pushed_) return {};
    const relaxed_capture another_thread_may_be_capturing;
    if (cudaEventQuery(slots_[popped_ % depth].arrived.get()) != cudaSuccess) return {};
    const slot& oldest = slots_[popped_++ % depth];
    return {oldest.values.get(), oldest.size};
  }

 private:
  static constexpr std::size_t depth = 4;

  struct slot {
    pinned_memory<float> values;
    event arrived;
    std::size_t size = 0;
  };

  std::vector<slot> slots_;
  std::size_t pushed_ = 0;
  std::size_t popped_ = 0;
};

}  // namespace kvcache::detail::cuda
