// The code samples of docs/, which a test compares with this file.

#include <algorithm>
#include <cmath>
#include <kvcache/conformance.hpp>
#include <kvcache/interop/ggml.hpp>
#include <kvcache/kvcache.hpp>

#include "support/checks.hpp"

namespace {

const kvcache::model_shape model{.layers = 2, .query_heads = 8, .kv_heads = 2, .head_size = 64};

TEST_CASE("the sample shapes make caches") {
  // Five layers with a window of 1,024 tokens, then a full one, and so on.
  const kvcache::model_shape gemma{
      .layers = 62, .query_heads = 32, .kv_heads = 16, .head_size = 128, .windows = {1024, 1024, 1024, 1024, 1024, 0}};
  kvcache::cache<kvcache::kv<kvcache::int8, kvcache::f16>> mixed({.model = gemma, .pool_bytes = 1 << 30});

  // Latent attention: 512 latent and 64 rotary channels, stored once for all heads.
  const kvcache::model_shape deepseek{
      .layers = 61, .query_heads = 128, .kv_heads = 1, .head_size = 576, .value_size = 512};
  kvcache::cache<kvcache::latent<kvcache::bf16>> mla({.model = deepseek, .pool_bytes = 1 << 30});

  CHECK(mixed.groups().size() == 26);
  CHECK(mla.view().layer(0).second.width == 64);
}

TEST_CASE("the sample manager plans a step") {
  const test::tokens prompt = test::run_of(20);
  kvcache::manager<> manager({.model = {.layers = 32}, .blocks = 4096});
  const auto request = manager.admit(prompt);
  const kvcache::step_plan& plan = manager.prepare();  // make plan.copies, then write to plan.slots
  const auto table = manager.table();                  // table.entry(request->id.index, i).block

  CHECK(plan.slots.size() == 20);
  CHECK(table.size(request.value().id.index) == 2);
}

void read_in_turn(kvcache::manager<>& cache, const std::vector<test::tokens>& prompts) {
  std::vector<kvcache::sequence_id> ids;
  ids.reserve(prompts.size());
  for (const auto& prompt : prompts) ids.push_back(cache.admit(prompt, {.chunk = 256, .is_deferred = true}).value().id);

  for (std::size_t turn = 0; turn < ids.size(); ++turn) {
    const std::span<const kvcache::token_id> prompt = prompts[turn];
    while (cache.catch_up(ids[turn], prompt) < prompt.size()) {
      const auto rest = prompt.subspan(cache.length(ids[turn]));
      const auto chunk = rest.first(std::min<std::size_t>(rest.size(), 256));
      if (!cache.reserve(ids[turn], chunk.size())) return;
      cache.prepare();  // and run the model
      cache.commit(ids[turn], chunk);
    }
  }
}

TEST_CASE("the sample scheduler computes a common prefix once") {
  kvcache::manager<> manager({.model = {.layers = 32}, .blocks = 4096});
  read_in_turn(manager, {test::run_of(1000), test::run_of(1100), test::run_of(1200)});
  CHECK(manager.statistics().cached_tokens == 992 + 1088);
}

TEST_CASE("the sample cache borrows memory") {
  std::vector<float> arena(1 << 16);
  kvcache::cache<kvcache::kv<kvcache::f16>> cache({.model = model,
                                                   .memory = std::as_writable_bytes(std::span(arena)),
                                                   .layout = kvcache::block_layout::head_major});
  CHECK(static_cast<void*>(cache.view().layer(0).first.codes) == arena.data());
}

/// Keeps what attention uses, but lets old blocks go more easily.
struct fading {
  static double worth(const kvcache::held_block& block) noexcept { return block.mass / std::sqrt(block.age); }
};
using my_budget = kvcache::budget<fading, kvcache::lfu>;  // lfu reclaims idle blocks

TEST_CASE("the sample budget holds a sequence, and reports its attention") {
  const test::tokens prompt = test::run_of(1000);
  using policy = kvcache::budget<kvcache::attention_weighted>;
  kvcache::cache<kvcache::kv<kvcache::f16>, policy> cache({.model = model, .pool_bytes = 4 << 20},
                                                          policy({.tokens = 1024, .sinks = 4, .context = 8192}));
  const auto request = cache.admit(prompt, {.budget = 512});  // this sequence keeps less

  CHECK(cache.prepare().block_mass.size() == std::int64_t{16} * 63 * 2);
  cache.commit(request.value().id, prompt);
  CHECK(cache.statistics().used_blocks == 64);
  CHECK_NOTHROW(kvcache::conformance::check_eviction<my_budget>());
}

TEST_CASE("the sample asks for attention mass without a budget") {
  kvcache::cache<kvcache::kv<kvcache::f16>> cache({.model = model, .pool_bytes = 4 << 20});
  kvcache::cpu_context cpu(1);
  REQUIRE(cache.admit(test::run_of(40)));
  kvcache::batch_view batch = cache.prepare();
  const std::vector<float> queries(std::size_t{40} * 8 * 64);
  std::vector<float> output(queries.size());
  kvcache::write(cpu, cache.view().layer(0), batch, queries, queries);

  std::vector<kvcache::batch_row> rows = cache.plan().rows;
  std::vector<float> mass(3);
  rows[0].mass = {.first = 0, .tokens = 1, .entries = 3};  // the last token, over three blocks
  batch.rows = rows;
  batch.block_mass = mass;
  kvcache::attend(cpu, cache.view().layer(0), batch, queries, output);

  CHECK(std::abs(mass[2] - 0.2F) < 1e-6F);
  rows[0].mass.entries = 4;
  CHECK_THROWS_WITH(kvcache::attend(cpu, cache.view().layer(0), batch, queries, output),
                    test::ContainsSubstring("does not fit its 40 tokens and a block_mass of 3"));
}

TEST_CASE("the sample request is cached, explained and counted") {
  using namespace std::chrono_literals;
  const test::tokens prompt = test::run_of(2000);
  kvcache::cache<kvcache::kv<kvcache::f16>, kvcache::adaptive> cache(
      {.model = model, .pool_bytes = 4 << 20, .prompts = {.events = 4096, .min_tokens = 1024}});

  const kvcache::media_range image[] = {{.begin = 20, .end = 596, .digest = "the image's SHA-256"}};
  const kvcache::request_options options{.salt = "tenant 7", .media = image, .time_to_live = 5min};
  const kvcache::cache_miss miss = cache.explain(prompt, options);  // a reason and a position
  const kvcache::admission request = cache.admit(prompt, options).value();

  cache.prepare();
  cache.commit(request.id, prompt);
  CHECK(miss.reason == kvcache::miss_reason::unseen);
  CHECK(cache.release(request.id).written_tokens == 2000);
}

// Llama 3 70B: 41.9 GB for 128,000 tokens, and ten such sequences in 120 GB with int4.
constexpr kvcache::model_shape llama() { return {.layers = 80, .query_heads = 64, .kv_heads = 8, .head_size = 128}; }
static_assert(kvcache::size_of_context<kvcache::kv<kvcache::f16>>(llama(), 128'000).bytes == 41'943'040'000);
static_assert(kvcache::sequences_that_fit<kvcache::kv<kvcache::int4>>(llama(), 128'000, 120'000'000'000) == 10);

struct my_pool {
  static int threads() { return 8; }
  static void parallel_for(int count, kvcache::task_ref task) {
    for (int index = 0; index < count; ++index) task(index);  // on any threads, in any order
  }
};

TEST_CASE("the sample view attends over an engine's tensors, on an engine's threads") {
  my_pool pool;
  kvcache::cpu_context cpu(pool);
  std::vector<kvcache::half> keys(std::size_t{100} * 2048, kvcache::half(1));
  std::vector<kvcache::half> values(keys.size(), kvcache::half(2));
  const std::vector<float> queries(512, 1);
  std::vector<float> output(512);

  // Keys and values are each [100 blocks][16 tokens][2 heads][64 channels].
  const kvcache::plane_strides strides{.block = 2048, .head = 64, .token = 128};
  const std::vector<std::int32_t> block_table{7, 42, 3};
  const kvcache::layer_view<kvcache::kv<kvcache::f16>, kvcache::dense_table_view> layer{
      .first = {.codes = keys.data(), .width = 64, .strides = strides},
      .second = {.codes = values.data(), .width = 64, .strides = strides},
      .table = {.blocks = block_table, .row_size = 3, .block_size = 16},
      .blocks = 100,
      .block_size = 16,
      .query_heads = 8,
      .kv_heads = 2};
  const std::vector<kvcache::batch_row> rows{{.table_row = 0, .first_token = 0, .tokens = 1, .length = 40}};
  kvcache::attend(cpu, layer, {.rows = rows}, queries, output);

  CHECK(output == std::vector<float>(512, 2));

  std::fill_n(values.begin() + std::ptrdiff_t{7} * 2048, 8 * 128, kvcache::half(NAN));
  std::vector<float> mask(40, 0);  // one token, and the row's 40 keys
  std::fill_n(mask.begin(), 8, -INFINITY);
  kvcache::attend(cpu, layer, {.rows = rows}, queries, output, {.mask = {.values = mask, .keys = 40}});

  CHECK(output == std::vector<float>(512, 2));
}

TEST_CASE("the sample table of cells finds each position") {
  std::vector<std::byte> keys(std::size_t{100} * 136);
  std::vector<kvcache::half> values(std::size_t{100} * 128);
  for (std::size_t index = 0; index < values.size(); ++index)
    values[index] = kvcache::half(std::floor(static_cast<float>(index) / 128));

  // Keys are [100 cells][2 heads][64 channels] in q8_0, whose 32 channels take 34 bytes. Values are f16.
  const std::vector<std::int32_t> cells{17, 18, 19, 4, 60, -1};  // −1 is padding
  const kvcache::layer_view<kvcache::kv<kvcache::q8_0, kvcache::f16>, kvcache::cell_table_view> layer{
      .first = {.codes = keys.data(), .width = 64, .strides = {.block = 136, .head = 68, .token = 136}},
      .second = {.codes = values.data(), .width = 64, .strides = {.block = 128, .head = 64, .token = 128}},
      .table = {.cells = cells, .row_size = 6},
      .blocks = 100,
      .block_size = 1,
      .query_heads = 8,
      .kv_heads = 2};

  CHECK(layer.value(layer.find(0, 4), 1, 63) == 60);
  CHECK_FALSE(layer.find(0, 5).is_held());
}

TEST_CASE("the sample stream fits a small pool") {
  using streaming = kvcache::sink_window<>;
  kvcache::cache<kvcache::kv<kvcache::f16>, streaming> cache({.model = model, .pool_bytes = 4 << 20},
                                                             streaming({.sinks = 4, .window = 1020}));
  CHECK(cache.fits(1'000'000, 256));
}

/// Blocks that were never hit go first, oldest first.
struct unproven_first {
  bool operator()(const kvcache::block_history& a, const kvcache::block_history& b) const noexcept {
    return std::pair(a.hits > 0, a.used_at) < std::pair(b.hits > 0, b.used_at);
  }
};
using my_eviction = kvcache::ranked<unproven_first>;

struct int16 {
  using code = std::int16_t;
  static constexpr float largest_code = 32767;
  KVCACHE_HOST_DEVICE static code encode(float value) noexcept { return static_cast<code>(rintf(value)); }
};

TEST_CASE("the sample policies conform, and the kernels read the sample format") {
  kvcache::conformance::check_eviction<my_eviction>();
  kvcache::conformance::check_format<int16>(2e-5F);  // the largest error, for values from -1 to 1

  kvcache::cache<kvcache::kv<int16>, my_eviction> cache({.model = model, .pool_bytes = 1 << 20});
  REQUIRE(cache.admit(test::run_of(1)));
  kvcache::cpu_context cpu;
  const std::vector<float> values(512, 32767);
  std::vector<float> output(512);
  const kvcache::batch_view batch = cache.prepare();
  kvcache::write(cpu, cache.view().layer(0), batch, values, values);
  kvcache::attend(cpu, cache.view().layer(0), batch, values, output);
  CHECK(output == values);
}

}  // namespace
