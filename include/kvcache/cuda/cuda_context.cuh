#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "kvcache/cuda/detail/kernel/workspace.cuh"

namespace kvcache {
namespace detail::cuda {

/// How a kernel fits the current device.
struct kernel_fit {
  int architecture = 0;     ///< The compute capability that the kernel was compiled for, such as 80.
  int resident_blocks = 0;  ///< Thread blocks per multiprocessor. 0 if there is too little shared memory.
};

[[nodiscard]] inline kernel_fit fit_kernel(const void* kernel, int threads, std::size_t max_shared_bytes) {
  cudaFuncAttributes compiled{};
  check(cudaFuncGetAttributes(&compiled, kernel), "kvcache's kernels were not compiled for this GPU");
  kernel_fit fit{.architecture = compiled.ptxVersion};
  const int room =
      device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - static_cast<int>(compiled.sharedSizeBytes);
  if (std::cmp_greater(max_shared_bytes, room)) return fit;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(max_shared_bytes)),
        "could not give a kernel its shared memory");
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&fit.resident_blocks, kernel, threads, max_shared_bytes),
        "could not size a launch");
  return fit;
}

}  // namespace detail::cuda

/// Where CUDA kernels run: a stream of the current device, and their scratch memory, 290 KiB for each
/// multiprocessor, and more when attention mass is first asked for. It serves any number of caches, and must outlive
/// the graphs captured with it.
///
/// A kernel that meets a bad slot, row or table entry skips it. Once that kernel has run, the context's
/// next use throws `usage_error`.
class cuda_context {
 public:
  explicit cuda_context(cudaStream_t stream = nullptr) : stream_(stream) {
    using namespace detail::cuda;
    check_stream();
    found_[0] = fault::none;
    work_.found = found_.get();
    work_.multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
    allocate(work_.arrivals, work_.max_blocks());
    allocate(work_.partials, work_.partial_floats());
    constexpr const char* failure = "could not set up a cuda_context";
    check(cudaMemset(work_.arrivals, 0, static_cast<std::size_t>(work_.max_blocks()) * sizeof(unsigned)), failure);
    check(cudaStreamSynchronize(nullptr), failure);  // the engine's stream need not wait for the default one
  }

  [[nodiscard]] cudaStream_t stream() const noexcept { return stream_; }
  /// The caller orders the new stream after the old one's work.
  void set_stream(cudaStream_t stream) noexcept { stream_ = stream; }

  /// Waits for the stream, and throws whatever went wrong in it.
  void synchronize() {
    const detail::cuda::relaxed_capture another_thread_may_be_capturing;
    detail::cuda::check(cudaStreamSynchronize(stream_), "work on the CUDA stream failed");
    report();
  }

  /// Every launch starts with this, which throws if the context cannot be used.
  friend const detail::cuda::workspace& workspace_of(cuda_context& context) {
    detail::cuda::require_current(context.device_, "the cuda_context");
    context.check_stream();
    context.report();
    return context.work_;
  }

  /// The result is cached for each kernel, so every call for a kernel must give the same sizes.
  template <class... Parameters>
  friend detail::cuda::kernel_fit fit_of(cuda_context& context, void (*kernel)(Parameters...), int threads,
                                         std::size_t max_shared_bytes) {
    const auto* address = reinterpret_cast<const void*>(kernel);
    const auto known = context.fits_.find(address);
    if (known != context.fits_.end()) return known->second;
    return context.fits_[address] = detail::cuda::fit_kernel(address, threads, max_shared_bytes);
  }

  /// Scratch memory that only grows. Outgrown buffers are not freed, since a captured graph may still use them.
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

  void check_stream() const { detail::cuda::require_stream_on(device_, stream_, "the cuda_context"); }

  void report() const {
    const detail::cuda::fault found = *work_.found;
    if (found == detail::cuda::fault::none) return;
    *work_.found = detail::cuda::fault::none;
    detail::fail("in an earlier CUDA call, ", describe(found));
  }

  cudaStream_t stream_;
  int device_ = detail::cuda::current_device();
  detail::cuda::pinned_memory<detail::cuda::fault> found_ = detail::cuda::allocate_pinned<detail::cuda::fault>(1);
  std::vector<detail::cuda::device_memory<std::byte>> memory_;
  detail::cuda::workspace work_{};
  std::map<const void*, detail::cuda::kernel_fit> fits_;
  float* scratch_ = nullptr;
  std::int64_t scratch_floats_ = 0;
};

}  // namespace kvcache
