#include <algorithm>
#include <kvcache/cpu/detail/kernel/shared_prefixes.hpp>
#include <kvcache/table/foreign_tables.hpp>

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

TEST_CASE("a selective query's result has the same bits whatever the batch, chunks, layout and threads") {
  const variant way = GENERATE(from_range(variants()));
  const storage_kind storage = all_storage[GENERATE(1U, 5U)];
  constexpr int length = 4400;
  constexpr std::ptrdiff_t query_floats = std::ptrdiff_t{6} * 32;
  const auto rows_of = [](int first, int count, std::ptrdiff_t floats, int seed) {
    std::vector<float> all;
    for (int position = first; position < first + count; ++position) {
      const std::vector<float> row =
          noise(static_cast<std::size_t>(floats), mix(static_cast<std::uint64_t>(position), seed));
      all.insert(all.end(), row.begin(), row.end());
    }
    return all;
  };
  const planes context{rows_of(0, length, 64, 1), rows_of(0, length, 64, 2)};

  const auto last_output = [&](float share, int threads, kvcache::block_layout layout, int chunk, int company) {
    const auto cache = make_cache({.model = {.layers = 1, .query_heads = 6, .kv_heads = 2, .head_size = 32},
                                   .storage = storage,
                                   .blocks = 300,
                                   .layout = layout,
                                   .threads = threads,
                                   .reading = {.share = share}},
                                  way);
    const int first = length - chunk;
    const auto id = cache->admit(run_of(first), {}).value().id;
    cache->prepare();
    cache->write(0, context);
    cache->commit(id, run_of(first));
    REQUIRE(cache->reserve(cache->fork(id), static_cast<std::size_t>(company)));
    REQUIRE(cache->reserve(id, static_cast<std::size_t>(chunk)));
    cache->prepare();
    const int tokens = company + chunk;
    cache->write(0, {rows_of(length - tokens, tokens, 64, 1), rows_of(length - tokens, tokens, 64, 2)});
    const auto output = cache->attend(0, {.queries = rows_of(length - tokens, tokens, query_floats, 3)}).output;
    return std::vector(output.end() - query_floats, output.end());
  };

  using enum kvcache::block_layout;
  const std::vector<float> alone = last_output(0.25F, 1, native, 1, 0);
  CHECK(last_output(0.25F, 7, token_major, 1, 1) == alone);
  CHECK(last_output(0.25F, 2, native, 160, 0) == alone);
  CHECK(last_output(1, 1, native, 1, 0) != alone);
}

TEST_CASE("token-major heads that are read together get the bits of the native layout") {
  const variant way = GENERATE(from_range(variants()));
  // Rows of 1 and of 4 KiB in f16, which take different routes.
  const int kv_heads = GENERATE(4, 16);
  const auto last_output = [&, storage = all_storage[GENERATE(1U, 5U, 6U)]](kvcache::block_layout layout) {
    session run({.model = {.layers = 1, .query_heads = 16, .kv_heads = kv_heads, .head_size = 128},
                 .storage = storage,
                 .layout = layout,
                 .threads = 1},
                way);
    const auto id = run.admit(run_of(kv_heads == 4 ? 520 : 70)).id;
    run.fill();
    run.append(id, {1});
    return run.step();
  };
  CHECK(last_output(kvcache::block_layout::token_major) == last_output(kvcache::block_layout::native));
}

TEST_CASE("rows that share prefixes get the bits that they would get alone") {
  const variant way = GENERATE(from_range(variants()));
  const int prefix = GENERATE(512, 1100);
  const cache_spec spec{.model = {.layers = 1, .query_heads = 4, .kv_heads = 2, .head_size = 32},
                        .storage = all_storage[GENERATE(1U, 5U)],
                        .blocks = 200,
                        .threads = GENERATE(1, 7)};
  // Five share the prefix, and the last two only its start.
  const auto outputs = [&](bool is_together) {
    session run(spec, way);
    const auto root = run.admit(run_of(prefix)).id;
    run.fill();
    std::vector<kvcache::sequence_id> ids;
    for (int branch = 0; branch < 7; ++branch) {
      ids.push_back(run.fork(root));
      if (branch >= 5) run.truncate(ids.back(), 192);
      run.append(ids.back(), run_of(branch * 23, 1000 * branch));
      run.fill();
    }
    std::vector<float> all;
    for (const auto id : ids) {
      run.append(id, run_of(1 + id.index % 2, id.index));
      if (is_together && id != ids.back()) continue;
      const std::vector<float> output = run.step();
      all.insert(all.end(), output.begin(), output.end());
    }
    return all;
  };
  CHECK(outputs(true) == outputs(false));
}

TEST_CASE("a long prefix of some rows is preferred to a short one of all") {
  std::vector<std::int32_t> blocks;
  std::vector<kvcache::batch_row> rows;
  for (int row = 0; row < 5; ++row) {
    const int own = row == 0 ? 2 : 40;  // its first block that is not shared
    for (int index = 0; index < 50; ++index)
      blocks.push_back(index < 2 ? index : index + 100 * (index < own ? row % 2 : 2 + row));
    rows.push_back({.table_row = row, .first_token = row, .tokens = 1, .length = 3200});
  }
  kvcache::detail::cpu::shared_prefixes found;
  found.find({1, 1, 16, 16, {}, 64, 0, false}, kvcache::dense_table_view{blocks, 50, 64}, rows);
  CHECK(found.prefixes().size() == 2);
  for (int row = 0; row < 5; ++row) CHECK(found.share_of(row).tokens == (row == 0 ? 0 : 2560));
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
