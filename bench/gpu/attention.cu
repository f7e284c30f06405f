// Times `attend` on the GPU, beside the card's bandwidth and FlashInfer. Prints JSON, and a table on
// standard error. With --smoke it runs the same steps on tiny sizes. docs/performance.md gives the method.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <kvcache/cuda.cuh>
#include <kvcache/interop/export_table.cuh>
#include <optional>
#include <string>

#include "../shuffled_allocator.hpp"
#include "flashinfer.cuh"

namespace bench {
namespace {

using kvcache::detail::cuda::launch;

struct attention_case {
  int sequences;
  int context;
  bool is_prefill;
};

struct settings {
  std::int64_t rotation_bytes = std::int64_t{2} << 30U;
  int rounds = 9;
  int repeats = 10;
  unsigned fill_blocks = 4096;
  std::vector<attention_case> cases{{64, 4096, false}, {1, 32768, false}, {4, 4096, true}};
};

/// Uniform noise of about unit variance, exact in f16.
template <class T>
__global__ void fill_with_noise(T* values, std::size_t count) {
  for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += std::size_t{gridDim.x} * blockDim.x) {
    std::uint64_t bits = (i + 1) * 0x9E37'79B9'7F4A'7C15U;
    bits = (bits ^ (bits >> 31U)) * 0xBF58'476D'1CE4'E5B9U;
    values[i] = T(static_cast<float>(kvcache::half(static_cast<float>(bits >> 40U) * 0x1p-24F * 3.5F - 1.75F)));
  }
}

template <class T>
device_array<T> noise(std::int64_t count, const settings& sizes, cudaStream_t stream) {
  device_array<T> values(count);
  launch(fill_with_noise<T>, {.blocks = dim3(sizes.fill_blocks), .threads = 256}, stream, values.data(),
         values.span().size());
  return values;
}

/// Each thread reads `Loads` chunks, all in flight at once.
template <unsigned Loads>
__global__ void read_all(uint4* chunks) {
  uint4* mine = chunks + std::size_t{blockIdx.x} * blockDim.x * Loads + threadIdx.x;
  unsigned folded = 0;
#pragma unroll
  for (std::size_t i = 0; i < Loads; ++i) {
    const uint4 chunk = mine[i * blockDim.x];
    folded ^= chunk.x ^ chunk.y ^ chunk.z ^ chunk.w;
  }
  if (folded == 0x1234'5678U) mine->x = 0;  // keeps the loads alive
}

/// The best of several ways to read memory, in bytes a second.
double bandwidth(const device_array<kvcache::half>& memory, const settings& sizes, cudaStream_t stream) {
  const std::size_t bytes = memory.span().size_bytes();
  double best = 0;
  for (const auto& pattern :
       {std::pair(&read_all<2>, 2U), std::pair(&read_all<4>, 4U), std::pair(&read_all<16>, 16U)}) {
    const replay read(stream, [&] {
      launch(pattern.first,
             {.blocks = dim3(static_cast<unsigned>(bytes / sizeof(uint4) / 256 / pattern.second)), .threads = 256},
             stream, reinterpret_cast<uint4*>(memory.data()));
    });
    best = std::max(best, static_cast<double>(bytes) / read.seconds(sizes.repeats));
  }
  return best;
}

void require_close(const device_array<kvcache::half>& found, const device_array<float>& expected, const char* name) {
  const std::vector<kvcache::half> values = found.download();
  const std::vector<float> exact = expected.download();
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    error += std::pow(static_cast<float>(values[i]) - exact[i], 2);
    size += std::pow(exact[i], 2);
  }
  if (!(std::sqrt(error / size) < 2e-3)) throw std::runtime_error(std::string(name) + " differs from the float kernel");
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values.empty() ? 0 : values[values.size() / 2];
}

/// Writes random sequences into every layer, and returns the batch to be timed.
template <class Cache>
kvcache::batch_view fill(Cache& cache, kvcache::cuda_context& gpu, const attention_case& shape, const settings& sizes) {
  const std::int64_t count = std::int64_t{shape.sequences} * shape.context * kv_heads * head_size;
  const auto inputs = noise<kvcache::half>(2 * count, sizes, gpu.stream());
  const auto write_all = [&] {
    const kvcache::batch_view batch = cache.prepare(gpu.stream());
    for (int layer = 0; layer < cache.view().layers(); ++layer)
      kvcache::write(gpu, cache.view().layer(layer), batch, inputs.span(),
                     inputs.span().last(static_cast<std::size_t>(count)));
    gpu.synchronize();
    return batch;
  };
  std::vector<kvcache::token_id> prompt(static_cast<std::size_t>(shape.context - (shape.is_prefill ? 0 : 1)));
  for (int sequence = 0; sequence < shape.sequences; ++sequence) static_cast<void>(cache.admit(prompt).value());
  const kvcache::batch_view prompts = write_all();
  if (shape.is_prefill) return prompts;
  for (const kvcache::sequence_id id : cache.plan().sequences) {
    ++prompt[0];  // so that they share no block
    cache.commit(id, prompt);
    if (!cache.reserve(id, 1)) throw std::logic_error("the pool is too small");
  }
  return write_all();
}

template <class Format>
void run(const char* format, const attention_case& shape, const settings& sizes, kvcache::cuda_context& gpu,
         const device_array<kvcache::half>& probe) {
  using cache_type = kvcache::cache<kvcache::kv<Format>, kvcache::lru, kvcache::cuda_backend, shuffled_allocator>;
  kvcache::cache_config config{
      .model = {.layers = 1, .query_heads = query_heads, .kv_heads = kv_heads, .head_size = head_size},
      .block_size = std::is_same_v<Format, kvcache::f16> ? block_size : 32};
  const int blocks = shape.sequences * shape.context / config.block_size;
  const auto layer_bytes = static_cast<std::int64_t>(cache_type::block_bytes(config)) * blocks;
  const auto layers = static_cast<int>(kvcache::detail::ceil_div(sizes.rotation_bytes, layer_bytes));
  config.model.layers = layers;
  config.pool_bytes = static_cast<std::size_t>(2 * layers * layer_bytes);  // half of it for staged keys
  cache_type cache(config);
  const kvcache::batch_view batch = fill(cache, gpu, shape, sizes);

  const std::int64_t count = batch.tokens() * query_heads * head_size;
  const auto queries = noise<kvcache::half>(count, sizes, gpu.stream());
  const device_array<kvcache::half> output(count);
  const device_array<float> expected(count);
  kvcache::attend(gpu, cache.view().layer(0), batch, noise<float>(count, sizes, gpu.stream()).span(), expected.span());
  const replay ours(gpu.stream(), [&] {
    for (int layer = 0; layer < layers; ++layer)
      kvcache::attend(gpu, cache.view().layer(layer), batch, queries.span(), output.span());
  });

  std::optional<replay> peer;
#ifdef KVCACHE_WITH_FLASHINFER
  const device_array<kvcache::half> peer_output(count);
  const device_array<std::int32_t> indptr(shape.sequences + 1);
  const device_array<std::int32_t> indices(blocks);
  const device_array<std::int32_t> last_page_len(shape.sequences);
  decode_function decode;
  if constexpr (std::is_same_v<Format, kvcache::f16>) {
    if (!shape.is_prefill) {
      const kvcache::flashinfer_table table{indptr.span(), indices.span(), last_page_len.span()};
      kvcache::export_table(gpu, cache, 0, table);
      decode =
          plan_flashinfer(table, cache.view().layer(0).first.strides, queries.data(), peer_output.data(), gpu.stream());
      peer.emplace(gpu.stream(), [&] {
        for (int layer = 0; layer < layers; ++layer)
          decode(cache.view().layer(layer).first.codes, cache.view().layer(layer).second.codes);
      });
      static_cast<void>(peer->seconds(1));
      require_close(peer_output, expected, "FlashInfer");
    }
  }
#endif

  std::vector<double> times;
  std::vector<double> peer_times;
  std::vector<double> bandwidths;
  for (int round = 0; round < sizes.rounds; ++round) {
    bandwidths.push_back(bandwidth(probe, sizes, gpu.stream()));
    times.push_back(ours.seconds(sizes.repeats) / layers);
    if (peer) peer_times.push_back(peer->seconds(sizes.repeats) / layers);
  }
  require_close(output, expected, "the tuned kernel");

  const char* kind = shape.is_prefill ? "prefill" : "decode";
  const double share = static_cast<double>(layer_bytes) / median(times) / median(bandwidths);
  const std::string peer_time = peer ? std::to_string(median(peer_times) * 1e6) : "null";
  std::printf(R"({"kind": "%s", "format": "%s", "sequences": %d, "context": %d, "microseconds": %.2f, )"
              R"("card_gb_per_s": %.1f, "share_of_bandwidth": %.3f, "flashinfer_microseconds": %s})",
              kind, format, shape.sequences, shape.context, median(times) * 1e6, median(bandwidths) / 1e9, share,
              peer_time.c_str());
  std::fprintf(stderr, "%-8s%-5s%3d x %-6d%10.1f us %6.1f%% of %.0f GB/s", kind, format, shape.sequences, shape.context,
               median(times) * 1e6, share * 100, median(bandwidths) / 1e9);
  if (peer) std::fprintf(stderr, "   %.2fx FlashInfer's speed", median(peer_times) / median(times));
  std::fputs("\n", stderr);
}

void run_all(const settings& sizes) {
  kvcache::cuda_context gpu;
  cudaStream_t stream = nullptr;
  must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  gpu.set_stream(stream);
  const auto probe = noise<kvcache::half>(sizes.rotation_bytes / 2, sizes, stream);
  const char* separator = "[";
  for (const attention_case& shape : sizes.cases) {
    std::puts(std::exchange(separator, ","));
    run<kvcache::f16>("f16", shape, sizes, gpu, probe);
    std::puts(separator);
    run<kvcache::int8>("int8", shape, sizes, gpu, probe);
  }
  std::puts("\n]");
  must(cudaStreamDestroy(stream));
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  bench::settings sizes;
  if (argc == 2 && std::string(argv[1]) == "--smoke") {
    sizes = {.rotation_bytes = 1 << 19,
             .rounds = 1,
             .repeats = 1,
             .fill_blocks = 1,
             .cases = {{2, 96, false}, {1, 32, true}}};
  } else if (argc != 1) {
    std::fputs("usage: bench_gpu [--smoke]\n", stderr);
    return 2;
  }
  try {
    bench::run_all(sizes);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
