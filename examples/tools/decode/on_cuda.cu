#include <kvcache/any_pool.hpp>
#include <kvcache/cuda.cuh>
#include <kvcache/tier/cuda.cuh>
#include <memory>

#include "decode/serve.hpp"

namespace decode {
namespace {

void check(cudaError_t code, const char* what) {
  if (code != cudaSuccess) throw kvcache::cuda_error(code, what);
}

/// Device memory for one of the model's tensors, which only grows.
class mirror {
 public:
  std::span<float> resize(std::size_t size) {
    if (size > capacity_) {
      void* memory = nullptr;
      check(cudaMalloc(&memory, size * sizeof(float)), "could not allocate the GPU's activations");
      data_.reset(static_cast<float*>(memory));
      capacity_ = size;
    }
    return {data_.get(), size};
  }

  std::span<const float> upload(std::span<const float> values, cudaStream_t stream) {
    const std::span<float> copy = resize(values.size());
    check(cudaMemcpyAsync(copy.data(), values.data(), values.size_bytes(), cudaMemcpyHostToDevice, stream),
          "could not copy to the GPU");
    return copy;
  }

 private:
  std::unique_ptr<float, cudaError_t (*)(void*)> data_{nullptr, cudaFree};
  std::size_t capacity_ = 0;
};

/// The cache and attention are on the GPU. The rest of this small model stays on the CPU, so every layer
/// copies its tensors there and back, which a real engine would not.
class cuda_attention {
 public:
  kvcache::batch_view prepare(kvcache::any_cache& cache) { return cache.prepare(gpu_.stream()); }

  static std::shared_ptr<std::byte> host_memory(std::size_t bytes) { return kvcache::pinned_bytes(bytes); }

  kvcache::cuda_context& context() { return gpu_; }

  /// After the last layer. An engine waits here anyway, for its logits.
  void finish(kvcache::any_cache& cache) {
    cache.observe();
    gpu_.synchronize();
  }

  void operator()(const kvcache::any_layer& layer, const kvcache::batch_view& batch,
                  const llm::attention_tensors& tensors) {
    cudaStream_t stream = gpu_.stream();
    const std::span<float> output = output_.resize(tensors.output.size());
    kvcache::write(gpu_, layer, batch, keys_.upload(tensors.keys, stream), values_.upload(tensors.values, stream));
    kvcache::attend(gpu_, layer, batch, queries_.upload(tensors.queries, stream), output,
                    kvcache::attend_options{.sink_queries = sink_queries_.upload(tensors.sink_queries, stream)});
    check(cudaMemcpyAsync(tensors.output.data(), output.data(), output.size_bytes(), cudaMemcpyDeviceToHost, stream),
          "attention failed on the GPU");
    gpu_.synchronize();
  }

 private:
  kvcache::cuda_context gpu_;
  mirror queries_, sink_queries_, keys_, values_, output_;
};

}  // namespace

void require_cuda() {
  int device = 0;
  check(cudaGetDevice(&device), "--backend cuda found no CUDA device");
}

void run_on_cuda(const job& work) {
  cuda_attention attention;
  serve(work, kvcache::standard_pools<kvcache::cuda_backend>(), attention);
}

}  // namespace decode
