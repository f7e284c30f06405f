#include <kvcache/table/paged_table.hpp>

#include "manager/driving.hpp"

namespace test {
namespace {

using kvcache::manager;

TEST_CASE("idle blocks that a request hits are not also counted as room") {
  manager<> cache(pool_of(5));
  remember(cache, run_of(8));
  const auto before = cache.statistics();
  CHECK_FALSE(cache.admit(run_of(24)));
  CHECK(cache.statistics() == before);
  CHECK(cache.admit(run_of(20)).value().cached_tokens == 8);
}

TEST_CASE("a hit that needs a copy gives way when only the request itself fits") {
  manager<> cache(pool_of(2));
  remember(cache, run_of(8));
  CHECK(cache.admit(run_of(8)).value().cached_tokens == 4);
}

TEST_CASE("every route to a block reclaims an idle one") {
  manager<> cache(pool_of(6));
  const auto id = start(cache, run_of(6));
  remember(cache, run_of(16, 100));
  REQUIRE(cache.statistics().free_blocks == 0);

  SECTION("admitting") { CHECK(cache.admit(run_of(4, 50))); }
  SECTION("admitting inside a block") { CHECK(cache.admit(tokens{0, 1, 50}).value().cached_tokens == 2); }
  SECTION("growing") { CHECK(cache.reserve(id, 3)); }
  SECTION("writing after a fork") { CHECK(cache.reserve(cache.fork(id).value(), 1)); }
  SECTION("writing after a truncation into a published block") {
    cache.truncate(id, 3);
    remember(cache, run_of(4, 200));
    CHECK(cache.reserve(id, 1));
  }
  CHECK(cache.statistics().reclaimed_blocks == 1);
}

TEST_CASE("a batch lists its rows in the order of reservation, and may be made before the last is committed") {
  manager<> cache(pool_of(8));
  const auto first = start(cache, run_of(3));
  const auto second = cache.admit(run_of(9, 50), {.chunk = 2}).value().id;
  REQUIRE(cache.reserve(first, 2));
  const kvcache::step_plan& plan = cache.prepare();
  CHECK(plan.sequences == std::vector{second, first});
  CHECK(plan.positions == std::vector{0, 1, 3, 4});
  CHECK(plan.slots == std::vector<std::int64_t>{4, 5, 3, 8});

  REQUIRE(cache.reserve(first, 1));
  CHECK(cache.prepare().positions == std::vector{5});
  cache.commit(first, run_of(3, 3));
  CHECK(cache.length(first) == 6);
}

TEST_CASE("sink_window runs in constant memory, and its positions keep counting") {
  manager<kvcache::sink_window<>> cache(pool_of(4), kvcache::sink_window<>({.sinks = 2, .window = 8}));
  CHECK(cache.fits(1'000'000, 1));
  CHECK_FALSE(cache.fits(17));
  const auto id = start(cache, {0});
  for (int token = 1; token < 5000; ++token) feed(cache, id, {token});
  CHECK(cache.plan().positions == std::vector{4999});
  CHECK(cache.plan().sink_positions == std::vector{9});
}

TEST_CASE("a sequence that fits is never refused while it is alone") {
  const std::vector<int> windows = GENERATE(values<std::vector<int>>({{}, {7}, {0, 5}}));
  const int chunk = GENERATE(1, 3, 8);
  for (std::size_t blocks = 2; blocks < 14; ++blocks) {
    manager<> cache(pool_of(blocks, windows, 2));
    const auto id = start(cache, {});
    for (int length = chunk;
         length < 100 && cache.fits(static_cast<std::size_t>(length), static_cast<std::size_t>(chunk));
         length += chunk) {
      feed(cache, id, run_of(chunk));
    }
  }
}

TEST_CASE("running out of sequences, or of a paged table's room, is a refusal") {
  kvcache::manager_config config = pool_of(1280);
  config.limits.sequences = GENERATE(3, 100);
  manager<kvcache::lru, kvcache::free_list, kvcache::paged_table> cache(config);
  const auto id = start(cache, run_of(5120));
  kvcache::sequence_id last;
  while (const auto child = cache.fork(id)) last = *child;
  CHECK(cache.statistics().sequences == (config.limits.sequences == 3 ? 3U : 26U));
  cache.release(last);
  CHECK(cache.fork(id));
}

TEST_CASE("misuse throws, names its cause, and changes nothing") {
  kvcache::manager_config config = pool_of(16, {4});
  config.limits.tokens = 24;
  manager<> cache(config);
  const auto stale = start(cache, {1});
  cache.release(stale);
  const auto id = start(cache, run_of(20));
  REQUIRE(id.index == stale.index);
  REQUIRE(cache.reserve(id, 1));
  const auto before = cache.statistics();

  CHECK_THROWS_WITH(cache.release(stale), ContainsSubstring("is not live"));
  CHECK_THROWS_WITH(cache.reserve({}, 1), ContainsSubstring("is not live"));
  CHECK_THROWS_WITH(cache.commit(id, tokens{1}), ContainsSubstring("has 0 prepared"));
  CHECK_THROWS_WITH(cache.fork(id), ContainsSubstring("1 uncommitted"));
  CHECK_THROWS_WITH(cache.truncate(id, 22), ContainsSubstring("it has 21"));
  CHECK_THROWS_WITH(cache.truncate(id, 10), ContainsSubstring("limits.rewind is 0"));
  CHECK_THROWS_WITH(cache.reserve(id, 30), ContainsSubstring("limits.tokens (24)"));
  CHECK_THROWS_WITH(cache.reserve(id, SIZE_MAX), ContainsSubstring("positions end at"));
  CHECK_THROWS_WITH(cache.admit(run_of(3), {.chunk = 0}), ContainsSubstring("chunk (0)"));
  CHECK(cache.statistics() == before);
}

}  // namespace
}  // namespace test
