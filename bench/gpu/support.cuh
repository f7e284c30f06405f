#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <functional>
#include <kvcache/cuda/runtime.cuh>
#include <span>
#include <vector>

namespace bench {

inline void must(cudaError_t code) { kvcache::detail::cuda::check(code, "the benchmark failed"); }

template <class T>
class device_array {
 public:
  explicit device_array(std::int64_t size)
      : memory_(kvcache::detail::cuda::allocate_on_device<T>(size)), size_(static_cast<std::size_t>(size)) {}

  explicit device_array(const std::vector<T>& values) : device_array(std::ssize(values)) {
    must(cudaMemcpy(data(), values.data(), size_ * sizeof(T), cudaMemcpyHostToDevice));
    must(cudaDeviceSynchronize());
  }

  [[nodiscard]] T* data() const { return memory_.get(); }
  [[nodiscard]] std::span<T> span() const { return {data(), size_}; }

  [[nodiscard]] std::vector<T> download() const {
    std::vector<T> copy(size_);
    must(cudaDeviceSynchronize());
    must(cudaMemcpy(copy.data(), data(), size_ * sizeof(T), cudaMemcpyDeviceToHost));
    return copy;
  }

 private:
  kvcache::detail::cuda::device_memory<T> memory_;
  std::size_t size_;
};

/// Uniform noise of about unit variance, exact in f16.
template <class T>
__global__ void fill_with_noise(T* values, std::size_t count, std::uint64_t seed) {
  for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += std::size_t{gridDim.x} * blockDim.x) {
    std::uint64_t bits = (i + (seed << 40U)) * 0x9E37'79B9'7F4A'7C15U;
    bits = (bits ^ (bits >> 31U)) * 0xBF58'476D'1CE4'E5B9U;
    values[i] = T(static_cast<float>(kvcache::half(static_cast<float>(bits >> 40U) * 0x1p-24F * 3.5F - 1.75F)));
  }
}

template <class T>
device_array<T> noise(std::int64_t count, std::uint64_t seed, cudaStream_t stream) {
  device_array<T> values(count);
  const auto blocks = static_cast<unsigned>(std::min<std::int64_t>(count / 4096 + 1, 4096));
  kvcache::detail::cuda::launch(fill_with_noise<T>, {.blocks = dim3(blocks), .threads = 256}, stream, values.data(),
                                values.span().size(), seed);
  return values;
}

/// Work captured as a graph, so that its time has no launch overhead, as in an engine.
class replay {
 public:
  replay(cudaStream_t stream, const std::function<void()>& work) : stream_(stream) {
    cudaGraph_t graph = nullptr;
    must(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    work();
    must(cudaStreamEndCapture(stream, &graph));
    must(cudaGraphInstantiate(&executable_, graph));
    must(cudaGraphDestroy(graph));
  }
  replay(const replay&) = delete;
  replay& operator=(const replay&) = delete;
  ~replay() { cudaGraphExecDestroy(executable_); }

  [[nodiscard]] double seconds(int repeats) const {
    must(cudaGraphLaunch(executable_, stream_));
    must(cudaStreamSynchronize(stream_));
    const auto start = std::chrono::steady_clock::now();
    for (int repeat = 0; repeat < repeats; ++repeat) must(cudaGraphLaunch(executable_, stream_));
    must(cudaStreamSynchronize(stream_));
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / repeats;
  }

 private:
  cudaStream_t stream_;
  cudaGraphExec_t executable_ = nullptr;
};

}  // namespace bench
