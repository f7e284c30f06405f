#include "support/mixed_model.hpp"
#include "support/session.hpp"

namespace test {
namespace {

TEST_CASE("layers of different shapes and rules equal the reference through hits, forks and truncation") {
  const storage_kind storage =
      GENERATE(storage_kind{number::f16}, storage_kind{number::int8}, storage_kind{number::int4});
  const variant way = variants().back();
  session run({.model = mixed_model, .storage = storage, .blocks = 96}, way);
  const auto first = run.admit(run_of(70)).id;
  run.step();

  const auto second = run.fork(first);
  run.append(first, run_of(13, 100));  // across the end of a chunk
  run.append(second, {200});
  run.step();
  REQUIRE(run.truncate(first, 79) == 79);  // and back before it
  run.append(first, run_of(3, 300));
  run.append(second, {201});
  run.step();

  run.cache().release(first);
  run.cache().release(second);
  const kvcache::admission again = run.admit(joined(run_of(67), run_of(4, 400)));
  const std::size_t reusable = is_staged(storage.keys()) ? 64 : 67;
  CHECK(again.cached_tokens == reusable);
  run.step();
}

TEST_CASE("a chunked layer equals the reference in every kernel, and frees the chunks behind it") {
  const int chunk = GENERATE(1, 16, 50);
  session run({.model = {.layer_specs = {{4, 2, 64, 0, kvcache::keep_chunk{chunk}}}}},
              GENERATE(from_range(variants())));
  const auto id = run.admit(run_of(98)).id;
  run.step();
  for (int token = 0; token < 7; ++token) {
    run.append(id, {token});
    run.step();
  }
  CHECK(run.cache().held(0, id.index) == std::vector{96});
}

TEST_CASE("a layer that shares keys refuses to be written") {
  session run({.model = mixed_model}, variants().back());
  run.admit(run_of(2));
  run.cache().prepare();
  const std::vector<std::byte> before = run.cache().pool_bytes();
  CHECK_THROWS_WITH(run.cache().write(3, {noise(256, 1), noise(128, 2)}), ContainsSubstring("earlier layer's keys"));
  CHECK(run.cache().pool_bytes() == before);
}

TEST_CASE("an image's tokens see each other, wherever they are stored") {
  const storage_kind storage = GENERATE(storage_kind{number::f16}, storage_kind{number::int8});
  session run(
      {.model = {.layers = 2, .query_heads = 4, .kv_heads = 2, .head_size = 64, .windows = {0, 9}}, .storage = storage},
      GENERATE(from_range(variants())));
  run.options.images = {{5, 40}, {60, 63}, {71, 74}};
  const auto id = run.admit(run_of(70)).id;
  run.step();
  run.append(id, run_of(5, 100));
  run.admit(run_of(41, 200));
  run.step();
}

}  // namespace
}  // namespace test
