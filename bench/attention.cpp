// Times `attend` on one layer of one sequence, beside the limits of the machine. docs/performance.md
// gives the method.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <kvcache/kvcache.hpp>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "machine_limits.hpp"
#include "shuffled_allocator.hpp"

namespace {

struct attention_case {
  int query_heads;
  int kv_heads;
  int head_size;
  int context;
  int new_tokens;  // 1 is a decode step

  [[nodiscard]] std::string name(const std::string& format) const {
    using std::to_string;
    return (new_tokens == 1 ? "decode/" : "prefill/") + format + "/" + to_string(query_heads) + "x" +
           to_string(kv_heads) + "x" + to_string(head_size) + "/" + to_string(context);
  }

  [[nodiscard]] double flops() const {
    const double visible_pairs = new_tokens * (context - (new_tokens - 1) / 2.0);
    return 4.0 * head_size * query_heads * visible_pairs;
  }
};

constexpr attention_case cases[] = {
    {.query_heads = 32, .kv_heads = 8, .head_size = 128, .context = 4096, .new_tokens = 1},
    {.query_heads = 32, .kv_heads = 8, .head_size = 128, .context = 32768, .new_tokens = 1},
    {.query_heads = 32, .kv_heads = 32, .head_size = 128, .context = 4096, .new_tokens = 1},
    {.query_heads = 9, .kv_heads = 3, .head_size = 64, .context = 4096, .new_tokens = 1},
    {.query_heads = 32, .kv_heads = 8, .head_size = 128, .context = 4096, .new_tokens = 512},
};

constexpr int rounds = 15;
constexpr std::size_t rotation_bytes = std::size_t{512} << 20U;

std::vector<float> random_values(int tokens, int heads, int head_size) {
  std::mt19937 random(7);
  std::normal_distribution<float> normal;
  std::vector<float> values(static_cast<std::size_t>(tokens) * static_cast<std::size_t>(heads * head_size));
  std::generate(values.begin(), values.end(), [&] { return normal(random); });
  return values;
}

/// Fills one sequence with random data, and returns the batch of its last tokens.
template <class Cache>
kvcache::batch_view fill(Cache& cache, kvcache::cpu_context& cpu, const attention_case& shape) {
  constexpr int chunk = 512;
  const std::vector<float> values = random_values(chunk, shape.kv_heads, shape.head_size);
  const auto write_all = [&] {
    const kvcache::batch_view batch = cache.prepare();
    for (int layer = 0; layer < cache.view().layers(); ++layer)
      kvcache::write(cpu, cache.view().layer(layer), batch, values, values);
    return batch;
  };
  const kvcache::sequence_id id = cache.admit({}).value().id;
  for (int left = shape.context - shape.new_tokens; left > 0; left -= chunk) {
    const std::vector<kvcache::token_id> tokens(static_cast<std::size_t>(std::min(left, chunk)));
    if (!cache.reserve(id, tokens.size())) throw std::logic_error("the pool is too small");
    write_all();
    cache.commit(id, tokens);
  }
  if (!cache.reserve(id, static_cast<std::size_t>(shape.new_tokens))) throw std::logic_error("the pool is too small");
  return write_all();
}

template <class Format>
void run(benchmark::State& state, kvcache::cpu_context& cpu, const bench::machine_limits& limits,
         const attention_case& shape) {
  using cache_type = kvcache::cache<kvcache::kv<Format>, kvcache::lru, kvcache::cpu_backend, bench::shuffled_allocator>;
  kvcache::cache_config config{.model = {.layers = 1,
                                         .query_heads = shape.query_heads,
                                         .kv_heads = shape.kv_heads,
                                         .head_size = shape.head_size},
                               .pool_bytes = 16 << 20};
  const int block_size = cache_type(config).view().layer(0).block_size;
  const std::size_t layer_bytes =
      cache_type::block_bytes(config) * static_cast<std::size_t>(shape.context / block_size);
  const std::size_t layers = (rotation_bytes + layer_bytes - 1) / layer_bytes;
  config.model.layers = static_cast<int>(layers);
  config.pool_bytes = layers * layer_bytes * 5 / 4 + (256 << 20);  // and room for staged keys
  cache_type cache(config);

  const kvcache::batch_view batch = fill(cache, cpu, shape);
  const std::vector<float> queries = random_values(shape.new_tokens, shape.query_heads, shape.head_size);
  std::vector<float> output(queries.size());

  // A shared machine's limits drift within seconds, so each round is set against probes taken just
  // before it. They also evict whatever the last round left in the caches.
  const int layers_a_round = shape.new_tokens == 1 ? config.model.layers : 1;
  std::map<std::string, std::vector<double>> samples;
  for ([[maybe_unused]] const auto round : state) {
    const double flop_rate = limits.flops_per_second();
    const double bandwidth = limits.bytes_per_second();
    const double seconds = bench::seconds_of([&] {
                             for (int layer = 0; layer < layers_a_round; ++layer)
                               kvcache::attend(cpu, cache.view().layer(layer), batch, queries, output);
                           }) /
                           layers_a_round;
    const double floor = std::max(static_cast<double>(layer_bytes) / bandwidth, shape.flops() / flop_rate);
    state.SetIterationTime(seconds);
    samples["roofline"].push_back(floor / seconds);
    samples["floor_ms"].push_back(floor * 1e3);
    samples["machine_GB/s"].push_back(bandwidth / 1e9);
    samples["machine_GFLOP/s"].push_back(flop_rate / 1e9);
  }
  for (auto& [name, values] : samples) {
    std::sort(values.begin(), values.end());
    state.counters[name] = values[values.size() / 2];
  }
}

template <class Format>
void add_cases(const std::string& format, kvcache::cpu_context& cpu, const bench::machine_limits& limits) {
  for (const attention_case& shape : cases) {
    benchmark::RegisterBenchmark(shape.name(format).c_str(),
                                 [&](benchmark::State& state) { run<Format>(state, cpu, limits, shape); })
        ->Iterations(rounds)
        ->UseManualTime()
        ->Unit(benchmark::kMillisecond);
  }
}

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;

  kvcache::cpu_context cpu;
  const bench::machine_limits limits(cpu);
  benchmark::AddCustomContext("instruction_set", std::string(name_of(cpu.instructions())));
  benchmark::AddCustomContext("threads", std::to_string(cpu.threads()));
  add_cases<kvcache::f16>("f16", cpu, limits);
  add_cases<kvcache::bf16>("bf16", cpu, limits);
  add_cases<kvcache::int8>("int8", cpu, limits);
  add_cases<kvcache::fp8_e4m3>("fp8-e4m3", cpu, limits);
  add_cases<kvcache::fp8_e5m2>("fp8-e5m2", cpu, limits);
  add_cases<kvcache::int4>("int4", cpu, limits);
  add_cases<kvcache::f32>("f32", cpu, limits);
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
