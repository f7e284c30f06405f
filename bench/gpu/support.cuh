#pragma once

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
