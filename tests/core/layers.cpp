#include <kvcache/kvcache.hpp>

#include "support/checks.hpp"
#include "support/mixed_model.hpp"

namespace test {
namespace {

using namespace kvcache;

TEST_CASE("a keep rule knows the first query that is past a position") {
  const keep_rule rule =
      GENERATE(keep_rule(keep_window{1}), keep_window{7}, keep_chunk{1}, keep_chunk{12}, keep_newest_block());
  for (int end = 1; end < 60; ++end) {
    int query = 0;
    while (rule.first_needed(query) < end) ++query;
    REQUIRE(rule.first_query_past(end) == query);
  }
  CHECK(keep_rule().first_query_past(1) == INT32_MAX);
  CHECK(keep_rule(keep_window{2'000'000'000}).first_query_past(2'000'000'000) == INT32_MAX);
}

/// `special` is every `period`th layer, and the first if `leads`. The last `shared` layers read an earlier one's keys.
model_shape patterned(int layers, int period, const layer_spec& usual, const layer_spec& special, bool leads = false,
                      int shared = 0) {
  model_shape model;
  for (int index = 0; index < layers; ++index) {
    layer_spec layer = (index + 1) % period == 0 || (leads && index == 0) ? special : usual;
    if (index >= layers - shared) layer.keys_from = index - period;
    model.layer_specs.push_back(layer);
  }
  return model;
}

/// What the blocks of a context take beyond the bytes that its layers need of them, which this works out for itself.
double padding(const model_shape& model, int context) {
  cache<kv<f16>> real({.model = model, .pool_bytes = std::size_t{64} << 30U, .limits = {1, context, 0}});
  const sequence_id id = real.admit(tokens(static_cast<std::size_t>(context))).value().id;
  real.prepare();
  real.commit(id, tokens(static_cast<std::size_t>(context)));
  double needed = 0;
  for (int index = 0; const layer_spec& layer : model.layer_specs) {
    const int blocks = real.table(real.view().layer(index++).group).size(id.index);
    if (layer.keys_from < 0) needed += 2.0 * 16 * blocks * layer.kv_heads * (layer.head_size + layer.value_size);
  }
  return static_cast<double>(real.statistics().used_blocks * real.block_bytes()) / needed - 1;
}

TEST_CASE("published models whose layers differ lose under 5% to padding") {
  const model_shape gemma4 = patterned(30, 6, {8, 4, 256, 256, keep_window{512}}, {8, 4, 512, 512});
  const model_shape gemma4_shared = patterned(35, 5, {8, 1, 256, 256, keep_window{512}}, {8, 1, 512, 512}, false, 20);
  const model_shape llama4 = patterned(48, 4, {40, 8, 128, 128, keep_chunk{8192}}, {40, 8, 128, 128});
  for (const int context : {64, 1000, 20'000}) {
    for (const model_shape& model : {gemma4, gemma4_shared, llama4}) CHECK(padding(model, context) < 0.05);
  }
  // In these two, the layers with a window are twice as large as the full ones, which are odd in number.
  const model_shape mimo = patterned(48, 6, {64, 8, 192, 128, keep_window{129}}, {64, 4, 192, 128}, true);
  const model_shape inkling = patterned(66, 6, {64, 16, 128, 128, keep_window{512}}, {64, 8, 128, 128});
  for (const int context : {6000, 20'000}) {
    for (const model_shape& model : {mimo, inkling}) CHECK(padding(model, context) < 0.05);
  }
}

TEST_CASE("the sizing calls count each layer's own bytes, and none for a layer that shares") {
  // In f16, a token takes 512 bytes in a layer of 2 × 64, and 384 in one of 128 + 64.
  const context_size size = size_of_context<kv<f16>>(mixed_model, 1000);
  CHECK(size.bytes_per_token == 3 * 512 + 2 * 384);
  CHECK(size.bytes == 1000 * (512 + 384) + 24 * (512 + 384) + 40 * 512);
}

struct uncached_window : keep_window {
  static constexpr bool is_cached = false;
};

TEST_CASE("a model that is described wrongly is refused") {
  const auto make = [](const model_shape& model) { return cache<kv<f16>>({.model = model, .pool_bytes = 1 << 20}); };
  const layer_spec plain{4, 2, 64};
  CHECK_THROWS_WITH(make({.kv_heads = 2, .layer_specs = {plain}}), ContainsSubstring("leave its other fields unset"));
  CHECK_THROWS_WITH(make({.layer_specs = {plain, {4, 3, 64}}}), ContainsSubstring("multiple of kv_heads (3)"));
  CHECK_THROWS_WITH(make({.layer_specs = {plain, {}}}), ContainsSubstring("query_heads (0)"));
  CHECK_THROWS_WITH(make({.layer_specs = {plain, {4, 2, 64, 0, keep_all(), 1}}}),
                    ContainsSubstring("an earlier layer"));
  CHECK_THROWS_WITH(make({.layer_specs = {plain, {4, 1, 64, 0, keep_all(), 0}}}), ContainsSubstring("same kv_heads"));
  CHECK_THROWS_WITH(make({.layer_specs = {plain, {4, 2, 64, 0, keep_window{9}, 0}}}), ContainsSubstring("keep rule"));
  CHECK_THROWS_WITH(make({.layer_specs = {{4, 2, 64, 0, keep_newest_block()}}}), ContainsSubstring("rule is cached"));
  CHECK_THROWS_WITH(make({32, 2'000'000'000, 2'000'000'000, 2'000'000'000}),
                    ContainsSubstring("query_heads (2000000000)"));
  CHECK_THROWS_WITH(keep_rule(uncached_window{{64}}), ContainsSubstring("not cached, so its tokens (64) must be 1"));
  CHECK_THROWS_WITH(keep_rule(keep_chunk{0}), ContainsSubstring("a chunk (0) must be between 1 and"));
}

TEST_CASE("older names still work") {
  manager<> older({.model = {.layers = 1}, .blocks = 8, .prompts = {.least_tokens = 20}});
  CHECK(older.explain(run_of(19)).reason == miss_reason::too_short);
  CHECK(older.most_masses() == older.max_masses());
  CHECK(prompt_usage{3, 2, 1}.cached_tokens == 3);
  const auto [read, written, uncached] = prompt_usage{3, 2, 1};
  CHECK(std::array{read, written, uncached} == std::array<std::size_t, 3>{3, 2, 1});
  CHECK(backend_shape{.most_tokens = 5}.max_tokens == 5);
  CHECK(batch_row{.tokens = 2, .length = 9}.position(1) == 8);
}

}  // namespace
}  // namespace test
