#include <kvcache/kvcache.hpp>

#include "support/checks.hpp"
#include "support/mixed_model.hpp"

namespace test {
namespace {

/// Returns the output of the query heads that a shard has, or of all.
std::vector<float> run_layer(const auto& layer, const kvcache::batch_view& batch, int number, int first_query_head,
                             int first_kv_head) {
  static kvcache::cpu_context cpu(1);
  const kvcache::tensor_strides strides{.token = 512, .head = 128};
  const std::vector<float> input = noise(static_cast<std::size_t>(batch.tokens()) * 512,
                                         mix(static_cast<std::uint64_t>(number), batch.positions[0]));
  const auto from = [&](int head) {
    return kvcache::input_tensor(std::span(input).subspan(static_cast<std::size_t>(head) * 128), strides);
  };
  std::vector<float> output(input.size());
  if (!layer.is_shared) kvcache::write(cpu, layer, batch, from(first_kv_head), from(first_kv_head));
  kvcache::attend(cpu, layer, batch, from(first_query_head),
                  {std::span(output).subspan(static_cast<std::size_t>(first_query_head) * 128), strides});
  return output;
}

TEMPLATE_TEST_CASE("four pools, split by heads and by layers, equal one cache", "", kvcache::f16, kvcache::int8) {
  using pool = kvcache::kv_pool<kvcache::kv<TestType>>;
  const kvcache::cache_config config{.model = mixed_model, .pool_bytes = 4 << 20};
  kvcache::cache<kvcache::kv<TestType>> whole(config);
  kvcache::manager<> driver(pool::manager_config_for(config));
  std::vector<pool> pools;
  for (const kvcache::pool_config part : {kvcache::pool_config{0, 6, 0, 2}, {0, 6, 1, 2}, {6, 0, 0, 2}, {6, 0, 1, 2}})
    pools.emplace_back(driver, part);

  const auto serve = [&](const tokens& prompt) {
    const kvcache::admission expected = whole.admit(prompt).value();
    const kvcache::admission found = driver.admit(prompt).value();
    REQUIRE(found.cached_tokens == expected.cached_tokens);
    const kvcache::batch_view batch = whole.prepare();
    const kvcache::step_plan& plan = driver.prepare();
    std::vector<kvcache::batch_view> batches;
    batches.reserve(pools.size());
    for (pool& each : pools) batches.push_back(each.apply(plan));
    for (int index = 0; index < 7; ++index) {
      const auto layer = whole.view().layer(index);
      const auto half = [&](int shard) {
        const std::size_t which = (index < 6 ? 0U : 2U) + static_cast<unsigned>(shard);
        return run_layer(pools[which].view().layer(index % 6), batches[which], index, shard * layer.query_heads / 2,
                         shard * layer.kv_heads / 2);
      };
      std::vector<float> sum = half(0);
      std::transform(sum.begin(), sum.end(), half(1).begin(), sum.begin(), std::plus<>());
      REQUIRE(sum == run_layer(layer, batch, index, 0, 0));
    }
    whole.commit(expected.id, std::span(prompt).subspan(expected.cached_tokens));
    driver.commit(found.id, std::span(prompt).subspan(found.cached_tokens));
    whole.release(expected.id);
    driver.release(found.id);
    return found.cached_tokens;
  };
  serve(run_of(70));
  CHECK(serve(joined(run_of(67), run_of(30, 100))) >= 64);
}

TEST_CASE("the stages of a pipeline together take little more memory than one cache") {
  using pool = kvcache::kv_pool<kvcache::kv<kvcache::f16>>;
  const kvcache::cache_config gemma{.model = {48, 16, 8, 256, 0, {1024, 1024, 1024, 1024, 1024, 0}},
                                    .pool_bytes = 1 << 30};
  const kvcache::manager<> driver(pool::manager_config_for(gemma));
  for (const int first : {0, 12, 24, 36})
    CHECK(pool::block_bytes(driver, {.first_layer = first, .layers = 12}) * 4 == driver.config().block_bytes);

  const auto watching = [] { return kvcache::budget<>({.layers = 4}); };
  const kvcache::manager<kvcache::budget<>> scoring(
      pool::manager_config_for({.model = {32, 32, 8, 128}, .pool_bytes = 1 << 30}, watching()), watching());
  CHECK(pool::block_bytes(scoring, {.first_layer = 8, .layers = 8}) * 4 == scoring.config().block_bytes);
}

TEST_CASE("a pool that its manager could not drive is refused") {
  using pool = kvcache::kv_pool<kvcache::kv<kvcache::f16>>;
  kvcache::manager<> driver(pool::manager_config_for({.model = mixed_model, .pool_bytes = 1 << 20}));
  CHECK_THROWS_WITH(pool(driver, {.shards = 4}), ContainsSubstring("shards (4) must divide query_heads (2)"));
  CHECK_THROWS_WITH(pool(driver, {.shard = 2, .shards = 2}), ContainsSubstring("shard (2)"));
  CHECK_THROWS_WITH(pool(driver, {.first_layer = 2}), ContainsSubstring("keys of layer 1, which is not in this pool"));
  CHECK_THROWS_WITH(pool(driver, {.first_layer = 4, .layers = 4}),
                    ContainsSubstring("layers (4) must be between 0 and 3"));
  alignas(16) std::byte memory[64];
  CHECK_THROWS_WITH(pool(driver, {.memory = memory}), ContainsSubstring("memory has 64 bytes"));
  CHECK_THROWS_WITH(kvcache::kv_pool<kvcache::kv<kvcache::int8>>(driver), ContainsSubstring("staging_parts (0)"));
  REQUIRE(driver.admit(run_of(3)));
  CHECK_THROWS_WITH(pool(driver), ContainsSubstring("before its manager admits"));
}

}  // namespace
}  // namespace test
