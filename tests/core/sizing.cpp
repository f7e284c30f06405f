#include <kvcache/kvcache.hpp>

#include "support/allocations.hpp"
#include "support/checks.hpp"

namespace test {
namespace {

using namespace kvcache;

constexpr model_shape gemma() {
  return {
      .layers = 62, .query_heads = 32, .kv_heads = 16, .head_size = 128, .windows = {1024, 1024, 1024, 1024, 1024, 0}};
}
static_assert(size_of_context<kv<f16>>(gemma(), 32'768).bytes == 3'120'562'176);
static_assert(size_of_context<latent<bf16>>({61, 128, 1, 576, 512}, 1).bytes_per_token == 70'272);
static_assert(pool_that_fits<kv<int4>>(gemma(), 80'000'000'000) > 77'600'000'000);
static_assert(sequences_that_fit<kv<f16>>({80, 64, 8, 128}, 128'000, 141'000'000'000) == 3);

TEMPLATE_TEST_CASE("a real cache holds as many sequences as predicted, and no more", "", kv<f16>, kv<int4>) {
  model_shape model = gemma();
  model.kv_heads = 1;
  model.head_size = 32;
  if (GENERATE(false, true)) model.windows.clear();
  const std::size_t tokens = GENERATE(700U, 20'001U);
  const context_size predicted = size_of_context<TestType>(model, tokens);
  const std::size_t pool_bytes = predicted.pool_bytes * 7 / 2;

  cache<TestType> real({.model = model, .pool_bytes = pool_bytes, .limits = {.sequences = 4}});
  std::size_t whole = 0;
  for (bool has_room = true; has_room; whole += has_room ? 1 : 0) {
    const sequence_id id = real.admit({}, {.do_not_cache = true}).value().id;
    while (has_room && real.length(id) < tokens) {
      const std::size_t count = std::min<std::size_t>(32, tokens - real.length(id));
      has_room = real.reserve(id, count);
      real.prepare();
      if (has_room) real.commit(id, run_of(static_cast<int>(count)));
    }
    const std::size_t used = real.statistics().used_blocks * real.block_bytes();
    if (whole == 0) CHECK(used <= predicted.pool_bytes);
    if (whole == 0 && tokens > 10'000) CHECK(used > predicted.pool_bytes * 95 / 100);
  }
  CHECK(whole == sequences_that_fit<TestType>(model, tokens, pool_bytes));
}

/// The published model with the smallest blocks.
constexpr model_shape gemma_1b() {
  return {.layers = 26, .query_heads = 4, .kv_heads = 1, .head_size = 256, .windows = {512, 512, 512, 512, 512, 0}};
}
constexpr std::uint64_t gib = std::uint64_t{1} << 30U;

TEMPLATE_TEST_CASE("with default limits, bookkeeping is under 3% of the pool", "", f16, int8, fp8_e4m3, int4) {
  const model_shape model =
      GENERATE(gemma_1b(), gemma(), model_shape{32, 32, 8, 128}, model_shape{32, 32, 8, 128, 0, {4096}},
               model_shape{24, 14, 2, 64}, model_shape{24, 64, 8, 64, 0, {128, 0}});
  for (const std::uint64_t pool_bytes : {8 * gib, 20 * gib, 141 * gib}) {
    CAPTURE(model.layers, pool_bytes);
    CHECK(bookkeeping_bytes<kv<TestType>>(model, pool_bytes) < pool_bytes * 3 / 100);
    const std::uint64_t pool = pool_that_fits<kv<TestType>>(model, pool_bytes);
    CHECK(pool + bookkeeping_bytes<kv<TestType>>(model, pool) <= pool_bytes);
    CHECK(pool > pool_bytes * 97 / 100);
  }
}

/// Allocates what the CUDA back end does, but for the pool and its pinned memory.
struct unpooled_backend : cpu_backend {
  std::vector<std::byte> batch;

  explicit unpooled_backend(const backend_shape& shape)
      : cpu_backend({.blocks = 1, .block_bytes = 16, .table_words = shape.table_words, .places = shape.places}),
        batch(static_cast<std::size_t>(shape.max_tokens * (8 * shape.groups + 12) +
                                       std::int64_t{640} * shape.max_rows)) {}
};

TEMPLATE_TEST_CASE("a real cache allocates the bookkeeping that was predicted", "", kv<f16>, kv<int4>) {
  const model_shape model = GENERATE(gemma_1b(), model_shape{24, 14, 2, 64}, model_shape{32, 32, 8, 128, 0, {4096}});
  const int max_tokens = GENERATE(0, 4096);
  const std::size_t before = allocated_bytes();
  const cache<TestType, lru, unpooled_backend> real(
      {.model = model, .pool_bytes = 8 * gib, .limits = {.tokens = max_tokens}});
  const std::size_t taken = allocated_bytes() - before + 4'850'000;
  const std::uint64_t predicted = bookkeeping_bytes<TestType>(model, 8 * gib, {.tokens = max_tokens});
  CHECK(taken < predicted * 101 / 100);
  CHECK(taken > predicted * 99 / 100);
}

TEST_CASE("small tables still let one sequence fill the pool, and all share a long prefix") {
  manager<> cache({.model = gemma_1b(), .blocks = 32'768, .block_bytes = 32'768});
  REQUIRE(cache.table_words() * 4 < std::int64_t{32'768} * 32'768 / 100);
  const sequence_id id = cache.admit({}, {.do_not_cache = true}).value().id;
  const auto grow_to = [&](std::size_t length, int chunk) {
    while (cache.length(id) < length) {
      REQUIRE(cache.reserve(id, static_cast<std::size_t>(chunk)));
      cache.prepare();
      cache.commit(id, run_of(chunk));
    }
  };
  SECTION("in one chunk") { grow_to(40'000, 40'000); }
  SECTION("in many") { grow_to(240'000, 2000); }
  SECTION("shared") {
    grow_to(8000, 2000);
    for (int forks = 1; forks < 256; ++forks) REQUIRE(cache.fork(id));
  }
}

TEST_CASE("a size that overflows is refused") {
  CHECK_THROWS_WITH(size_of_context<kv<f32>>({4096, 4096, 4096, 4096}, 2'000'000'000), "the size overflows 64 bits");
  CHECK_THROWS_WITH(size_of_context<kv<f16>>(gemma(), 0), ContainsSubstring("tokens (0)"));
}

}  // namespace
}  // namespace test
