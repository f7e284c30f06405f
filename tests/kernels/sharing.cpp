#include <algorithm>
#include <cmath>

#include "support/session.hpp"

namespace test {
namespace {

const kvcache::model_shape two_layers{.layers = 2, .query_heads = 2, .kv_heads = 2, .head_size = 64};

void check_reads(session& run, kvcache::sequence_id id, int length) {
  for (int layer = 0; layer < two_layers.layers; ++layer) {
    const planes found = run.cache().gather(layer, id, {0, length});
    const planes expected = run.stored(id, layer, {0, length});
    CHECK(found.first == expected.first);
    CHECK(found.second == expected.second);
  }
}

TEST_CASE("each branch of a fork reads its own values, scales included") {
  session run({.model = two_layers, .storage = GENERATE(from_range(all_storage)), .blocks = 3, .block_size = 4},
              GENERATE(from_range(variants())));
  const auto parent = run.admit(run_of(6)).id;
  run.step();
  const auto child = run.fork(parent);
  run.append(parent, {100});
  run.append(child, {200});
  run.step();
  CHECK(run.cache().statistics().used_blocks == run.cache().statistics().blocks);  // 3, and their staged keys
  check_reads(run, parent, 7);
  check_reads(run, child, 7);
}

TEST_CASE("a repeated prompt reuses all but one token, and writes no shared block") {
  session run({.model = two_layers, .blocks = 3, .block_size = 4}, GENERATE(from_range(variants())));
  const auto first = run.admit(run_of(8));
  const std::vector<float> cold = run.step();
  const std::vector<std::byte> before = run.cache().pool_bytes();

  CHECK(run.admit(run_of(8)).cached_tokens == 7);
  const std::vector<float> warm = run.step();
  CHECK(std::equal(warm.rbegin(), warm.rend(), cold.rbegin()));
  CHECK(std::equal(before.begin(), before.begin() + std::ssize(before) / 3 * 2, run.cache().pool_bytes().begin()));
  check_reads(run, first.id, 8);
}

TEST_CASE("after rejected drafts, a token sees the window that they displaced") {
  kvcache::model_shape model = two_layers;
  model.windows = {4};
  session run({.model = model, .block_size = 4}, GENERATE(from_range(variants())));
  const auto id = run.admit(run_of(GENERATE(4, 13))).id;
  const std::size_t length = run.step().size() / (std::size_t{2} * 64);
  run.append(id, {50, 51, 52});
  run.step();
  run.truncate(id, length);
  run.append(id, {60});
  run.step();
}

TEST_CASE("a NaN or an infinity never reaches another sequence") {
  session run({.model = two_layers, .storage = GENERATE(from_range(all_storage)), .blocks = 2, .block_size = 16},
              GENERATE(from_range(variants())));
  const auto poisoned = run.admit(run_of(32)).id;
  run.cache().prepare();
  std::vector<float> values(std::size_t{32} * 2 * 64, INFINITY);
  std::fill_n(values.begin(), values.size() / 2, NAN);
  for (const int layer : {0, 1}) run.cache().write(layer, {values, values});
  const planes read = run.cache().gather(0, poisoned, {0, 32});
  CHECK(std::none_of(read.first.begin(), read.first.end(), [](float value) { return std::isfinite(value); }));
  run.cache().release(poisoned);

  run.admit(run_of(5));
  run.admit(run_of(3, 9));
  run.step();
}

TEST_CASE("a huge finite number is kept or saturates in a format with scales, and never becomes NaN") {
  const storage_kind storage = GENERATE(storage_kind{.first = number::int8}, storage_kind{.first = number::int4},
                                        storage_kind{.first = number::e4m3, .second = number::e5m2});
  variant way = GENERATE(from_range(variants()));
  if (!way.uses_tensor_cores) way.inputs = number::f32;
  const bool is_key = GENERATE(false, true);
  const float huge = way.inputs == number::f16 ? 65'504 : GENERATE(125'000.0F, 3.38e38F);
  CAPTURE(storage.first, way.name, is_key, huge);
  float limit = storage.first == number::int8 ? 121'920 : 0x1p120F;
  if (is_key && storage.first != number::e4m3) limit = 65'216;  // it is staged

  constexpr std::size_t length = 66;
  planes written{noise(length * 64, 1), noise(length * 64, 2)};
  (is_key ? written.first : written.second)[5] = -huge;
  (is_key ? written.first : written.second)[64 + 5] = huge;
  const auto cache =
      make_cache({.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = 64}, .storage = storage}, way);
  const auto id = cache->admit(run_of(length), {}).value().id;
  const auto attends_finitely = [&](std::size_t count) {
    const std::vector<float> output = cache->attend(0, {.queries = noise(count * 64, 3)}).output;
    // An output of 16 bits may itself be too narrow.
    return std::none_of(output.begin(), output.end(),
                        [&](float value) { return std::isnan(value) || (is_key && std::isinf(value)); });
  };
  cache->prepare();
  cache->write(0, written);
  CHECK(attends_finitely(length));
  const planes read = cache->gather(0, id, {0, 2});
  const float expected = std::min(huge, limit);
  const std::vector<float>& plane = is_key ? read.first : read.second;
  CHECK(std::all_of(plane.begin(), plane.end(), [](float value) { return std::isfinite(value); }));
  CHECK(std::abs(plane[5] + expected) < expected / 50);
  CHECK(std::abs(plane[64 + 5] - expected) < expected / 50);

  cache->commit(id, run_of(length));
  REQUIRE(cache->reserve(id, 1));
  cache->prepare();
  cache->write(0, {noise(64, 4), noise(64, 5)});
  CHECK(attends_finitely(1));
}

TEST_CASE("an infinite value has no effect once it has left the window") {
  const auto cache =
      make_cache({.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = 64, .windows = {4}},
                  .storage = GENERATE(from_range(all_storage))},
                 GENERATE(from_range(variants())));
  const auto id = cache->admit(run_of(7), {}).value().id;
  cache->prepare();
  std::vector<float> values(std::size_t{7} * 64, 1);
  values[64] = INFINITY;
  cache->write(0, {values, values});
  cache->commit(id, run_of(7));
  REQUIRE(cache->reserve(id, 1));
  cache->prepare();
  const std::vector<float> ones(64, 1);
  cache->write(0, {ones, ones});
  CHECK(error_of(cache->attend(0, {.queries = ones}).output, std::vector<double>(64, 1)) < 0.02);
}

}  // namespace
}  // namespace test
