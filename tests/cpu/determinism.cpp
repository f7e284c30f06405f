#include <algorithm>

#include "support/session.hpp"

namespace test {
namespace {

TEST_CASE("a query's result has the same bits whatever the batch, chunks, layout and threads") {
  const variant way = GENERATE(from_range(variants()));
  const cache_spec base{.model = {.layers = 1, .query_heads = 6, .kv_heads = 2, .head_size = 32},
                        .storage = all_storage[GENERATE(1U, 3U, 5U, 6U)],
                        .blocks = 400,
                        .retention = GENERATE(kvcache::token_retention{}, kvcache::token_retention{4, 700})};

  const auto last_output = [&](int threads, int block_size, kvcache::block_layout layout, int chunk, bool has_company) {
    cache_spec spec = base;
    spec.threads = threads;
    spec.block_size = block_size;
    spec.layout = layout;
    session run(spec, way);
    const auto id = run.admit(run_of(1030 - chunk)).id;
    run.fill();
    if (has_company) run.admit(run_of(9, 5000));
    run.append(id, run_of(chunk, 1030 - chunk));
    const std::vector<float> output = run.step();
    return std::vector(output.end() - std::ptrdiff_t{6} * 32, output.end());
  };

  using enum kvcache::block_layout;
  const std::vector<float> alone = last_output(1, 16, native, 1, false);
  CHECK(last_output(7, 16, native, 1, true) == alone);
  CHECK(last_output(2, 16, native, 40, false) == alone);
  // Staged keys are quantized a block at a time.
  CHECK(last_output(3, is_staged(base.storage.keys()) ? 16 : 4, token_major, 2, true) == alone);
}

TEST_CASE("attention mass has the same bits whatever the threads") {
  const auto mass_with = [](int threads) {
    session run({.model = {.layers = 1, .query_heads = 8, .kv_heads = 4, .head_size = 16},
                 .blocks = 200,
                 .retention = {.sinks = 4, .window = 100'000},
                 .threads = threads,
                 .budget = {{.tokens = 1200}}},
                variants().back());
    const auto id = run.admit(run_of(1500)).id;
    run.fill();
    run.append(id, {1});
    run.step();
    return run.block_mass;
  };
  CHECK(mass_with(1) == mass_with(7));
}

}  // namespace
}  // namespace test
