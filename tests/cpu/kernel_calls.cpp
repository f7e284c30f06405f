#include <algorithm>
#include <cmath>
#include <kvcache/kvcache.hpp>

#include "support/allocations.hpp"
#include "support/checks.hpp"
#include "support/reference.hpp"
#include "support/sparse_memory.hpp"

namespace test {
namespace {

using cache_type = kvcache::cache<kvcache::kv<kvcache::f16>>;
const kvcache::model_shape model{.layers = 1, .query_heads = 2, .kv_heads = 1, .head_size = 16};

/// A batch of three tokens, written and ready to attend.
struct prepared {
  cache_type cache{{.model = model, .pool_bytes = 1 << 20}};
  kvcache::cpu_context cpu{2};
  kvcache::sequence_id id = cache.admit(run_of(3)).value().id;
  kvcache::batch_view batch = cache.prepare();
  cache_type::view_type::layer_type layer = cache.view().layer(0);
  std::vector<float> keys = noise(48, 1);
  std::vector<float> queries = noise(96, 2);
  std::vector<float> output = std::vector<float>(96, 7);

  prepared() { kvcache::write(cpu, layer, batch, keys, keys); }
};

/// An engine's pool that runs everything on the caller, backwards.
struct backwards_pool {
  int largest_count = 0;

  static int threads() { return 4; }
  void parallel_for(int count, kvcache::task_ref task) {
    largest_count = std::max(largest_count, count);
    while (count > 0) task(--count);
  }
};

TEST_CASE_METHOD(prepared, "one long sequence with one head gives work to every thread of the engine's pool") {
  cache.commit(id, run_of(3));
  REQUIRE(cache.reserve(id, 4000));
  const std::vector<float> many = noise(std::size_t{4000} * 16, 3);
  kvcache::write(cpu, layer, cache.prepare(), many, many);
  REQUIRE(cache.reserve(id, 1));
  batch = cache.prepare();
  kvcache::write(cpu, layer, batch, keys, keys);

  backwards_pool pool;
  kvcache::cpu_context borrowed(pool);
  std::vector<float> expected = output;
  kvcache::attend(cpu, layer, batch, queries, expected);
  kvcache::attend(borrowed, layer, batch, queries, output);
  CHECK(pool.largest_count == 4);
  CHECK(output == expected);
}

TEST_CASE_METHOD(prepared, "tensors may be strided, and outputs narrow") {
  kvcache::attend(cpu, layer, batch, queries, output);
  std::vector<float> head_major(96);
  std::vector<kvcache::half> narrow(200, kvcache::half(0));
  for (std::size_t i = 0; i < 96; ++i) head_major[i / 16 % 2 * 48 + i / 32 * 16 + i % 16] = queries[i];
  kvcache::attend(cpu, layer, batch, {head_major, {.token = 16, .head = 48}}, {narrow, {.token = 50}});
  for (std::size_t i = 0; i < 96; ++i) CHECK(narrow[i / 32 * 50 + i % 32].bits == kvcache::half(output[i]).bits);
}

TEST_CASE_METHOD(prepared, "a bad kernel call names its cause and writes nothing") {
  const std::vector<float> few(47);
  std::vector<float> five(5);
  CHECK_THROWS_WITH(kvcache::attend(cpu, layer, batch, few, output),
                    "queries has 47 elements, too few for 3 tokens of 2 heads of 16");
  CHECK_THROWS_WITH(kvcache::attend(cpu, layer, batch, queries, five), ContainsSubstring("output has 5"));
  CHECK_THROWS_WITH(kvcache::attend(cpu, layer, batch, queries, output, {.soft_cap = -1}),
                    ContainsSubstring("soft_cap"));
  CHECK_THROWS_WITH(kvcache::attend(cpu, layer, batch, queries, output, {.sink_logits = five}),
                    ContainsSubstring("sink_logits has 5"));
  CHECK_THROWS_WITH(kvcache::attend(cpu, layer, batch, queries, output, {.log_sum_exp = five}),
                    ContainsSubstring("log_sum_exp has 5"));
  CHECK_THROWS_WITH(kvcache::write(cpu, layer, batch, keys, few), ContainsSubstring("the value tensor has 47"));
  CHECK_THROWS_WITH(kvcache::gather(cpu, layer, id.index, {0, 17}, output, output), ContainsSubstring("holds only 16"));
  CHECK_THROWS_WITH(cache.view().layer(1), "layer (1) must be between 0 and 0");

  const std::vector<std::int64_t> slots{0, std::int64_t{1} << 40};
  CHECK_THROWS_WITH(kvcache::write(cpu, layer, {.slots = slots}, keys, keys),
                    ContainsSubstring("a slot (1099511627776)"));
  const std::vector<kvcache::batch_row> streaming{{.tokens = 1, .length = 3, .retention = {.sinks = 1, .window = 1}}};
  CHECK_THROWS_WITH(kvcache::attend(cpu, layer, {.rows = streaming}, queries, output),
                    ContainsSubstring("needs sink_queries"));
  const std::vector<kvcache::batch_row> drafted{{.tokens = 3, .length = 3, .tree = {.count = 2}}};
  CHECK_THROWS_WITH(kvcache::attend(cpu, layer, {.rows = drafted}, queries, output),
                    ContainsSubstring("(2 drafts, from 0) does not fit its 3 tokens, the batch's 0 ancestors"));
  const std::vector<std::int32_t> list(3);
  const std::vector<kvcache::batch_row> watched{{.tokens = 3, .length = 3, .mass = {.tokens = 1, .entries = 1}}};
  CHECK_THROWS_WITH(
      kvcache::attend(cpu, layer, {.rows = watched, .block_mass = five}, queries, output, {.chosen = {list, 1}}),
      ContainsSubstring("cannot report block_mass"));
  CHECK_THROWS_WITH(
      kvcache::attend(cpu, layer, {.rows = batch.rows, .block_reads = five}, queries, output, {.chosen = {list, 1}}),
      ContainsSubstring("block_reads has 5 elements"));
  layer.space = kvcache::memory_space::device;
  CHECK_THROWS_WITH(kvcache::attend(cpu, layer, batch, queries, output), ContainsSubstring("device memory"));
  CHECK(std::count(output.begin(), output.end(), 7.0F) == 96);
}

TEST_CASE_METHOD(prepared, "a key that a list repeats is read once, and its block's reads are counted") {
  cache.commit(id, run_of(3));
  REQUIRE(cache.reserve(id, 4000));
  const std::vector<float> many = noise(std::size_t{4000} * 16, 3);
  kvcache::write(cpu, layer, cache.prepare(), many, many);
  const std::vector<kvcache::batch_row> rows{{.table_row = id.index, .tokens = 1, .length = 3998}};
  std::vector<float> reads(static_cast<std::size_t>(layer.blocks));
  const auto attend_to = [&](const std::vector<std::int32_t>& runs) {
    kvcache::attend(cpu, layer, {.rows = rows, .block_reads = reads}, queries, output,
                    {.chosen = {.indices = runs, .count = static_cast<int>(runs.size()), .run_tokens = 12}});
    return output;
  };
  const std::vector<float> repeated = attend_to({333, 1, 333, 1, 1});

  std::vector<float> expected(reads.size());
  for (const auto& [position, count] : {std::pair(12, 4.0F), std::pair(16, 8.0F), std::pair(3996, 2.0F)})
    expected[static_cast<std::size_t>(layer.find(id.index, position).block)] = count;
  CHECK(reads == expected);
  CHECK(repeated == attend_to({1, 333}));

  layer.blocks = 1;
  CHECK_THROWS_WITH(attend_to({1, 333}), ContainsSubstring("but the layer has 1 blocks"));
}

TEST_CASE_METHOD(prepared, "an index that is negative, in the future or past the row's end names no key") {
  const int run_tokens = GENERATE(1, 2, kvcache::detail::longest_sequence);
  const auto attend_to = [&](const std::vector<std::int32_t>& lists) {
    kvcache::attend(cpu, layer, batch, queries, output, {.chosen = {lists, 3, 1, run_tokens}});
    return output;
  };
  const std::vector<float> plain = attend_to({0, -1, -1, -1, -1, -1, 0, -1, -1});
  CHECK(attend_to({2, 1, 0, INT32_MAX, INT32_MIN, 2, 3, 0, -2}) == plain);
  CHECK(std::count(plain.begin(), plain.end(), 0.0F) == 32);
  CHECK(std::count(plain.begin() + 32, plain.begin() + 64, 0.0F) == 32);
}

TEST_CASE_METHOD(prepared, "a cache can be moved, and its view stays valid") {
  kvcache::attend(cpu, layer, batch, queries, output);
  const auto view = cache.view();
  cache_type moved = std::move(cache);
  std::vector<float> again(96);
  kvcache::attend(cpu, view.layer(0), batch, queries, again);
  CHECK(again == output);
  moved.commit(id, run_of(3));
  CHECK(moved.length(id) == 3);
}

TEMPLATE_TEST_CASE("a steady decode step allocates nothing", "", kvcache::sink_window<>, kvcache::budget<>) {
  kvcache::cache<kvcache::kv<kvcache::f16>, TestType> cache({.model = model, .pool_bytes = 1 << 17});
  kvcache::cpu_context cpu(2);
  const std::vector<float> values = noise(32, 1);
  std::vector<float> output(32);
  const auto id = cache.admit({}).value().id;
  const auto decode = [&](int steps) {
    for (int token = 0; token < steps && cache.reserve(id, 1); ++token) {
      const auto batch = cache.prepare();
      kvcache::write(cpu, cache.view().layer(0), batch, values, values);
      kvcache::attend(cpu, cache.view().layer(0), batch, values, output, {.sink_queries = values});
      cache.commit(id, {&token, 1});
    }
  };
  decode(1200);
  const std::size_t before = allocations();
  decode(1000);
  const std::size_t after = allocations();
  CHECK(after == before);
  CHECK(cache.length(id) == 2200);
}

TEST_CASE("a steady step that reads selectively allocates nothing") {
  cache_type cache({.model = model, .pool_bytes = 1 << 18, .reading = {.share = 0.25F}});
  kvcache::cpu_context cpu(2);
  const std::vector<float> values = noise(32, 1);
  std::vector<float> output(32);
  const auto id = cache.admit({}).value().id;
  std::size_t before = 0;
  for (int token = 0; token < 1500 && cache.reserve(id, 1); ++token) {
    if (token == 1200) before = allocations();
    const auto batch = cache.prepare();
    kvcache::write(cpu, cache.view().layer(0), batch, values, values);
    kvcache::attend(cpu, cache.view().layer(0), batch, values, output);
    cache.commit(id, {&token, 1});
  }
  const std::size_t after = allocations();
  CHECK(after == before);
  CHECK(cache.length(id) == 1500);
}

TEST_CASE("blocks past 2^31 and 2^32 elements hold the right data") {
  constexpr std::int64_t block_elements = 16'384;
  constexpr int blocks = 262'145;
  const sparse_memory memory(std::size_t{blocks} * block_elements * sizeof(kvcache::half));
  auto* codes = static_cast<kvcache::half*>(memory.data());
  const std::vector<std::int32_t> table{0, 131'072, 262'144};
  const kvcache::plane_strides strides{.block = block_elements, .token = 16};
  const kvcache::layer_view<kvcache::kv<kvcache::f16>, kvcache::dense_table_view> layer{
      .first = {.codes = codes, .width = 16, .strides = strides},
      .second = {.codes = codes + block_elements / 2, .width = 16, .strides = strides},
      .table = {.blocks = table, .row_size = 1, .block_size = 4},
      .blocks = blocks,
      .block_size = 4,
      .query_heads = 1,
      .kv_heads = 1};
  const std::vector<std::int64_t> slots{0, std::int64_t{131'072} * 4, std::int64_t{262'144} * 4};
  const std::vector<kvcache::batch_row> rows{{0, 0, 1, 1}, {1, 1, 1, 1}, {2, 2, 1, 1}};

  kvcache::cpu_context cpu(1);
  const std::vector<float> values = as_stored(noise(48, 1), number::f16);
  std::vector<float> output(48);
  kvcache::write(cpu, layer, {.slots = slots}, values, values);
  kvcache::attend(cpu, layer, {.rows = rows}, values, output);
  CHECK(output == values);
  CHECK(static_cast<float>(codes[std::int64_t{1} << 32]) == values[32]);
}

}  // namespace
}  // namespace test
