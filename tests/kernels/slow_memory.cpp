// A pool with a slower region gives the bits of one without.

#include <filesystem>

#include "support/toy_engine.hpp"

namespace test {
namespace {

using namespace kvcache;

/// With a recurrent layer, whose state moves too.
cache_config two_regions(const std::string& storage, float share, std::size_t fast_blocks, std::size_t slow_blocks) {
  cache_config config{.model = {.layer_specs = {{2, 1, 64}, {.recurrent = {2, 20}, .convolution = {1, 12}}}},
                      .block_size = 32,
                      .reading = {.share = share, .min_tokens = 160}};
  const std::size_t block_bytes = any_cache::block_bytes(device_pools(), toy_engine::policies_for(storage), config);
  config.pool_bytes = fast_blocks * block_bytes + (fast_blocks + slow_blocks) * 2 * 144;  // two summaries a block
  config.slow_memory = {slow_blocks * block_bytes, std::filesystem::temp_directory_path()};
  return config;
}

/// Reads a prompt, forks it, and decodes both with one query. Returns every output.
std::vector<float> decode_outputs(toy_engine& engine) {
  std::vector<float> all;
  const auto queries = engine.device->upload(noise(std::size_t{2} * 2 * 64, 5));
  const auto output = engine.floats(2 * 2 * 64);
  tokens prompt = run_of(500);
  const sequence_id id = engine.prefill(prompt, 64);
  const sequence_id fork = engine.cache.fork(id).value();
  for (token_id token = 0; token < 26; ++token) {
    REQUIRE(engine.cache.reserve(std::vector<reservation>{{id}, {fork}}));
    const batch_view batch = engine.cache.prepare(engine.device->stream());
    prompt.push_back(token);
    const auto states =
        toy_step(*engine.device, engine.cache.plan(), batch, {{token}, {-token}}).run(engine.cache.view());
    REQUIRE(states[0] == toy_state::of(prompt));
    attend(engine.device->context(), engine.cache.view().layer(0), batch, queries, output);
    engine.cache.commit(id, tokens{token});
    engine.cache.commit(fork, tokens{-token});
    const std::vector<float> step = engine.device->download(output);
    all.insert(all.end(), step.begin(), step.end());
  }
  return all;
}

TEST_CASE("a sequence gives the same bits wherever its blocks are") {
  const auto [storage, share] = GENERATE(table<std::string, float>({{"f16", 1}, {"f16", 0.25F}, {"int4", 0.25F}}));
  CAPTURE(storage, share);
  toy_engine fast(storage, two_regions(storage, share, 60, 0));
  toy_engine split(storage, two_regions(storage, share, storage == "f16" ? 7 : 12, 50));
  CHECK(decode_outputs(split) == decode_outputs(fast));
  CHECK(split.cache.statistics().moved_blocks >= 10);
  CHECK(fast.cache.statistics().moved_blocks == 0);
}

TEST_CASE("selective reading brings the first block back to fast memory") {
  toy_engine engine("f16", two_regions("f16", 0.25F, 9, 50));
  const sequence_id id = engine.prefill(run_of(800), 64);
  const auto is_fast = [&] { return index_of(engine.cache.table().entry(id.index, 0).block) < 9; };
  REQUIRE(!is_fast());
  const auto queries = engine.floats(2 * 64);
  const auto output = engine.floats(2 * 64);
  for (token_id token = 0; token < 30; ++token) {
    REQUIRE(engine.cache.reserve(id, 1));
    const batch_view batch = engine.cache.prepare(engine.device->stream());
    toy_step(*engine.device, engine.cache.plan(), batch, {{token}}).run(engine.cache.view());
    engine.device->copy(queries.data(), noise(128, mix(3, token)).data(), queries.size_bytes());
    attend(engine.device->context(), engine.cache.view().layer(0), batch, queries, output);
    engine.cache.commit(id, tokens{token});
    engine.device->download(output);  // which waits, so that the counts arrive
  }
  CHECK(is_fast());
}

TEST_CASE("slow memory that cannot be had is refused by name") {
  cache_config config = two_regions("f16", 0.25F, 8, 50);
  const auto make = [&] { any_cache(device_pools(), toy_engine::policies_for("f16"), config); };
  config.slow_memory.bytes *= 100;
  CHECK_THROWS_WITH(make(), ContainsSubstring("the summaries of slow memory"));
  config.slow_memory.bytes = 100;
  CHECK_THROWS_WITH(make(), ContainsSubstring("slow_memory.bytes (100)"));
  if (device_pools().front().backend != "cpu") return;
  config.slow_memory = {100'000, ""};
  CHECK_THROWS_WITH(make(), ContainsSubstring("needs a folder"));
  config.slow_memory.folder = "/no such folder";
  CHECK_THROWS_WITH(make(), ContainsSubstring("in /no such folder: No such file"));
}

}  // namespace
}  // namespace test
