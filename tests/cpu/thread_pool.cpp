#include <algorithm>
#include <barrier>
#include <kvcache/cpu/thread_pool.hpp>
#include <kvcache/cpu/thread_team.hpp>
#include <latch>
#include <stdexcept>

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

TEST_CASE("a team runs each round's body once, with every caller's help, and survives an exception") {
  constexpr int callers = 3;
  constexpr int rounds = 300;
  kvcache::thread_team team(callers);
  std::barrier between(callers);
  int bodies = 0;
  std::atomic<int> caught = 0;
  const auto call = [&] {
    for (int round = 0; round < rounds; ++round, between.arrive_and_wait()) {
      try {
        team.run(callers, [&] {
          ++bodies;
          if (round % 3 == 0) throw std::runtime_error("no kernel ran");
          std::latch everyone(round % 3 == 1 ? callers : 1);
          team.parallel_for(round % 3 == 1 ? callers : 1, [&](int /*index*/) { everyone.arrive_and_wait(); });
        });
      } catch (const std::runtime_error&) {
        ++caught;
      }
    }
  };
  {
    const std::jthread threads[callers] = {std::jthread(call), std::jthread(call), std::jthread(call)};
  }
  CHECK(bodies == rounds);
  CHECK(caught == rounds / 3);
}

}  // namespace
}  // namespace test
