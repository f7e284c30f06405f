#include <algorithm>
#include <cmath>
#include <limits>

#include "support/mask_rules.hpp"
#include "support/session.hpp"

namespace test {
namespace {

const kvcache::model_shape grouped{.layers = 1, .query_heads = 4, .kv_heads = 2, .head_size = 64};

/// A prompt, then a decode step beside another prompt, and then a chunk beside drafts.
void run_steps(session& run, int prompt = 70) {
  const auto first = run.admit(run_of(prompt)).id;
  run.step();
  run.append(first, {1});
  const auto second = run.admit(run_of(5, 1000)).id;
  run.step();
  run.append(second, run_of(2));
  run.append(first, run_of(19));
  run.step();
}

TEST_CASE("a mask in any type, shared or for each head, packed or strided, equals the reference") {
  const auto [type, heads, is_strided] = GENERATE(table<number, int, bool>({{number::f16, 1, false},
                                                                            {number::f16, 4, true},
                                                                            {number::f32, 1, true},
                                                                            {number::f32, 4, false},
                                                                            {number::bf16, 1, false}}));
  CAPTURE(type, heads, is_strided);
  session run({.model = grouped}, GENERATE(from_range(variants())));
  run.options.mask = {.rule = speckled, .type = type, .heads = heads, .is_strided = is_strided};
  run_steps(run);
}

TEST_CASE("a mask and ALiBi equal the reference in every format") {
  const storage_kind storage = GENERATE(from_range(every_storage()));
  session run({.model = small_layer(storage), .storage = storage}, variants().back());
  run.options.mask = {.rule = speckled, .type = number::f16};
  run.options.alibi_slopes = alibi_slopes;
  run_steps(run);
}

TEST_CASE("a mask equals the reference at other head ratios and sizes") {
  const auto [query_heads, head_size] = GENERATE(table<int, int>({{1, 128}, {7, 128}, {24, 72}, {2, 256}}));
  CAPTURE(query_heads, head_size);
  session run({.model = {.layers = 1, .query_heads = query_heads, .kv_heads = 1, .head_size = head_size}},
              variants().back());
  run.options.mask = {.rule = speckled, .type = number::f16, .heads = GENERATE_COPY(1, query_heads)};
  run_steps(run, 35);
}

TEST_CASE("a mask is added after the scale and the soft cap, and leaves sink logits alone") {
  session run({.model = grouped}, GENERATE(from_range(variants())));
  run.options.scale = 0.5F;
  run.options.soft_cap = 2;
  run.options.sink_logits = {-30, 0.5F, 4, 2};
  run.options.mask = {.rule = speckled, .heads = 4};
  run.options.alibi_slopes = alibi_slopes;
  run_steps(run, 20);
}

TEST_CASE("wholly masked tiles, queries and rows equal the reference") {
  session run({.model = grouped, .storage = all_storage[GENERATE(1U, 3U)], .blocks = 200, .threads = 5},
              GENERATE(from_range(variants())));
  const std::vector ids{run.admit(run_of(1500)).id, run.admit(run_of(100, 5000)).id, run.admit(run_of(600, 6000)).id};
  run.fill();
  run.options.mask.rule = [hidden_row = ids[1].index](mask_place at) {
    const bool is_seen = (300 <= at.key && at.key < 448) || at.key == 1100 || at.key >= 1490 + at.position % 3;
    if (is_seen && at.row != hidden_row && at.position % 5 != 1) return at.key == 1100 ? 3.0F : 0.0F;
    if (at.key % 3 == 0) return -INFINITY;
    return at.key % 3 == 1 ? -1e30F : std::numeric_limits<float>::lowest();
  };
  for (const int count : {1, 1, 20}) {
    for (const auto id : ids) run.append(id, run_of(count));
    run.step();
  }
}

TEST_CASE("a key that the mask hides from all of a row's queries may hold NaN") {
  const variant way = GENERATE(from_range(variants()));
  const storage_kind storage = all_storage[GENERATE(1U, 6U)];
  const int tokens = GENERATE(1, 40);
  constexpr int length = 200;
  constexpr std::size_t width = std::size_t{2} * 64;
  const auto is_hidden = [](std::size_t key) { return key % 7 == 0 || (60 <= key && key < 135) || key == 199; };

  const auto attend_with = [&](float stale) {
    const auto cache = make_cache({.model = grouped, .storage = storage}, way);
    const auto write = [&](int first, int count) {
      planes values{noise(static_cast<std::size_t>(count) * width, 1),
                    noise(static_cast<std::size_t>(count) * width, 2)};
      for (std::size_t i = 0; i < values.first.size(); ++i) {
        if (is_hidden(static_cast<std::size_t>(first) + i / width)) values.first[i] = values.second[i] = stale;
      }
      std::vector<kvcache::batch_row> rows = cache->prepare().rows;
      cache->write(0, values);
      return rows;
    };
    const auto id = cache->admit(run_of(length - tokens), {}).value().id;
    write(0, length - tokens);
    cache->commit(id, run_of(length - tokens));
    REQUIRE(cache->reserve(id, static_cast<std::size_t>(tokens)));
    attend_request request{.queries = noise(static_cast<std::size_t>(tokens) * 4 * 64, 3)};
    request.mask.rule = [&](mask_place at) {
      return is_hidden(static_cast<std::size_t>(at.key)) ? -INFINITY : speckled(at);
    };
    request.mask.fill(write(length - tokens, tokens));
    return cache->attend(0, request).output;
  };
  const std::vector<float> clean = attend_with(0);
  CHECK(error_of(attend_with(GENERATE(NAN, INFINITY)), std::vector<double>(clean.begin(), clean.end())) <
        way.tolerance(storage));
}

TEST_CASE("a NaN logit does not reach a query from which its key is hidden") {
  const variant way = GENERATE(from_range(variants()));
  const int tokens = GENERATE(3, 40);
  const auto count = static_cast<std::size_t>(tokens) * 64;
  const auto cache = make_cache({.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = 64}}, way);
  REQUIRE(cache->admit(run_of(tokens), {}));
  attend_request request{.queries = noise(count, 1)};
  request.mask.rule = [](mask_place at) { return at.key == 1 && at.position != 1 ? -INFINITY : 0; };
  request.mask.fill(cache->prepare().rows);
  std::vector<float> keys = noise(count, 2);
  keys[64] = NAN;
  cache->write(0, {keys, std::vector<float>(count, 1)});
  const std::vector<float> output = cache->attend(0, request).output;
  CHECK(error_of(std::span(output).subspan(128), std::vector<double>(count - 128, 1)) < way.tolerance({}));
}

TEST_CASE("ALiBi equals the reference by positions, by a mask of distances, and beside a plain mask") {
  session run({.model = grouped}, GENERATE(from_range(variants())));
  run.options.alibi_slopes = alibi_slopes;
  run.options.is_causal = GENERATE(true, false);
  run.options.mask =
      GENERATE(test_mask{}, test_mask{.rule = negated_distance, .type = number::f16, .holds_distances = true},
               test_mask{.rule = speckled, .heads = 4, .holds_distances = true}, test_mask{.rule = speckled});
  CAPTURE(run.options.is_causal, run.options.mask.holds_distances, run.options.mask.heads);
  run_steps(run, 40);
}

TEST_CASE("ALiBi measures to a sink from the query's sink position, and a mask still goes by positions") {
  kvcache::model_shape model = grouped;
  model.layers = 2;
  model.windows = {0, 22};
  session run({.model = model,
               .storage = all_storage[GENERATE(1U, 3U)],
               .block_size = 16,
               .retention = {.sinks = 5, .window = 20}},
              GENERATE(from_range(variants())));
  run.options.alibi_slopes = alibi_slopes;
  run.options.mask = GENERATE(test_mask{}, test_mask{.rule = speckled});
  run_steps(run, 60);
}

TEST_CASE("among a budget's holes, a mask and ALiBi go by positions, and the mass follows them") {
  session run({.model = grouped,
               .blocks = 100,
               .block_size = GENERATE(4, 16),
               .retention = {.sinks = 3, .window = 997},
               .budget = kvcache::token_budget{.tokens = 80, .sinks = 3, .recent = 2, .context = 1000}},
              GENERATE(from_range(variants())));
  run.options.alibi_slopes = alibi_slopes;
  run.options.mask = GENERATE(test_mask{}, test_mask{.rule = speckled, .heads = 4},
                              test_mask{.rule = [](mask_place at) { return at.key < 110 ? -INFINITY : 0; }});
  run_steps(run, 125);
  CHECK(run.cache().statistics().dropped_blocks > 0);
}

TEST_CASE("without the causal rule, each token sees what the last one does") {
  session run({.model = grouped,
               .storage = all_storage[GENERATE(1U, 3U, 5U)],
               .retention = GENERATE(kvcache::token_retention{}, kvcache::token_retention{.sinks = 5, .window = 40})},
              GENERATE(from_range(variants())));
  run.options.is_causal = false;
  run_steps(run, 115);
}

TEST_CASE("rows that share a prefix each have their own mask and distances") {
  session run({.model = grouped, .storage = all_storage[GENERATE(1U, 3U)], .blocks = 200},
              GENERATE(from_range(variants())));
  std::vector ids{run.admit(run_of(1100)).id};
  run.fill();
  for (int row = 1; row < 4; ++row) {
    ids.push_back(run.fork(ids.front()));
    run.append(ids.back(), run_of(7 * row, row));
  }
  run.fill();
  const auto rule = [](mask_place at) { return at.key / 300 == at.row ? -INFINITY : speckled(at); };
  for (const bool has_slopes : {false, true}) {
    run.options.mask = has_slopes ? test_mask{} : test_mask{.rule = rule, .type = number::f16};
    if (has_slopes) run.options.alibi_slopes = alibi_slopes;
    for (const auto id : ids) run.append(id, {1});
    run.step();
  }
}

TEST_CASE("a mask or slopes of the wrong shape are refused by name") {
  kvcache::model_shape model = grouped;
  model.layers = 2;
  model.windows = {0, 8};
  const auto cache = make_cache({.model = model}, variants().back());
  REQUIRE(cache->admit(run_of(5), {}));
  attend_request request{.queries = noise(std::size_t{5} * 4 * 64, 1), .mask = {.rule = speckled}};
  request.mask.fill(cache->prepare().rows);
  const auto refusal = [&](const auto& change, const char* message, int layer = 0) {
    attend_request changed = request;
    change(changed);
    CHECK_THROWS_WITH(cache->attend(layer, changed), ContainsSubstring(message));
  };
  refusal([](attend_request& bad) { bad.mask.keys = 0; }, "mask.keys (0)");
  refusal([](attend_request& bad) { bad.mask.heads = 2; }, "mask.heads (2) must be 1 or the query heads (4)");
  refusal([](attend_request& bad) { bad.mask.values.pop_back(); }, "the mask has 24 elements, too few for 5 tokens");
  refusal([](attend_request& bad) { bad.mask.holds_distances = true; }, "needs alibi_slopes");
  refusal([](attend_request& bad) { bad.alibi_slopes = {1, 2}; }, "alibi_slopes has 2 values");
  refusal([](attend_request& bad) { bad.is_causal = false; }, "not a window (8)", 1);
  refusal([](attend_request& bad) { bad.mask.keys = 4; }, "mask.keys");
}

}  // namespace
}  // namespace test
