#include <iostream>
#include <kvcache/cuda.cuh>

/// With a GPU, a lone token attends to its own value. Without one, the error must say so.
int main() {
  try {
    kvcache::cache<kvcache::kv<kvcache::f32>, kvcache::lru, kvcache::cuda_backend> cache(
        {.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = 1}, .pool_bytes = 4096});
    kvcache::cuda_context gpu;
    const kvcache::token_id prompt[] = {1};
    float* memory = nullptr;
    if (!cache.admit(prompt) || cudaMallocManaged(&memory, 2 * sizeof(float)) != cudaSuccess) return 1;
    const std::span input(memory, 1);
    input[0] = 3;
    const kvcache::batch_view batch = cache.prepare(gpu.stream());
    kvcache::write(gpu, cache.view().layer(0), batch, input, input);
    kvcache::attend(gpu, cache.view().layer(0), batch, input, std::span(memory + 1, 1));
    gpu.synchronize();
    return memory[1] == 3 ? 0 : 1;
  } catch (const kvcache::cuda_error& error) {
    std::cout << error.what() << '\n';
    return std::string_view(error.what()).starts_with("no CUDA device") ? 0 : 1;
  }
}
