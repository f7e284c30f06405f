#include <cstring>
#include <kvcache/any_pool.hpp>
#include <list>

#include "support/any_device_pools.hpp"
#include "support/checks.hpp"

namespace test {
namespace {

const kvcache::cache_config two_layers{.model = {2, 4, 2, 64, 0, {0, 40}}, .pool_bytes = 1 << 19};

std::vector<kvcache::pool_type> two_pools() {
  using kvcache::kv;
  return {kvcache::pool_type_of<kv<kvcache::f16>>("f16"), kvcache::pool_type_of<kv<kvcache::int8>>("int8")};
}

/// Every output and count of a few requests, which overflow the pool and any budget.
std::vector<float> serve_requests(auto&& cache) {
  kvcache::cpu_context cpu(1);
  std::vector<float> all;
  for (const int first : {0, 0, 1000, 2000, 0, 3000, 1000}) {
    const tokens prompt = run_of(first == 0 ? 100 : 200, first);
    const kvcache::sequence_id id = cache.admit(prompt, {.is_deferred = true}).value().id;
    all.push_back(static_cast<float>(cache.length(id)));
    for (std::size_t done = cache.length(id); done < prompt.size(); done = cache.length(id)) {
      const auto chunk = std::span(prompt).subspan(done, std::min<std::size_t>(50, prompt.size() - done));
      REQUIRE(cache.reserve(id, chunk.size()));
      const kvcache::batch_view batch = cache.prepare();
      const std::vector<float> input = noise(chunk.size() * 256, static_cast<std::uint64_t>(chunk[0]));
      std::vector<float> output(input.size());
      for (int index = 0; index < cache.view().layers(); ++index) {
        kvcache::write(cpu, cache.view().layer(index), batch, input, input);
        kvcache::attend(cpu, cache.view().layer(index), batch, input, output, {.sink_queries = input});
        all.insert(all.end(), output.begin(), output.end());
      }
      cache.commit(id, chunk);
    }
    all.push_back(static_cast<float>(cache.statistics().used_blocks));
    cache.release(id);
  }
  return all;
}

TEST_CASE("a cache chosen by name gives the bits of the cache with those types") {
  using namespace kvcache;
  const token_budget allowance{.tokens = 128, .sinks = 2, .recent = 16};
  const auto named = [&](const char* storage, const char* eviction) {
    return serve_requests(any_cache(two_pools(), {storage, eviction, "cpu", allowance}, two_layers));
  };
  CHECK(named("FP16", "lru") == serve_requests(cache<kv<f16>>(two_layers)));
  CHECK(named("int8", "budget_attention") ==
        serve_requests(cache<kv<int8>, budget<>>(two_layers, budget<>(allowance))));
  CHECK(named("f16", "sink-window") ==
        serve_requests(cache<kv<f16>, sink_window<>>(two_layers, sink_window<>({2, 126}))));
  CHECK(named("f16", "lru") != named("f16", "sink-window"));
  CHECK(any_cache::block_bytes(two_pools(), {"int8"}, two_layers) == cache<kv<int8>>::block_bytes(two_layers));
  for (const std::string_view name : any_eviction::names) CHECK(!named("f16", name.data()).empty());
}

TEST_CASE("an unknown name is refused with the known ones") {
  using kvcache::any_cache;
  CHECK_THROWS_WITH(any_cache(two_pools(), {"q3"}, two_layers), "storage (q3) must be one of f16, int8");
  CHECK_THROWS_WITH(any_cache(two_pools(), {"f16", "mru"}, two_layers),
                    ContainsSubstring("(mru) must be one of lru, lfu,"));
  CHECK_THROWS_WITH(any_cache(two_pools(), {"f16", "lru", "cuda"}, two_layers),
                    "backend (cuda) must be one of those compiled in: cpu");
  CHECK_THROWS_WITH(any_cache(two_pools(), {"f16", "sink-window", "cpu", {.tokens = 4}}, two_layers),
                    ContainsSubstring("more than its sinks (4)"));
  CHECK_THROWS_WITH(any_cache(two_pools(), {}, two_layers).padded_batch(1, 1), ContainsSubstring("CUDA graphs"));
}

class any_cpu_device final : public any_device {
 public:
  kvcache::detail::any_context context() override { return context_; }
  [[nodiscard]] CUstream_st* stream() const override { return nullptr; }
  std::span<std::byte> allocate(std::size_t bytes) override { return buffers_.emplace_back(bytes); }
  void copy(void* to, const void* from, std::size_t bytes) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }

 private:
  kvcache::cpu_context context_{2};
  std::list<std::vector<std::byte>> buffers_;
};

}  // namespace

std::unique_ptr<any_device> make_any_device() { return std::make_unique<any_cpu_device>(); }

const std::vector<kvcache::pool_type>& device_pools() {
  static const std::vector<kvcache::pool_type> types = pools_on<kvcache::cpu_backend>();
  return types;
}

}  // namespace test
