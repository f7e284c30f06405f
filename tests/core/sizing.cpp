#include <kvcache/kvcache.hpp>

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

TEST_CASE("a size that overflows is refused") {
  CHECK_THROWS_WITH(size_of_context<kv<f32>>({4096, 4096, 4096, 4096}, 2'000'000'000), "the size overflows 64 bits");
  CHECK_THROWS_WITH(size_of_context<kv<f16>>(gemma(), 0), ContainsSubstring("tokens (0)"));
}

}  // namespace
}  // namespace test
