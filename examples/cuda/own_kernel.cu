// Decodes on the GPU through a captured graph, with the library's attention beside a kernel of our own.

#include <thrust/device_vector.h>
#include <thrust/host_vector.h>

#include <cmath>
#include <iostream>

#include "cuda/own_attention.cuh"

namespace {

void check(cudaError_t code) {
  if (code != cudaSuccess) throw kvcache::cuda_error(code, "CUDA failed");
}

std::span<float> span_of(thrust::device_vector<float>& values) { return {values.data().get(), values.size()}; }

float largest_difference() {
  const kvcache::model_shape model{.layers = 1, .query_heads = 8, .kv_heads = 2, .head_size = 64};
  using cache_type = kvcache::cache<kvcache::kv<kvcache::int8>, kvcache::lru, kvcache::cuda_backend>;
  cache_type cache({.model = model, .pool_bytes = 16 << 20});
  kvcache::cuda_context gpu(cudaStreamPerThread);

  constexpr int rows = 4;
  thrust::host_vector<float> made(std::size_t{rows} * 8 * 64);
  thrust::device_vector<float> inputs(made.size());
  thrust::device_vector<float> ours(made.size());
  thrust::device_vector<float> theirs(made.size());
  const std::span<float> queries = span_of(inputs);
  const std::span<float> keys = queries.subspan(64);
  const std::span<float> values = queries.subspan(128);
  const std::span<float> output = span_of(theirs);

  // Capture once, for a batch of up to `rows` sequences that each decode a token.
  const kvcache::batch_view batch = cache.padded_batch(rows, rows);
  check(cudaStreamBeginCapture(gpu.stream(), cudaStreamCaptureModeGlobal));
  kvcache::write(gpu, cache.view().layer(0), batch, keys, values);
  kvcache::attend(gpu, cache.view().layer(0), batch, queries, output);
  own_attention<<<dim3(rows, 8), 32, 0, gpu.stream()>>>(cache.view(), 0, batch, queries.data(), ours.data().get());
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t step = nullptr;
  check(cudaStreamEndCapture(gpu.stream(), &graph));
  check(cudaGraphInstantiate(&step, graph));

  const kvcache::sequence_id id = cache.admit({}).value().id;
  for (kvcache::token_id token = 0; token < 100 && cache.reserve(id, 1); ++token) {
    for (std::size_t i = 0; i < made.size(); ++i) made[i] = std::sin(static_cast<float>(i) * static_cast<float>(token));
    inputs = made;
    cache.prepare(gpu.stream());
    check(cudaGraphLaunch(step, gpu.stream()));
    cache.commit(id, {&token, 1});
  }
  gpu.synchronize();
  check(cudaGraphExecDestroy(step));
  check(cudaGraphDestroy(graph));

  made = ours;
  const thrust::host_vector<float> expected = theirs;
  float largest = 0;
  for (std::size_t i = 0; i < made.size(); ++i) {
    if (const float difference = std::abs(made[i] - expected[i]); !(difference <= largest)) largest = difference;
  }
  return largest;
}

}  // namespace

int main() {
  try {
    const float difference = largest_difference();
    std::cout << "the two kernels differ by at most " << difference << '\n';
    return difference < 1e-4F ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
