// Counts the PTX instructions with which one long sequence decodes a token, on the emulator's three multiprocessors.
// These are counts, and say nothing certain of speed. It prints a line of JSON for each format:
//
//   per_kib             warp instructions of `attend` for each KiB of the layer's blocks, scales included. Every
//                       instruction that a warp reaches counts, even if its predicate is false, except for moves.
//   per_kib_with_moves  the same with `mov`, `cvta`, `ld.param` and `st.param`, which machine code mostly does without
//   read_ratio          bytes that threads read from global memory, for each byte of those blocks
//   launches            kernels of `write` and `attend`
//
// With selective reading the KiB are still those of the whole layer. `write_instructions` are those of `write`, whose
// token ends a run, and so has it summarized. All are for the step's second layer, so they leave out what is done once
// a step.

#include <cstdio>
#include <kvcache/cuda.cuh>
#include <random>
#include <span>
#include <stdexcept>
#include <vector>

#include "emulator/emulator.hpp"

template <class Storage, class Table>
inline constexpr int kvcache::detail::cuda::only_width<kvcache::layer_view<Storage, Table>> = 128;

namespace {

constexpr int context = 8192;
constexpr int query_heads = 32;
constexpr int kv_heads = 8;
constexpr int head_size = 128;

/// Enough for the keys of the whole context. Values and queries are taken from it too.
std::span<const kvcache::half> make_inputs() {
  std::vector<kvcache::half> values(std::size_t{context} * kv_heads * head_size);
  std::minstd_rand dice(1);
  std::uniform_real_distribution<float> noise(-1.75F, 1.75F);
  for (kvcache::half& value : values) value = kvcache::half(noise(dice));

  kvcache::half* copy = nullptr;
  const std::size_t bytes = std::span(values).size_bytes();
  if (cudaMalloc(&copy, bytes) != cudaSuccess ||
      cudaMemcpy(copy, values.data(), bytes, cudaMemcpyHostToDevice) != cudaSuccess)
    throw std::runtime_error("could not upload the inputs");
  return {copy, values.size()};
}

template <class Format>
void count(const char* format, std::span<const kvcache::half> inputs, std::span<kvcache::half> output,
           float read_share = 1) {
  using cache_type = kvcache::cache<kvcache::kv<Format>, kvcache::lru, kvcache::cuda_backend>;
  const kvcache::cache_config config{
      .model = {.layers = 2, .query_heads = query_heads, .kv_heads = kv_heads, .head_size = head_size},
      .pool_bytes = 80 << 20,
      .reading = {.share = read_share}};
  cache_type cache(config);
  kvcache::cuda_context gpu;
  const auto work_so_far = [&] {
    gpu.synchronize();
    return emulator::executed();
  };

  const std::vector<kvcache::token_id> prompt(context - 1);
  const kvcache::sequence_id id = cache.admit(prompt).value().id;
  const kvcache::batch_view prefill = cache.prepare(gpu.stream());
  kvcache::write(gpu, cache.view().layer(1), prefill, inputs, inputs);  // what the first layer holds does not matter
  cache.commit(id, prompt);
  if (!cache.reserve(id, 1)) throw std::logic_error("the pool is too small");

  const kvcache::batch_view step = cache.prepare(gpu.stream());
  kvcache::write(gpu, cache.view().layer(0), step, inputs, inputs);
  kvcache::attend(gpu, cache.view().layer(0), step, inputs, output);
  const emulator::work before = work_so_far();
  kvcache::write(gpu, cache.view().layer(1), step, inputs, inputs);
  const emulator::work written = work_so_far();
  kvcache::attend(gpu, cache.view().layer(1), step, inputs, output);
  const emulator::work attended = work_so_far();

  const int blocks = context / cache.view().layer(1).block_size;
  const double bytes = static_cast<double>(cache_type::block_bytes(config)) * blocks / config.model.layers;
  const auto per_kib = [&](std::int64_t amount) { return static_cast<double>(amount) / (bytes / 1024); };
  const std::int64_t instructions = attended.instructions - written.instructions;
  std::printf(R"({"format": "%s", "read_share": %g, "per_kib": %.1f, "per_kib_with_moves": %.1f, "read_ratio": %.2f, )"
              R"("launches": %d, "write_instructions": %d})"
              "\n",
              format, read_share, per_kib(instructions - (attended.moves - written.moves)), per_kib(instructions),
              static_cast<double>(attended.bytes_read - written.bytes_read) / bytes,
              static_cast<int>(attended.launches - before.launches),
              static_cast<int>(written.instructions - before.instructions - (written.moves - before.moves)));
}

}  // namespace

int main() {
  try {
    constexpr int output_size = query_heads * head_size;
    const auto memory = kvcache::detail::cuda::allocate_on_device<kvcache::half>(output_size);
    const std::span<kvcache::half> output(memory.get(), output_size);
    const std::span<const kvcache::half> inputs = make_inputs();
    count<kvcache::f16>("f16", inputs, output);
    count<kvcache::bf16>("bf16", inputs, output);
    count<kvcache::fp8_e4m3>("fp8-e4m3", inputs, output);
    count<kvcache::int8>("int8", inputs, output);
    count<kvcache::int4>("int4", inputs, output);
    for (const float read_share : {0.25F, 0.125F}) {
      count<kvcache::f16>("f16", inputs, output, read_share);
      count<kvcache::int4>("int4", inputs, output, read_share);
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
