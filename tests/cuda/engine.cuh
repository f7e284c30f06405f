#pragma once

#include "cuda/cuda_device.cuh"

namespace test::small_engine {

inline const kvcache::model_shape model{
    .layers = 2, .query_heads = 4, .kv_heads = 2, .head_size = 64, .windows = {0, 20}};
inline constexpr std::size_t query_size = std::size_t{4} * 64;
inline constexpr std::size_t max_tokens = 48;

/// A cache, with an engine's fixed tensors for a step.
struct engine : cuda_device {
  cuda_cache<kvcache::f16> cache{{.model = model, .pool_bytes = 1 << 20, .limits = {.sequences = 8}}};
  std::span<kvcache::half> inputs = upload(converted<kvcache::half>(noise(2 * max_tokens * query_size, 1)));
  std::span<float> outputs = upload(std::vector<float>(2 * max_tokens * query_size));

  void run_layers(const kvcache::batch_view& batch) {
    for (const int layer : {0, 1}) {
      kvcache::write(context, cache.view().layer(layer), batch, inputs.subspan(64), inputs.subspan(128));
      kvcache::attend(context, cache.view().layer(layer), batch, inputs,
                      outputs.subspan(static_cast<std::size_t>(layer) * max_tokens * query_size));
    }
  }

  void commit_all() {
    for (std::size_t row = 0; row < cache.plan().rows.size(); ++row)
      cache.commit(cache.plan().sequences[row], run_of(cache.plan().rows[row].tokens));
  }

  /// Sequences come, fork, grow and go. Returns every step's output.
  std::vector<float> serve(const auto& run_step) {
    std::vector<float> all;
    const auto step = [&] {
      run_step(prepare(cache));
      commit_all();
      const std::vector<float> output = download(outputs);
      all.insert(all.end(), output.begin(), output.end());
    };
    const auto first = cache.admit(run_of(45)).value().id;
    step();
    const auto second = cache.fork(first).value();
    REQUIRE((cache.reserve(first, 1) && cache.reserve(second, 2) && cache.admit(run_of(30, 100))));
    step();
    cache.release(first);
    REQUIRE(cache.admit(run_of(3, 200)));
    step();
    step();  // an empty one
    REQUIRE(cache.reserve(second, 1));
    step();
    return all;
  }
};

}  // namespace test::small_engine
