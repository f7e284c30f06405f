#include <kvcache/kvcache.hpp>

#include "support/checks.hpp"

namespace test {
namespace {

using namespace kvcache;

/// Three recurrent layers to each of attention, in the proportions of a published hybrid of 32 layers.
constexpr model_shape hybrid_of_32() {
  const layer_spec linear{.recurrent = {32 * 128, 128 * 4}, .convolution = {8192, 4 * 2}};
  model_shape model;
  for (int index = 1; index <= 32; ++index)
    model.layer_specs.push_back(index % 4 == 0 ? layer_spec{16, 4, 256} : linear);
  return model;
}
constexpr std::uint64_t state_of_32 = std::uint64_t{24} * (32 * 128 * 128 * 4 + 8192 * 4 * 2);
static_assert(size_of_context<kv<f16>>(hybrid_of_32(), 1).state_bytes == state_of_32);

manager_config sized_for(const model_shape& model, int block_size = 0) {
  return kv_pool<kv<f16>>::manager_config_for({.model = model, .pool_bytes = 1 << 30, .block_size = block_size});
}

TEST_CASE("states take no group, and waste less than a block") {
  const manager_config config = sized_for(hybrid_of_32());
  CHECK(layer_groups(hybrid_of_32()).size() == 1);
  CHECK(config.block_bytes == std::size_t{16} * 8 * 4 * 512 * 2);
  CHECK(static_cast<std::uint64_t>(config.state_parts) == (state_of_32 + config.block_bytes - 1) / config.block_bytes);
}

TEST_CASE("blocks grow to hold an index entry, a state's row, and a state in 1,024 parts") {
  const layer_spec keys{1, 1, 8};  // 32 bytes a token
  CHECK(sized_for({.layer_specs = {keys, {.index = {8, 100}}}}).block_size == 128);
  CHECK(sized_for({.layer_specs = {keys, {.recurrent = {3, 1000}}}}).block_bytes == 1024);

  const model_shape large{.layer_specs = {keys, {.recurrent = {1 << 17, 16}}}};
  const manager_config more_tokens = sized_for(large);
  CHECK(std::tuple(more_tokens.block_size, more_tokens.block_bytes, more_tokens.state_parts) ==
        std::tuple(64, 2048U, 1024));
  const manager_config padded = sized_for(large, 16);
  CHECK(std::tuple(padded.block_size, padded.block_bytes, padded.state_parts) == std::tuple(16, 2048U, 1024));
}

TEST_CASE("no two rows of a state overlap, and the tiers are told of each in order") {
  const auto seed = static_cast<std::uint64_t>(GENERATE(range(0, 40)));
  int draws = 0;
  const auto below = [&](int end) { return static_cast<int>(mix(seed, ++draws) % static_cast<std::uint64_t>(end)); };
  model_shape model{.layer_specs = {{2, 2, 4 << below(3)}}};
  for (int layer = 0; layer < 4; ++layer)
    model.layer_specs.push_back({.recurrent = {2 + 2 * below(9), 1 + below(700)}, .convolution = {2, 4 << below(4)}});
  const manager<> driver(kv_pool<kv<f16>>::manager_config_for({.model = model, .pool_bytes = 1 << 18, .limits = {2}}));
  kv_pool<kv<f16>> pool(driver, {.first_layer = below(3), .shards = 1 + below(2)});

  std::vector<block_id> parts;
  while (std::ssize(parts) < driver.config().state_parts) parts.push_back(static_cast<block_id>(parts.size()));
  const batch_view batch{.state_parts = driver.config().state_parts, .state_blocks = parts};
  const auto block_bytes = static_cast<std::int64_t>(pool.block_bytes());
  std::vector<std::int64_t> addresses;  // of every byte
  for (int index = 0; index < pool.view().layers(); ++index) {
    for (const state_view& state : {pool.view().layer(index).recurrent, pool.view().layer(index).convolution}) {
      for (int row = 0; row < state.rows; ++row) {
        const std::int64_t at = state.row(batch, {.tokens = 1, .states = {0, 1}}, 0, row) - pool.backend().pool();
        REQUIRE(at % block_bytes + state.row_bytes <= block_bytes);
        REQUIRE(at % std::gcd(state.row_bytes, 16) == 0);
        REQUIRE((addresses.empty() || at > addresses.back()));
        for (int byte = 0; byte < state.row_bytes; ++byte) addresses.push_back(at + byte);
      }
    }
  }
  CHECK(addresses.back() < std::ssize(parts) * block_bytes);

  std::vector<std::int64_t> described;
  for (const detail::state_run& run : pool.describe().state_runs) {
    for (std::int64_t byte = 0; byte < run.bytes; ++byte)
      described.push_back(run.part * block_bytes + run.offset + byte);
  }
  CHECK((described == addresses));
}

TEST_CASE("the sizing calls count states, index entries and summaries as a real cache takes them") {
  const model_shape model{
      .layer_specs = {{.query_heads = 4, .kv_heads = 2, .head_size = 128, .index = {128, 4, index_format::fp8}},
                      {.recurrent = {64, 1024}, .convolution = {16, 24}}}};
  const selective_reading reading{.share = GENERATE(1.0F, 0.25F)};
  const context_size size = size_of_context<kv<f16>>(model, 1000, {.reading = reading});
  CHECK(size.bytes == 1000 * 2 * 256 * 2);
  CHECK(size.index_bytes == 250 * (128 + 2));
  CHECK(size.state_bytes == 64 * 1024 + 16 * 24);
  CHECK((size.summary_bytes > 0) == reading.is_on());
  CHECK(size.summary_bytes < size.bytes * 7 / 100);

  for (const bool is_enough : {true, false}) {
    cache<kv<f16>> real({.model = model, .pool_bytes = size.pool_bytes - (is_enough ? 0 : 1), .reading = reading});
    const sequence_id id = real.admit({}).value().id;
    while (real.length(id) < 1000 && real.reserve(id, 1)) {
      real.prepare();
      real.commit(id, tokens{1});
    }
    CHECK((real.length(id) == 1000) == is_enough);
  }
}

TEST_CASE("states and index planes that are described wrongly are refused") {
  const auto make = [](const std::vector<layer_spec>& layers) {
    return cache<kv<f16>>({.model = {.layer_specs = layers}, .pool_bytes = 1 << 20});
  };
  const layer_spec plain{4, 2, 64};
  const layer_spec recurrent{.recurrent = {4, 16}};
  CHECK_THROWS_WITH(make({recurrent}), ContainsSubstring("not states alone"));
  CHECK_THROWS_WITH(make({plain, {.convolution = {4, 0}}}),
                    ContainsSubstring("convolution.rows (4) and row_bytes (0)"));
  CHECK_THROWS_WITH(make({plain, {.index = {-1}}}), ContainsSubstring("index.width (-1)"));
  CHECK_THROWS_WITH(make({plain, {.index = {8, 0}}}), ContainsSubstring("index.tokens (0)"));
  CHECK_THROWS_WITH(make({plain, recurrent, {.keys_from = 1}}), ContainsSubstring("layer 1, which has none"));
  CHECK_THROWS_WITH(make({plain, {4, 2, 64, 0, keep_all(), 0, {8}}}), ContainsSubstring("a layer_spec of its own"));
  CHECK_THROWS_WITH(make({plain, {.recurrent = {1 << 10, 1 << 10}}}), ContainsSubstring("too small"));
  CHECK_THROWS_WITH(cache<kv<f16>>({.model = {1, 4, 2, 64}, .pool_bytes = 1 << 20, .block_size = 8, .reading = {0.5F}}),
                    ContainsSubstring("block_size (8) of at least 16"));
  CHECK_THROWS_WITH(cache<kv<f16>>({.model = {1, 4, 2, 64}, .pool_bytes = 1 << 20, .reading = {0}}),
                    ContainsSubstring("reading.share"));
}

/// Has only what `cache_backend` asks for.
class plain_backend {
 public:
  static constexpr memory_space space = memory_space::host;
  static constexpr block_layout native_layout = block_layout::head_major;

  explicit plain_backend(const backend_shape& shape) : inner_(shape) {}
  [[nodiscard]] std::byte* pool() const { return inner_.pool(); }
  [[nodiscard]] const std::int32_t* table_words() const { return inner_.table_words(); }
  [[nodiscard]] const layer_place* places() const { return inner_.places(); }
  batch_view apply(const step_plan& plan) {
    const batch_view batch = inner_.apply(plan);
    return {batch.rows, batch.slots, batch.groups, batch.positions, batch.sink_positions};
  }

 private:
  cpu_backend inner_;
};

TEST_CASE("a back end is refused what it would drop") {
  using plain_cache = cache<kv<f16>, lru, plain_backend>;
  const layer_spec indexed{.query_heads = 4, .kv_heads = 2, .head_size = 64, .index = {8}};
  CHECK_THROWS_WITH(plain_cache({.model = {.layer_specs = {indexed, {.recurrent = {1, 4}}}}, .pool_bytes = 1 << 20}),
                    "a model with states needs a whole_plan_backend");
  CHECK_THROWS_WITH(plain_cache({.model = {1, 4, 2, 64}, .pool_bytes = 1 << 20, .reading = {0.5F}}),
                    "selective reading needs a summary_backend");

  plain_cache real({.model = {.layer_specs = {indexed}}, .pool_bytes = 1 << 20});
  CHECK(!real.pool().describe().summarize);
  const sequence_id id = real.admit(run_of(3)).value().id;
  REQUIRE(real.reserve_drafts(id, tokens{-1, -1}));
  CHECK_THROWS_WITH(real.prepare(), ContainsSubstring("a tree of drafts, which needs a whole_plan_backend"));
  CHECK(real.view().layer(0).find(id.index, 2).is_held());
  real.release(id);
  REQUIRE(real.admit(run_of(3), {.media = std::vector<media_range>{{0, 2, "image", true}}}));
  CHECK_THROWS_WITH(real.prepare(), ContainsSubstring("bidirectional media"));
}

}  // namespace
}  // namespace test
