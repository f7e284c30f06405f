#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kvcache/cuda/kernel/workspace.cuh"

namespace kvcache {

/// Where CUDA kernels run: a stream of the current device, and their scratch memory, 300 KiB for each
/// multiprocessor, and more when attention mass is first asked for. It serves any number of caches, and must outlive
/// the graphs captured with it.
///
/// A kernel that meets a bad slot, row or table entry skips it. Once that kernel has run, the context's
/// next use throws `usage_error`.
class cuda_context {
 public:
  explicit cuda_context(cudaStream_t stream = nullptr) : stream_(stream) {
    using namespace detail::cuda;
    found_[0] = fault::none;
    work_.found = found_.get();
    work_.multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
    allocate(work_.row_ends, workspace::most_rows);
    allocate(work_.tiles, work_.most_tiles());
    allocate(work_.cost_ends, work_.most_tiles());
    allocate(work_.tile_count, 1);
    allocate(work_.splits, work_.most_blocks());
    allocate(work_.partials, work_.partial_floats());
  }

  [[nodiscard]] cudaStream_t stream() const noexcept { return stream_; }
  /// The caller orders the new stream after the old one's work.
  void set_stream(cudaStream_t stream) noexcept { stream_ = stream; }

  /// Waits for the stream, and throws whatever went wrong in it.
  void synchronize() {
    detail::cuda::check(cudaStreamSynchronize(stream_), "work on the CUDA stream failed");
    report();
  }

  friend const detail::cuda::workspace& workspace_of(cuda_context& context) {
    context.report();
    return context.work_;
  }

  /// Scratch memory that only grows. What it outgrows is kept, since a graph may still use it.
  friend float* scratch_of(cuda_context& context, std::int64_t floats) {
    if (floats > context.scratch_floats_) {
      const detail::cuda::relaxed_capture allows_allocation;
      const std::int64_t grown = detail::greater(floats, 2 * context.scratch_floats_);
      context.allocate(context.scratch_, grown);
      context.scratch_floats_ = grown;
    }
    return context.scratch_;
  }

 private:
  template <class T>
  void allocate(T*& array, std::int64_t count) {
    memory_.push_back(detail::cuda::allocate_on_device<std::byte>(count * std::int64_t{sizeof(T)}));
    array = reinterpret_cast<T*>(memory_.back().get());
  }

  void report() const {
    const detail::cuda::fault found = *work_.found;
    if (found == detail::cuda::fault::none) return;
    *work_.found = detail::cuda::fault::none;
    detail::fail("in an earlier CUDA call, ", describe(found));
  }

  cudaStream_t stream_;
  detail::cuda::pinned_memory<detail::cuda::fault> found_ = detail::cuda::allocate_pinned<detail::cuda::fault>(1);
  std::vector<detail::cuda::device_memory<std::byte>> memory_;
  detail::cuda::workspace work_{};
  float* scratch_ = nullptr;
  std::int64_t scratch_floats_ = 0;
};

}  // namespace kvcache
