#pragma once

// The tests in this folder are compiled once, and linked twice: for a GPU, and for the emulator.

#include <kvcache/cuda.cuh>
#include <memory>
#include <span>
#include <vector>

#include "emulator/emulator.hpp"
#include "support/device_adapter.hpp"

// Catch2 wraps its macros in pragmas, among which nvcc 13.0 can search for a warning's severity without end.
#undef CATCH_INTERNAL_START_WARNINGS_SUPPRESSION
#undef CATCH_INTERNAL_STOP_WARNINGS_SUPPRESSION
#define CATCH_INTERNAL_START_WARNINGS_SUPPRESSION
#define CATCH_INTERNAL_STOP_WARNINGS_SUPPRESSION

// The tests of engines' own tables have one width, and other tables test the rest.
template <class Storage>
inline constexpr int kvcache::detail::cuda::only_width<kvcache::layer_view<Storage, kvcache::dense_table_view>> = 64;
template <class Storage>
inline constexpr int kvcache::detail::cuda::only_width<kvcache::layer_view<Storage, kvcache::ragged_table_view>> = 64;

namespace test {

// Storage that only the CUDA tests use.
inline constexpr storage_kind unscaled_storage{.first = number::unscaled_e4m3};
inline constexpr storage_kind f16_latent_storage{.first = number::f16, .is_latent = true};
inline constexpr storage_kind fp8_latent_storage{.first = number::e4m3, .second = number::bf16, .is_latent = true};

inline void must(cudaError_t code) { kvcache::detail::cuda::check(code, "a test's own CUDA call failed"); }

inline void skip_on_a_gpu() {
  if (!emulator::is_present()) SKIP("this needs the emulator");
}

/// Works on a stream that does not wait for the default one, as an engine's would.
class cuda_device {
  using owned_stream =
      std::unique_ptr<std::remove_pointer_t<cudaStream_t>, kvcache::detail::cuda::releaser<cudaStreamDestroy>>;

  static owned_stream make_stream() {
    int device = 0;
    if (const cudaError_t error = cudaGetDevice(&device); error != cudaSuccess)
      SKIP("no CUDA device: " << cudaGetErrorString(error));
    cudaStream_t made = nullptr;
    must(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking));
    return owned_stream(made);
  }

  owned_stream stream_ = make_stream();
  std::vector<kvcache::detail::cuda::device_memory<std::byte>> buffers_;

 public:
  using backend = kvcache::cuda_backend;

  cuda_device() = default;
  cuda_device(const variant& /*way*/, int /*threads*/) {}

  [[nodiscard]] cudaStream_t stream() const { return stream_.get(); }
  kvcache::batch_view prepare(auto& cache) const { return cache.prepare(stream()); }

  template <class T>
  std::span<T> allocate(std::size_t count) {
    buffers_.push_back(
        kvcache::detail::cuda::allocate_on_device<std::byte>(static_cast<std::int64_t>(count * sizeof(T))));
    return {reinterpret_cast<T*>(buffers_.back().get()), count};
  }

  template <class T>
  std::span<T> upload(const std::vector<T>& values) {
    const std::span<T> copy = allocate<T>(values.size());
    must(cudaMemcpyAsync(copy.data(), values.data(), copy.size_bytes(), cudaMemcpyHostToDevice, stream()));
    return copy;
  }

  template <class T>
  std::vector<T> download(std::span<T> values) {
    std::vector<T> copy(values.size());
    must(cudaMemcpyAsync(copy.data(), values.data(), values.size_bytes(), cudaMemcpyDeviceToHost, stream()));
    context.synchronize();
    return copy;
  }

  kvcache::cuda_context context{stream()};
};

/// Makes device 1 current while it lives.
struct on_second_device {
  on_second_device() {
    int devices = 0;
    must(cudaGetDeviceCount(&devices));
    if (devices < 2) SKIP("this needs two devices");
    must(cudaSetDevice(1));
  }
  ~on_second_device() { cudaSetDevice(0); }
  on_second_device(const on_second_device&) = delete;
  on_second_device& operator=(const on_second_device&) = delete;
};

/// What `work` puts on a stream, as a graph.
class captured {
 public:
  captured(cudaStream_t stream, const auto& work) : stream_(stream) {
    cudaGraph_t graph = nullptr;
    must(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    work();
    must(cudaStreamEndCapture(stream, &graph));
    cudaGraphExec_t made = nullptr;
    must(cudaGraphInstantiate(&made, graph));
    executable_.reset(made);
    must(cudaGraphDestroy(graph));
  }

  void replay() const { must(cudaGraphLaunch(executable_.get(), stream_)); }

 private:
  cudaStream_t stream_;
  std::unique_ptr<std::remove_pointer_t<cudaGraphExec_t>, kvcache::detail::cuda::releaser<cudaGraphExecDestroy>>
      executable_;
};

template <class Format, class Eviction = kvcache::lru>
using cuda_cache = kvcache::cache<kvcache::kv<Format>, Eviction, kvcache::cuda_backend>;

}  // namespace test
