// The code samples of docs/, which a test compares with this file.

#include <algorithm>
#include <cmath>
#include <filesystem>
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

TEST_CASE("the sample layers have the sizes of their models") {
  // Qwen 3.5: 32 heads of 128 × 128 floats, and the last 4 inputs of 8,192 channels in 16 bits.
  const kvcache::layer_spec linear{.recurrent = {.rows = 32, .row_bytes = 128 * 128 * 4},
                                   .convolution = {.rows = 4, .row_bytes = 8192 * 2}};
  const kvcache::layer_spec full{.query_heads = 16, .kv_heads = 4, .head_size = 256};
  kvcache::model_shape qwen;
  for (int layer = 0; layer < 32; ++layer) qwen.layer_specs.push_back(layer % 4 == 3 ? full : linear);
  const kvcache::context_size hybrid = kvcache::size_of_context<kvcache::kv<kvcache::f16>>(qwen, 16);
  CHECK(hybrid.state_bytes == 1584 * hybrid.bytes_per_token);

  // DeepSeek V3.2: latent attention, and an indexer's key for each token.
  const kvcache::layer_spec sparse{.query_heads = 128,
                                   .kv_heads = 1,
                                   .head_size = 576,
                                   .value_size = 512,
                                   .index = {.width = 128, .format = kvcache::index_format::fp8}};
  CHECK(kvcache::size_of_context<kvcache::latent<kvcache::bf16>>({.layer_specs = {sparse}}, 16).index_bytes / 16 ==
        130);
}

void verify_tree(kvcache::cache<kvcache::kv<kvcache::f16>>& cache, kvcache::sequence_id id) {
  kvcache::cpu_context cpu(1);
  const kvcache::token_id b = 'b';
  const kvcache::token_id d = 'd';
  const std::vector<std::int32_t> parents{-1, -1, 0, 1};  // a and b follow the last token, c follows a, and d follows b
  if (!cache.reserve_drafts(id, parents)) return;
  const kvcache::batch_view batch = cache.prepare();  // then run the model, whose logits agree with b and d
  cache.accept(cpu, id, std::vector{1, 3});
  cache.commit(id, std::vector{b, d});
  CHECK(batch.positions[3] == 1);
}

TEST_CASE("the sample tree leaves its path") {
  kvcache::cache<kvcache::kv<kvcache::f16>> cache({.model = model, .pool_bytes = 1 << 20});
  const kvcache::sequence_id id = cache.admit({}).value().id;
  verify_tree(cache, id);
  cache.release(id);
  CHECK(cache.probe(test::tokens{'b', 'd', 0}) == 2);
}

TEST_CASE("the sample decoder reads its encoder") {
  std::vector<kvcache::half> arena(std::size_t{1} << 20U, kvcache::half(2));
  kvcache::cache<kvcache::kv<kvcache::f16>> cache({.model = model, .memory = std::as_writable_bytes(std::span(arena))});
  kvcache::cpu_context cpu(1);
  const test::tokens frames(1500);
  const test::tokens prompt{1};
  const std::vector<float> queries(512);
  std::vector<float> output(512);

  const kvcache::media_range audio[] = {{.begin = 0, .end = 1500, .digest = "the clip's SHA-256"}};
  const auto encoder = cache.admit(frames, {.media = audio, .is_encoder = true}).value();  // frames are any 1,500 ids
  cache.prepare();  // then write each layer's cross-attention keys and values
  cache.commit(encoder.id, std::span(frames).subspan(encoder.cached_tokens));

  const auto decoder = cache.admit(prompt).value();
  cache.attach_encoder(decoder.id, encoder.id);
  const kvcache::batch_view batch = cache.prepare();
  kvcache::attend(cpu, cache.view().layer(0), batch.cross(), queries, output, {.is_causal = false});

  CHECK(std::abs(output[0] - 2) < 1e-5F);
  CHECK(cache.probe(frames, {.media = audio, .is_encoder = true}) == 1500);
}

TEST_CASE("the sample long context outgrows fast memory") {
  const std::string folder = std::filesystem::temp_directory_path().string();
  kvcache::cache<kvcache::kv<kvcache::f16>> cache({.model = model,
                                                   .pool_bytes = 4 << 20,
                                                   .reading = {.share = 0.25F, .min_tokens = 256},
                                                   .slow_memory = {.bytes = 16 << 20, .folder = folder}});
  CHECK(cache.fits(16'384));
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

TEST_CASE("the sample lists read only their runs") {
  kvcache::cache<kvcache::kv<kvcache::f16>> cache({.model = model, .pool_bytes = 1 << 20});
  REQUIRE(cache.admit(test::run_of(100)));
  kvcache::cpu_context cpu(1);
  const auto layer = cache.view().layer(0);
  std::vector<float> positions;
  for (int position = 0; position < 100; ++position)
    positions.insert(positions.end(), 128, static_cast<float>(position));
  kvcache::write(cpu, layer, cache.prepare(), positions, positions);
  const kvcache::batch_row last{.tokens = 1, .length = 100};
  const kvcache::batch_view batch{.rows = {&last, 1}};
  const std::vector<float> queries(512);
  std::vector<float> output(512);

  // One token. KV head 0 reads positions 0 to 15 and 48 to 63, and KV head 1 only 16 to 31.
  const std::vector<std::int32_t> runs{3, 0, 1, -1};
  kvcache::attend(cpu, layer, batch, queries, output,
                  {.chosen = {.indices = runs, .count = 2, .heads = 2, .run_tokens = 16}});

  CHECK(output.front() == 31.5F);
  CHECK(output.back() == 23.5F);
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

/// Stands for a run by its mean key, in f16.
struct mean_key {
  KVCACHE_HOST_DEVICE static int bytes(int key_size) { return 2 * key_size; }

  template <class Key>
  KVCACHE_HOST_DEVICE static void summarize(const Key& key, int key_size, std::byte* summary) {
    for (int channel = 0; channel < key_size; ++channel) {
      float sum = 0;
      for (int token = 0; token < kvcache::summary_tokens; ++token) sum += key(token, channel);
      reinterpret_cast<kvcache::half*>(summary)[channel] = kvcache::half(sum / kvcache::summary_tokens);
    }
  }

  KVCACHE_HOST_DEVICE static float score(const float* query, int key_size, const std::byte* summary) {
    float logit = 0;
    for (int channel = 0; channel < key_size; ++channel)
      logit += query[channel] * static_cast<float>(reinterpret_cast<const kvcache::half*>(summary)[channel]);
    return logit;
  }
};
using my_storage = kvcache::with_summary<kvcache::kv<int16>, mean_key>;

TEST_CASE("the sample summary decides which runs are read") {
  kvcache::cache<my_storage, my_eviction> cache(
      {.model = model, .pool_bytes = 1 << 20, .reading = {.share = 0.25F, .min_tokens = 1}});
  REQUIRE(cache.admit(test::run_of(384)));
  kvcache::cpu_context cpu(1);
  // A quarter is run 0, the last four and one more. Run 5 has the best key, but run 9 + KV head has the best mean.
  std::vector<float> keys(std::size_t{384} * 128);
  std::vector<float> values(keys.size());
  for (std::size_t token = 0; token < 384; ++token) {
    for (std::size_t head = 0; head < 2; ++head) {
      keys[token * 128 + head * 64] = token == 80 ? 8.0F : static_cast<float>(token / 16 == 9 + head);
      values[token * 128 + head * 64 + token / 16] = 1;
    }
  }
  kvcache::write(cpu, cache.view().layer(0), cache.prepare(), keys, values);
  const kvcache::batch_row last{.tokens = 1, .length = 384, .selective_from = 0};
  const std::vector<float> queries(512, 8);
  std::vector<float> output(512);
  kvcache::attend(cpu, cache.view().layer(0), {.rows = {&last, 1}}, queries, output);

  for (std::size_t run = 1; run < 20; ++run) {
    CHECK((output[run] > 0) == (run == 9));
    CHECK((output[448 + run] > 0) == (run == 10));
  }
}

TEST_CASE("the sample policies conform, and the kernels read the sample format") {
  kvcache::conformance::check_eviction<my_eviction>();
  kvcache::conformance::check_format<int16>(2e-5F);  // the largest error, for values from -1 to 1

  kvcache::cache<my_storage, my_eviction> cache({.model = model, .pool_bytes = 1 << 20});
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
