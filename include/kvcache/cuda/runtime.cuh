#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "kvcache/core/error.hpp"

namespace kvcache {

/// The CUDA runtime failed. The message says in what, and why.
class cuda_error : public std::runtime_error {
 public:
  cuda_error(cudaError_t code, const std::string& what)
      : std::runtime_error(what + ": " + cudaGetErrorString(code) + " (" + cudaGetErrorName(code) + ")"), code_(code) {}

  [[nodiscard]] cudaError_t code() const noexcept { return code_; }

 private:
  cudaError_t code_;
};

namespace detail::cuda {

inline void check(cudaError_t code, const char* what) {
  if (code == cudaSuccess) return;
  cudaGetLastError();  // or the engine's next check would report it again
  throw_or_abort(cuda_error(code, what));
}

[[nodiscard]] inline int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "no CUDA device can be used");
  return device;
}

[[nodiscard]] inline int device_attribute(cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, current_device()), "could not query the CUDA device");
  return value;
}

template <auto Release>
struct releaser {
  template <class T>
  void operator()(T* resource) const noexcept {
    Release(resource);
  }
};

template <class T>
using device_memory = std::unique_ptr<T[], releaser<cudaFree>>;
/// Host memory that kernels can read and write.
template <class T>
using pinned_memory = std::unique_ptr<T[], releaser<cudaFreeHost>>;
using event = std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, releaser<cudaEventDestroy>>;

template <class Memory>
[[nodiscard]] Memory allocate(cudaError_t (*allocator)(void**, std::size_t), std::int64_t count, const char* kind) {
  using element = typename Memory::element_type;
  const std::size_t bytes = static_cast<std::size_t>(count) * sizeof(element);
  void* memory = nullptr;
  static_cast<void>(current_device());
  check(allocator(&memory, bytes), ("could not allocate " + std::to_string(bytes) + " bytes of " + kind).c_str());
  return Memory(static_cast<element*>(memory));
}

template <class T>
[[nodiscard]] device_memory<T> allocate_on_device(std::int64_t count) {
  return allocate<device_memory<T>>(cudaMalloc, count, "device memory");
}

template <class T>
[[nodiscard]] pinned_memory<T> allocate_pinned(std::int64_t count) {
  return allocate<pinned_memory<T>>(cudaMallocHost, count, "pinned host memory");
}

[[nodiscard]] inline event make_event() {
  cudaEvent_t made = nullptr;
  check(cudaEventCreateWithFlags(&made, cudaEventDisableTiming), "could not create a CUDA event");
  return event(made);
}

/// While this object lives, its thread may allocate, and query or wait for events, even though a stream is being
/// captured. Otherwise those calls invalidate the capture, even another thread's.
class relaxed_capture {
 public:
  relaxed_capture() noexcept { cudaThreadExchangeStreamCaptureMode(&other_); }
  ~relaxed_capture() { cudaThreadExchangeStreamCaptureMode(&other_); }
  relaxed_capture(const relaxed_capture&) = delete;
  relaxed_capture& operator=(const relaxed_capture&) = delete;

 private:
  cudaStreamCaptureMode other_ = cudaStreamCaptureModeRelaxed;
};

[[nodiscard]] inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(stream, &status), "the stream cannot be used");
  return status != cudaStreamCaptureStatusNone;
}

struct launch_shape {
  dim3 blocks;
  int threads = 0;
  std::size_t shared_bytes = 0;
  bool starts_early = false;  ///< Only for a kernel that is compiled for sm_90, and calls `await_earlier_kernels`.
};

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const launch_shape& shape, cudaStream_t stream,
            const std::type_identity_t<Parameters>&... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = shape.blocks;
  config.blockDim = dim3(static_cast<unsigned>(shape.threads));
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream;
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &early;
  config.numAttrs = shape.starts_early ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "could not launch a kvcache kernel");
}

}  // namespace detail::cuda
}  // namespace kvcache
