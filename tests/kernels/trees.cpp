#include <cmath>

#include "support/mask_rules.hpp"
#include "support/session.hpp"

namespace test {
namespace {

/// Two branches that interleave in storage, each with a twig.
const std::vector<std::int32_t> forked{-1, -1, 0, 1, 2, 3, 3, 4, 6, 2};
const std::vector<std::int32_t> second_branch{1, 3, 6, 8};

/// A tree alone, beside a plain row, and then one that follows a plain token. Each step reads what was accepted before.
void run_trees(session& run, int prompt) {
  const auto id = run.admit(run_of(prompt)).id;
  run.fill();
  run.append_tree(id, forked);
  run.admit(run_of(3, 1000));
  run.step();
  run.accept(id, second_branch);
  run.append(id, {1});
  run.append_tree(id, {-1, -1, 1});
  run.step();
}

TEST_CASE("a draft in a tree sees its ancestors, and a window counts back from its depth") {
  // Keys of 0 get equal weights, and value i is 1 only in channel i, so a query's output lists the keys that it sees.
  constexpr int size = 64;
  const auto cache =
      make_cache({.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = size, .windows = {4}}},
                 GENERATE(from_range(variants())));
  const auto id = cache->admit(run_of(6), {}).value().id;
  REQUIRE(cache->reserve_drafts(id, {-1, -1, 0, 1}));
  CHECK(cache->prepare().positions == std::vector{0, 1, 2, 3, 4, 5, 6, 6, 7, 7});
  const std::vector<float> zeros(std::size_t{10} * size);
  planes values{zeros, zeros};
  for (std::size_t token = 0; token < 10; ++token) values.second[token * size + token] = 1;
  cache->write(0, values);

  const std::vector<float> output = cache->attend(0, {.queries = zeros}).output;
  const auto seen_from = [&](std::size_t token) {
    std::vector<std::size_t> keys;
    for (std::size_t key = 0; key < size; ++key) {
      if (output[token * size + key] != 0) keys.push_back(key);
    }
    return keys;
  };
  using keys = std::vector<std::size_t>;
  CHECK(seen_from(5) == keys{2, 3, 4, 5});
  CHECK(seen_from(6) == keys{3, 4, 5, 6});
  CHECK(seen_from(7) == keys{3, 4, 5, 7});
  CHECK(seen_from(8) == keys{4, 5, 6, 8});
  CHECK(seen_from(9) == keys{4, 5, 7, 9});
}

TEST_CASE("a tree of drafts that crosses a block's end equals the reference in every format") {
  const storage_kind storage = GENERATE(from_range(every_storage()));
  session run({.model = small_layer(storage), .storage = storage}, GENERATE(from_range(variants())));
  run_trees(run, 61);
}

TEST_CASE("windows, chunks, sinks and ALiBi count a draft's position by its depth") {
  cache_spec spec{.model = small_layer()};
  const int rule = GENERATE(range(0, 5));
  CAPTURE(rule);
  if (rule < 2) spec.model.windows = {rule == 0 ? 2 : 70};
  if (rule == 2) spec.model = {.layer_specs = {{4, 2, 64, 64, kvcache::keep_chunk{32}}}};
  if (rule == 3) spec.retention = {.sinks = 4, .window = 124};
  session run(spec, variants().back());
  if (GENERATE(false, true)) run.options.alibi_slopes = alibi_slopes;
  run_trees(run, 126);
}

TEST_CASE("a tree of drafts equals the reference with a mask, and with chosen keys") {
  session run({.model = small_layer()}, variants().back());
  const int run_tokens = GENERATE(0, 1, 16);
  if (run_tokens == 0) run.options.mask = {.rule = speckled};
  if (run_tokens != 0) run.options.chosen = shuffled_lists(96 / run_tokens, 128 / run_tokens, 2, run_tokens);
  run_trees(run, 90);
}

TEST_CASE("the largest tree equals the reference, as a chain and as a bush") {
  const int branches = GENERATE(1, 3);
  std::vector<std::int32_t> parents(kvcache::max_tree_drafts);
  for (int draft = 0; std::int32_t& parent : parents) parent = draft++ / branches - 1;
  session run({.model = small_layer()}, variants().back());
  const auto id = run.admit(run_of(GENERATE(1, 64))).id;
  run.append_tree(id, parents);
  run.step();
}

TEST_CASE("forks that share a long prefix each verify a tree of their own") {
  cache_spec spec{.model = small_layer()};
  if (GENERATE(false, true)) spec.model.windows = {202};
  session run(spec, variants().back());
  const auto id = run.admit(run_of(200)).id;
  run.fill();
  run.append_tree(run.fork(id), {-1, -1, 1});
  run.append_tree(id, forked);
  run.step();
}

}  // namespace
}  // namespace test
