#include <algorithm>

#include "support/session.hpp"

namespace test {
namespace {

const kvcache::model_shape grouped{.layers = 1, .query_heads = 4, .kv_heads = 2, .head_size = 64};

cache_spec with_budget(cache_spec spec, int tokens, int context = 1'000'000) {
  spec.retention = {.sinks = 3, .window = context - 3};
  spec.budget = {.tokens = tokens, .sinks = 3, .recent = 2, .context = context};
  return spec;
}

/// A prompt over the budget, then decoding, a fork, a rollback and a chunk. `step` checks outputs and masses.
void outgrow(session& run, int budget, int prompt) {
  const auto first = run.admit(run_of(prompt)).id;
  run.step();
  const auto second = run.fork(first);
  run.append(first, {1});
  run.append(second, run_of(3));
  run.step();
  run.truncate(second, run.length(second) - 2);
  run.append(first, run_of(19));
  run.append(second, {7});
  run.step();
  run.append(first, {2});
  run.step();
  CHECK(std::ssize(run.cache().held(0, first.index)) * run.cache().block_size() <= budget);
  CHECK(run.cache().statistics().dropped_blocks > 0);
}

TEST_CASE("under a budget, attention and its mass equal the reference in every format") {
  std::vector<storage_kind> kinds = all_storage;
  kinds.push_back(latent_storage);
  cache_spec spec{.model = grouped, .storage = GENERATE_COPY(from_range(kinds)), .block_size = 16};
  if (spec.storage.is_latent)
    spec.model = {.layers = 1, .query_heads = 3, .kv_heads = 1, .head_size = 48, .value_size = 32};
  session run(with_budget(spec, 80), GENERATE(from_range(variants())));
  outgrow(run, 80, 125);
}

TEST_CASE("under a budget, any block size, a model's windows and a short context equal the reference") {
  kvcache::model_shape model = grouped;
  model.layers = 3;
  model.windows = {0, 10, 150};
  const int block_size = GENERATE(2, 32);
  session run(with_budget({.model = model, .blocks = 600, .block_size = block_size}, 128, GENERATE(160, 1000)),
              GENERATE(variants().front(), variants().back()));
  run.options.soft_cap = 5;
  run.options.sink_logits = {-3, 0.5F, 4, 2};
  run.admit(run_of(1));
  outgrow(run, 128, 170);
}

TEST_CASE("the mass of a long sequence is right when its work is split") {
  session run(with_budget({.model = grouped, .blocks = 200, .threads = 5}, 1600), GENERATE(from_range(variants())));
  const auto id = run.admit(run_of(2100)).id;
  run.fill();
  run.append(id, {1});
  run.step();
  REQUIRE(run.block_mass.size() == 100);
  CHECK(std::abs(std::accumulate(run.block_mass.begin(), run.block_mass.end(), 0.0) - 1) < 1e-4);
}

TEST_CASE("a budget keeps the block that attention finds") {
  const int wanted = GENERATE(2, 5);
  const auto cache = make_cache(
      with_budget({.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = 64}, .block_size = 16}, 64),
      GENERATE(from_range(variants())));
  const auto id = cache->admit({}, {}).value().id;
  for (int block = 0; block < 12; ++block) {
    const std::vector<float> keys(std::size_t{16} * 64, block == wanted ? 0.5F : 0);
    REQUIRE(cache->reserve(id, 16));
    cache->prepare();
    cache->write(0, {keys, keys});
    cache->attend(0, {.queries = std::vector<float>(keys.size(), 1)});
    cache->observe();
    cache->commit(id, run_of(16));
  }
  CHECK(cache->held(0, id.index) == std::vector{0, 16 * wanted, 176});
}

}  // namespace
}  // namespace test
