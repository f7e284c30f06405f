#include <bit>
#include <cmath>

#include "support/mask_rules.hpp"
#include "support/session.hpp"

namespace test {
namespace {

/// A decode step beside a short prompt, and then a chunk that crosses a block's end.
void run_steps(session& run, int length = 254) {
  const auto id = run.admit(run_of(length)).id;
  run.fill();
  run.append(id, {1});
  run.admit(run_of(2, 1000));
  run.step();
  run.append(id, run_of(3));
  run.step();
}

TEST_CASE("chosen tokens and runs equal the reference in every format") {
  const storage_kind storage = GENERATE(from_range(every_storage()));
  const int run_tokens = GENERATE(1, 16);
  CAPTURE(run_tokens);
  const kvcache::model_shape model = small_layer(storage);
  session run({.model = model, .storage = storage}, GENERATE(from_range(variants())));
  run.options.chosen =
      shuffled_lists(144 / run_tokens, 256 / run_tokens, run_tokens == 1 ? 1 : model.kv_heads, run_tokens);
  run_steps(run, 190);
}

TEST_CASE("chosen keys equal the reference in every layout, with runs and blocks of any size") {
  using enum kvcache::block_layout;
  const auto [layout, format, block_size, run_tokens, heads] =
      GENERATE(table<kvcache::block_layout, std::size_t, int, int, int>({{token_major, 1, 16, 16, 1},
                                                                         {token_major, 3, 32, 4, 1},
                                                                         {head_major, 1, 4, 16, 2},
                                                                         {head_major, 5, 64, 16, 2},
                                                                         {joined_rows, 2, 16, 3, 1},
                                                                         {transposed_keys, 1, 64, 16, 2},
                                                                         {transposed_keys, 3, 64, 32, 2},
                                                                         {transposed_keys, 5, 64, 1, 2},
                                                                         {interleaved, 2, 32, 1, 2},
                                                                         {interleaved, 4, 32, 24, 1},
                                                                         {interleaved, 5, 128, 64, 2}}));
  CAPTURE(layout, block_size, run_tokens, heads);
  session run({.model = small_layer(),
               .storage = all_storage[format],
               .blocks = 80,
               .block_size = block_size,
               .layout = layout},
              variants().back());
  const auto end = static_cast<int>(std::bit_ceil(static_cast<unsigned>(256 / run_tokens)));
  run.options.chosen = shuffled_lists(end * 3 / 4, end, heads, run_tokens);
  run_steps(run);
}

TEST_CASE("chosen keys equal the reference at other head ratios and sizes") {
  const auto [query_heads, head_size, format] =
      GENERATE(table<int, int, std::size_t>({{1, 128, 5}, {7, 128, 3}, {14, 64, 5}, {100, 24, 1}}));
  const int run_tokens = GENERATE(1, 16);
  CAPTURE(query_heads, head_size, run_tokens);
  session run({.model = {.layers = 1, .query_heads = query_heads, .kv_heads = 1, .head_size = head_size},
               .storage = all_storage[format]},
              variants().back());
  run.options.chosen = shuffled_lists(96 / run_tokens, 128 / run_tokens, 1, run_tokens);
  run_steps(run, 126);
}

TEST_CASE("a long list of chosen keys is shared among threads") {
  session run({.model = small_layer(), .blocks = 200, .threads = 5}, variants().back());
  const int run_tokens = GENERATE(1, 16);
  run.options.chosen = shuffled_lists(1600 / run_tokens, 2048 / run_tokens, 2, run_tokens);
  const auto id = run.admit(run_of(2000)).id;
  run.fill();
  run.append(run.fork(id), {2});
  run.append(id, {1});
  run.step();
}

TEST_CASE("windows, sinks, masks and ALiBi still apply to chosen keys") {
  cache_spec spec{.model = small_layer()};
  if (GENERATE(false, true)) {
    spec.model.windows = {70};
  } else {
    spec.retention = {.sinks = 20, .window = 90};
  }
  session run(spec, variants().back());
  const int run_tokens = GENERATE(1, 16);
  run.options.chosen = shuffled_lists(192 / run_tokens, 256 / run_tokens, 2, run_tokens);
  run.options.mask = {.rule = speckled, .heads = 4};
  run.options.alibi_slopes = alibi_slopes;
  run.options.sink_logits = {-30, 0.5F, 4, 2};
  run_steps(run);
}

TEST_CASE("a key that no list has may hold NaN") {
  const variant way = GENERATE(from_range(variants()));
  const storage_kind storage = all_storage[GENERATE(1U, 2U, 6U)];
  const int run_tokens = GENERATE(1, 16);
  constexpr int length = 200;
  constexpr std::size_t width = std::size_t{2} * 64;
  attend_request request{.queries = noise(std::size_t{4} * 64, 3),
                         .chosen = shuffled_lists(96 / run_tokens, 256 / run_tokens, 2, run_tokens)};
  request.chosen.fill({{.tokens = 1, .length = length}}, 4);

  const auto attend_with = [&](float stale) {
    planes values{noise(length * width, 1), noise(length * width, 2)};
    for (std::size_t i = 0; i < values.first.size(); ++i) {
      if (!request.chosen.allows(0, static_cast<int>(i % width / 32), static_cast<int>(i / width)))
        values.first[i] = values.second[i] = stale;
    }
    const auto cache = make_cache({.model = small_layer(), .storage = storage}, way);
    const auto id = cache->admit(run_of(length - 1), {}).value().id;
    cache->prepare();
    cache->write(0, values);
    cache->commit(id, run_of(length - 1));
    REQUIRE(cache->reserve(id, 1));
    cache->prepare();
    cache->write(
        0, {{values.first.end() - width, values.first.end()}, {values.second.end() - width, values.second.end()}});
    return cache->attend(0, request).output;
  };
  const auto expected = attend_with(1);  // outside the check, which would take a skip for a failure
  CHECK(attend_with(NAN) == expected);
}

TEST_CASE("lists of the wrong shape are refused") {
  const auto cache = make_cache({.model = small_layer()}, variants().back());
  REQUIRE(cache->admit(run_of(3), {}));
  cache->prepare();
  const auto attend_with = [&](int count, int heads, int run_tokens) {
    return cache->attend(0,
                         {.queries = noise(std::size_t{3} * 4 * 64, 1),
                          .chosen = {.count = count, .heads = heads, .run_tokens = run_tokens, .indices = run_of(12)}});
  };
  CHECK_THROWS_WITH(attend_with(0, 1, 1), ContainsSubstring("chosen.count (0)"));
  CHECK_THROWS_WITH(attend_with(1, 4, 1), ContainsSubstring("chosen.heads (4) must be 1 or the KV heads (2)"));
  CHECK_THROWS_WITH(attend_with(2, 2, 0), ContainsSubstring("chosen.run_tokens (0)"));
  CHECK_THROWS_WITH(attend_with(3, 2, 1), ContainsSubstring("12 elements, too few for 3 tokens with 2 lists of 3"));
}

}  // namespace
}  // namespace test
