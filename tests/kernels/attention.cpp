#include <kvcache/core/rope.hpp>

#include "support/session.hpp"

namespace test {
namespace {

const kvcache::model_shape grouped{.layers = 1, .query_heads = 4, .kv_heads = 2, .head_size = 64};

/// Prefill chunks and decode steps in one batch, with sequences joining and leaving.
void run_mixed_steps(session& run, int prompt = 70) {
  const auto first = run.admit(run_of(prompt)).id;
  run.step();
  run.append(first, {1});
  const auto second = run.admit(run_of(5, 1000)).id;
  run.step();
  run.append(second, run_of(2));
  run.append(first, {2});
  run.step();
  run.cache().release(first);
  run.append(second, {3});
  run.admit(joined(run_of(prompt - 3), {7, 8}));
  run.step();
}

TEST_CASE("attention equals the reference in every format") {
  session run({.model = grouped, .storage = GENERATE(from_range(all_storage))}, GENERATE(from_range(variants())));
  run_mixed_steps(run);
}

TEST_CASE("attention equals the reference at any head ratio and size") {
  const auto [query_heads, kv_heads, head_size, value_size] = GENERATE(table<int, int, int, int>({{28, 4, 72, 0},
                                                                                                  {40, 8, 80, 0},
                                                                                                  {71, 1, 64, 0},
                                                                                                  {3, 3, 96, 0},
                                                                                                  {6, 2, 100, 0},
                                                                                                  {2, 1, 256, 0},
                                                                                                  {8, 2, 128, 0},
                                                                                                  {2, 2, 1, 0},
                                                                                                  {2, 1, 192, 128}}));
  CAPTURE(query_heads, kv_heads, head_size);
  session run({.model = {.layers = 1,
                         .query_heads = query_heads,
                         .kv_heads = kv_heads,
                         .head_size = head_size,
                         .value_size = value_size},
               .storage = all_storage[GENERATE(1U, 4U)],
               .block_size = 16},
              GENERATE(from_range(variants())));
  run_mixed_steps(run, 19);
}

TEST_CASE("quantized formats equal the reference at wide and odd head sizes") {
  const int head_size = GENERATE(7, 128, 256);
  session run({.model = {.layers = 1, .query_heads = 2, .kv_heads = 1, .head_size = head_size},
               .storage = all_storage[GENERATE(3U, 5U, 6U)]},
              variants().back());
  run_mixed_steps(run);
}

TEST_CASE("attention equals the reference in every layout and block size") {
  using enum kvcache::block_layout;
  const auto [layout, block_size] = GENERATE(table<kvcache::block_layout, int>({{native, 1},
                                                                                {native, 4},
                                                                                {native, 128},
                                                                                {token_major, 16},
                                                                                {head_major, 32},
                                                                                {transposed_keys, 16},
                                                                                {joined_rows, 32}}));
  CAPTURE(layout, block_size);
  session run({.model = {.layers = 2, .query_heads = 2, .kv_heads = 2, .head_size = 64},
               .storage = all_storage[GENERATE(3U, 5U)],
               .blocks = 100,
               .block_size = block_size,
               .layout = layout},
              GENERATE(from_range(variants())));
  run_mixed_steps(run);
}

TEST_CASE("latent attention equals the reference") {
  const auto [heads, latent, rotary] = GENERATE(table<int, int, int>({{16, 512, 64}, {3, 40, 10}, {4, 64, 32}}));
  session run(
      {.model = {.layers = 1, .query_heads = heads, .kv_heads = 1, .head_size = latent + rotary, .value_size = latent},
       .storage = latent_storage},
      GENERATE(from_range(variants())));
  run.options.scale = 0.07F;
  run_mixed_steps(run, 21);
}

TEST_CASE("a soft cap, sink logits and a scale equal the reference") {
  session run({.model = grouped}, GENERATE(from_range(variants())));
  run.options.scale = GENERATE(0.0F, 1.0F);
  run.options.soft_cap = GENERATE(2.0F, 50.0F);
  run.options.sink_logits = {-30, 0.5F, 4, 25};
  run_mixed_steps(run, 20);
}

TEST_CASE("long and short sequences are split and merged rightly") {
  session run({.model = grouped, .storage = all_storage[GENERATE(1U, 3U)], .blocks = 200, .threads = 5},
              GENERATE(from_range(variants())));
  const std::vector ids{run.admit(run_of(2100)).id, run.admit(run_of(3, 5000)).id, run.admit(run_of(511, 6000)).id};
  run.fill();
  for (const int count : {1, 9, 20}) {
    for (const auto id : ids) run.append(id, run_of(count));
    run.step();
  }
}

TEST_CASE("a long prompt with many heads equals the reference") {
  session run({.model = {.layers = 1, .query_heads = 48, .kv_heads = 1, .head_size = 2}}, variants().front());
  run.admit(run_of(140));
  run.step();
}

TEST_CASE("int8 values keep their precision, however small or uneven their scales") {
  const variant way = GENERATE(from_range(variants()));
  const float size = GENERATE(1e-4F, 1.0F);
  constexpr int length = 100;
  constexpr std::size_t width = 64;
  const auto cache = make_cache({.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = width},
                                 .storage = all_storage[3],
                                 .block_size = 128},
                                way);
  std::vector<float> keys = noise(length * width, 1);
  std::vector<float> values = noise(length * width, 2);
  const std::vector<float> query(width, 1);
  for (float& value : values) value *= size;
  for (std::size_t i = 70 * width; i < 71 * width; ++i) {  // a huge value that gets almost no attention
    keys[i] = -4;
    values[i] *= 1e4F;
  }
  const planes written{as_stored(keys, way.inputs), as_stored(values, way.inputs)};

  REQUIRE(cache->admit(run_of(length), {}));
  cache->prepare();
  cache->write(0, written);
  const std::vector<float> output = cache->attend(0, {.queries = std::vector<float>(length * width, 1)}).output;
  reference_softmax softmax;
  std::vector<std::vector<float>> stored;
  for (std::size_t at = 0; at < length * width; at += width) {
    softmax.add(query, as_stored(std::span(written.first).subspan(at, width), number::f16),
                stored.emplace_back(as_stored(std::span(written.second).subspan(at, width), number::int8)));
  }
  std::vector<double> expected;
  softmax.finish(expected);
  CHECK(error_of(std::span(output).last(width), expected) < way.tolerance(all_storage[3]));
}

TEST_CASE("a window gives the same result token by token and as one chunk") {
  kvcache::model_shape model = grouped;
  model.windows = {4};
  session run({.model = model, .block_size = GENERATE(4, 16)}, GENERATE(from_range(variants())));
  REQUIRE(seen_by(4, 4) == std::vector{1, 2, 3, 4});
  const auto id = run.admit({}).id;
  for (int token = 0; token < 6; ++token) {
    run.append(id, {token});
    run.step();
  }
  run.admit(run_of(6, 100));
  run.step();
}

TEST_CASE("window and full layers share a pool, and a reused prefix serves both") {
  kvcache::model_shape model = grouped;
  model.layers = 3;
  model.windows = {20, 20, 0};
  session run({.model = model}, GENERATE(from_range(variants())));
  run_mixed_steps(run);
  CHECK(run.cache().statistics().cached_tokens == 67);
}

TEST_CASE("sinks and a window equal the reference, beside a model's own windows") {
  kvcache::model_shape model = grouped;
  model.layers = 3;
  model.windows = {0, 10, 22};
  session run({.model = model,
               .storage = all_storage[3],
               .block_size = GENERATE(4, 16),
               .retention = {.sinks = 5, .window = 20}},
              GENERATE(from_range(variants())));
  run_mixed_steps(run, 60);
}

TEST_CASE("rotating the query equals renumbering the kept tokens") {
  const variant way = GENERATE(from_range(variants()));
  constexpr int width = 64;
  const kvcache::rope rope(width);
  const auto raw = [&](int token, int tensor) { return noise(width, mix(static_cast<std::uint64_t>(token), tensor)); };
  const auto rotated = [&](int token, int tensor, int position) {
    std::vector<float> head = raw(token, tensor);
    rope.apply(head, width, position);
    return head;
  };

  const auto cache = make_cache({.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = width},
                                 .storage = all_storage[0],
                                 .blocks = 4,
                                 .block_size = 4,
                                 .retention = {.sinks = 2, .window = 4}},
                                way);
  const auto id = cache->admit({}, {}).value().id;
  attend_result last;
  for (int token = 0; token < 10; ++token) {
    REQUIRE(cache->reserve(id, 1));
    const kvcache::step_plan& plan = cache->prepare();
    cache->write(0, {rotated(token, 0, plan.positions[0]), raw(token, 1)});
    last = cache->attend(0, {.queries = rotated(token, 2, plan.positions[0]),
                             .sink_queries = rotated(token, 2, plan.sink_positions[0])});
    cache->commit(id, {&token, 1});
  }

  reference_softmax fresh;
  std::vector<std::vector<float>> values;
  for (const int token : {0, 1, 6, 7, 8, 9}) {
    const auto key = rotated(token, 0, static_cast<int>(values.size()));
    fresh.add(rotated(9, 2, 5), key, values.emplace_back(raw(token, 1)));
  }
  std::vector<double> expected;
  fresh.finish(expected);
  // Narrow inputs are rounded after they are rotated.
  const double rounding = way.inputs == number::f16 ? 1e-3 : 1e-2;
  CHECK(error_of(last.output, expected) < (way.inputs == number::f32 ? 1e-5 : rounding));
}

}  // namespace
}  // namespace test
