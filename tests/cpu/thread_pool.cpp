#include <algorithm>
#include <kvcache/cpu/thread_pool.hpp>
#include <latch>

#include "support/checks.hpp"

namespace test {
namespace {

TEST_CASE("a thread pool runs each task once, call after call") {
  kvcache::thread_pool pool(GENERATE(1, 2, 5));
  for (int call = 0; call < 2000; ++call) {
    std::vector<int> runs(static_cast<std::size_t>(call % 9));
    pool.parallel_for(call % 9, [&](int index) { ++runs[static_cast<std::size_t>(index)]; });
    REQUIRE(std::count(runs.begin(), runs.end(), 1) == call % 9);
  }
}

TEST_CASE("a thread pool wakes all of its sleeping threads") {
  kvcache::thread_pool pool(4);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  std::latch everyone(4);
  pool.parallel_for(4, [&](int /*index*/) { everyone.arrive_and_wait(); });
  CHECK(everyone.try_wait());
}

}  // namespace
}  // namespace test
