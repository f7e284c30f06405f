#include "manager/driving.hpp"

namespace test {
namespace {

using namespace kvcache;

TEMPLATE_TEST_CASE("reclaim takes a prefix's tail before its head", "", lru, lfu, fifo, sink_window<fifo>) {
  manager<TestType> cache(pool_of(3, GENERATE(values<std::vector<int>>({{}, {100}}))));
  remember(cache, run_of(12));
  REQUIRE(cache.admit(tokens{99}));
  CHECK(cached(cache, run_of(12)) == 8);
}

/// Stores three blocks, uses the first and then the second twice, and then the third and the first once more.
template <class Eviction>
int first_to_go() {
  manager<Eviction> cache(pool_of(4));
  for (const int block : {1, 2, 3}) remember(cache, run_of(4, 10 * block));
  for (const int block : {1, 1, 2, 2, 3, 1}) cache.release(cache.admit(joined(run_of(4, 10 * block), {0})).value().id);
  REQUIRE(cache.admit(run_of(8, 100)));
  for (const int block : {1, 2, 3}) {
    if (cached(cache, run_of(4, 10 * block)) == 0) return block;
  }
  return 0;
}

TEST_CASE("each order picks its own victim") {
  CHECK(first_to_go<fifo>() == 1);
  CHECK(first_to_go<lru>() == 2);
  CHECK(first_to_go<lfu>() == 3);
}

TEST_CASE("a block is recent as of its release") {
  manager<lru> cache(pool_of(2));
  const auto long_running = start(cache, run_of(4));
  remember(cache, run_of(4, 10));
  cache.release(long_running);
  REQUIRE(cache.admit(tokens{99}));
  CHECK(cached(cache, run_of(4)) == 4);
}

TEST_CASE("sink_window refuses an empty window") {
  CHECK_THROWS_WITH(sink_window<>({.sinks = 4, .window = 0}), ContainsSubstring("window (0) must be between 1"));
}

}  // namespace
}  // namespace test
