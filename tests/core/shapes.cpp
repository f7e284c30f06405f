#include <kvcache/kvcache.hpp>
#include <set>

#include "support/checks.hpp"

namespace test {
namespace {

using namespace kvcache;

TEST_CASE("layer groups keep padding under 5%") {
  const int layers = GENERATE(6, 24, 26, 34, 48, 62, 97);
  const layer_groups groups(
      {.layers = layers, .windows = GENERATE(values<std::vector<int>>({{8, 8, 8, 8, 8, 0}, {8, 0}, {4, 8, 0}}))});
  CHECK(groups.size() * groups.layers_per_group() < layers * 1.05);

  std::set<std::pair<int, int>> places;
  std::set<std::pair<int, int>> windows;
  for (const layer_place& place : groups.places()) {
    places.emplace(place.group, place.index);
    windows.emplace(place.group, place.window);
  }
  CHECK(std::ssize(places) == layers);
  CHECK(std::ssize(windows) == groups.size());
}

TEST_CASE("a block holds exactly its values and scales") {
  const cache_config llama{.model = {.layers = 80, .query_heads = 64, .kv_heads = 8, .head_size = 128}};
  CHECK(cache<kv<f16>>::block_bytes(llama) == 16 * 327'680);
  CHECK(cache<kv<int8, f16>>::block_bytes(llama) == 32 * 80 * 8 * (136 + 256));
  const cache_config deepseek{
      .model = {.layers = 61, .query_heads = 128, .kv_heads = 1, .head_size = 576, .value_size = 512}};
  CHECK(cache<latent<bf16>>::block_bytes(deepseek) == 16 * 70'272);
}

TEST_CASE("the view's type depends on neither the allocator nor the eviction policy") {
  STATIC_CHECK(std::is_same_v<cache<kv<f16>>::view_type,
                              cache<kv<f16>, sink_window<lfu>, cpu_backend, lowest_first>::view_type>);
  STATIC_CHECK(std::is_trivially_copyable_v<cache<kv<int8>>::view_type>);
}

TEST_CASE("a bad config is refused, with its values named") {
  using cache_type = cache<kv<f16>>;
  cache_config config{.model = {.layers = 2, .query_heads = 10, .kv_heads = 4, .head_size = 8}, .pool_bytes = 1 << 20};
  CHECK_THROWS_WITH(cache_type(config), "query_heads (10) must be a multiple of kv_heads (4)");
  config.model.query_heads = 8;
  CHECK_THROWS_WITH(cache<latent<f16>>(config), ContainsSubstring("must be less than head_size (8)"));

  alignas(16) std::byte memory[64];
  const auto refusal = [&](const auto& change) {
    cache_config changed = config;
    change(changed);
    try {
      const cache_type refused(changed);
    } catch (const usage_error& error) {
      return std::string(error.what());
    }
    return std::string();
  };
  CHECK(refusal([](auto& c) { c.block_size = 24; }) == "block_size (24) must be a power of two");
  CHECK(refusal([](auto& c) { c.model.layers = 0; }) == "layers (0) must be between 1 and 4096");
  CHECK(refusal([](auto& c) { c.model.windows = {-1}; }).starts_with("a window (-1)"));
  CHECK(refusal([](auto& c) { c.model.windows = {1, 2, 3}; }).starts_with("windows has 3 entries"));
  CHECK(refusal([](auto& c) { c.limits.sequences = 0; }).starts_with("limits.sequences (0)"));
  CHECK(refusal([](auto& c) { c.pool_bytes = 100; }) ==
        "a pool of 100 bytes is too small: the first 16 tokens take 4096");
  CHECK(refusal([](auto& c) { c.pool_bytes = SIZE_MAX; }).starts_with("blocks ("));
  CHECK(refusal([](auto& c) { c.pool_bytes = 0; }).starts_with("give either"));
  config.pool_bytes = 0;
  CHECK(refusal([&](auto& c) { c.memory = std::span(memory).subspan(1); }) == "memory must be aligned to 16 bytes");
}

}  // namespace
}  // namespace test
