// What a scheduler can ask before it acts.

#include "manager/driving.hpp"

namespace test {
namespace {

using namespace kvcache;

std::size_t available(const auto& cache) { return cache.statistics().free_blocks + cache.statistics().idle_blocks; }

TEST_CASE("a request needs the blocks of its hit only if they are idle") {
  manager<> cache(pool_of(20));
  CHECK(cache.blocks_needed(run_of(12), 20) == 5);
  const sequence_id first = start(cache, run_of(8));
  CHECK(cache.blocks_needed(run_of(12), 20) == 3);
  CHECK(cache.blocks_needed(first, 20) == 3);
  CHECK(cache.blocks_needed(first, 5) == 0);
  cache.release(first);
  CHECK(cache.blocks_needed(run_of(12), 20) == 5);
  CHECK_THROWS_WITH(cache.blocks_needed(run_of(12), SIZE_MAX), ContainsSubstring("positions end at"));
  CHECK_THROWS_WITH(cache.blocks_needed(first, 20), ContainsSubstring("is not live"));
}

TEMPLATE_TEST_CASE("blocks_needed is the most that a request goes on to take", "", lru, sink_window<>, budget<>) {
  manager_config config = pool_of(400, GENERATE(values<std::vector<int>>({{}, {7}, {0, 5}})), 2);
  config.staging_parts = GENERATE(0, 1);
  TestType policy;
  if constexpr (std::is_same_v<TestType, sink_window<>>) policy = TestType({.sinks = 2, .window = 22});
  if constexpr (std::is_same_v<TestType, budget<>>) policy = TestType({.tokens = 24, .sinks = 2, .recent = 4});
  manager<TestType> cache(config, std::move(policy));
  const sequence_id other = start(cache, run_of(GENERATE(0, 14)));
  if (GENERATE(false, true)) cache.release(other);
  const std::size_t chunk = GENERATE(3U, 100U);

  const tokens all = run_of(70);
  const auto prompt = std::span(all).first(30);
  const std::size_t needed = cache.blocks_needed(prompt, all.size(), {.chunk = chunk});
  const std::size_t room = available(cache);
  const sequence_id id = cache.admit(prompt, {.chunk = chunk, .is_deferred = true}).value().id;
  std::size_t min_room = room;
  std::size_t promised_room = 0;
  for (std::size_t done = cache.length(id); done < all.size(); done = cache.length(id)) {
    const std::size_t count = done < prompt.size() ? std::min(chunk, prompt.size() - done) : 1;
    promised_room = std::max(promised_room, available(cache) - cache.blocks_needed(id, all.size(), count));
    REQUIRE(cache.reserve(id, count));
    REQUIRE(available(cache) >= promised_room);
    min_room = std::min(min_room, available(cache));
    cache.prepare();
    cache.commit(id, std::span(all).subspan(done, count));
  }
  CHECK(room - min_room <= needed);
  const bool keeps_all = std::is_same_v<TestType, lru> && config.model.windows.empty() && config.staging_parts == 0;
  CHECK(needed <= room - min_room + (keeps_all ? 0 : 2 * static_cast<std::size_t>(cache.groups().size())));
}

TEST_CASE("a release frees the blocks that no other sequence shares") {
  manager<> cache(pool_of(20));
  const sequence_id first = start(cache, run_of(14));
  CHECK(cache.blocks_freed_by(first) == 4);
  const sequence_id second = start(cache, joined(run_of(8), {50}));
  CHECK(cache.blocks_freed_by(first) == 2);
  CHECK(cache.blocks_freed_by(second) == 1);
  CHECK(cache.blocks_freed_by(cache.fork(first).value()) == 0);
}

TEST_CASE("several sequences are reserved for together, or none is") {
  manager<> cache(pool_of(4));
  const sequence_id parent = start(cache, run_of(6));
  const sequence_id child = cache.fork(parent).value();
  const sequence_id other = start(cache, run_of(4, 50));
  const cache_statistics before = cache.statistics();
  using list = std::vector<reservation>;
  CHECK_FALSE(cache.reserve(list{{other}, {parent}, {child}}));
  CHECK_THROWS_WITH(cache.reserve(list{{other}, {parent}, {other}}), "sequence 2 is listed twice");
  CHECK_THROWS_WITH(cache.reserve(list{{other}, {sequence_id{}}}), ContainsSubstring("is not live"));
  CHECK_THROWS_WITH(cache.reserve(list{{parent}, {other, SIZE_MAX}}), ContainsSubstring("positions end at"));
  CHECK(cache.statistics() == before);
  CHECK(cache.prepare().rows.empty());

  // One block is free. The second to write has the shared block to itself, and needs no copy.
  CHECK(cache.reserve(list{{child, 2}, {parent}}));
  CHECK(cache.prepare().sequences == std::vector{child, parent});
  CHECK(cache.plan().positions == std::vector{6, 7, 6});
}

TEST_CASE("sequences that stop waiting leave the others' order as it was") {
  manager<> cache(pool_of(8));
  std::vector<sequence_id> ids(5);
  for (sequence_id& id : ids) id = cache.admit(run_of(2)).value().id;
  cache.release(ids[0]);
  cache.truncate(ids[2], 0);
  cache.release(ids[4]);
  REQUIRE(cache.reserve(ids[2], 1));
  CHECK(cache.prepare().sequences == std::vector{ids[1], ids[3], ids[2]});
}

TEST_CASE("min_length is how far truncate goes exactly") {
  manager_config config = pool_of(40, GENERATE(values<std::vector<int>>({{}, {7}, {0, 5}})), GENERATE(0, 6));
  config.staging_parts = GENERATE(0, 1);
  const auto is_exact = [&](std::size_t length) {
    manager<> cache(config);
    try {
      return cache.truncate(start(cache, run_of(30)), length) == length;
    } catch (const usage_error&) {
      return false;
    }
  };
  std::size_t expected = 30;
  while (expected > 0 && is_exact(expected - 1)) --expected;
  manager<> cache(config);
  CHECK(cache.min_length(start(cache, run_of(30))) == expected);
}

TEST_CASE("eight requests that arrive together compute their common prefix once") {
  manager_config config = pool_of(600, GENERATE(values<std::vector<int>>({{}, {9}, {0, 5}})));
  config.staging_parts = GENERATE(0, 1);
  manager<> cache(config);
  std::vector<std::pair<sequence_id, tokens>> requests;
  for (int number = 1; number <= 8; ++number) {
    const tokens prompt = joined(run_of(202), run_of(10, 1000 * number));
    requests.emplace_back(cache.admit(prompt, {.chunk = 16, .is_deferred = true}).value().id, prompt);
  }
  std::size_t computed = 0;
  for (const auto& [id, prompt] : requests) {
    for (std::size_t done = 0; (done = cache.catch_up(id, prompt)) < prompt.size();) {
      const auto next = std::span(prompt).subspan(done, std::min<std::size_t>(16, prompt.size() - done));
      REQUIRE(cache.reserve(id, next.size()));
      computed += cache.prepare().positions.size();
      cache.commit(id, next);
    }
  }
  const std::size_t shared = config.staging_parts == 0 ? 202 : 200;
  CHECK(computed == 212 + 7 * (212 - shared));
  CHECK(cache.statistics().cached_tokens == 7 * shared);
  CHECK(cache.usage(requests.back().first) == prompt_usage{shared, 212 - shared, 0});
}

TEST_CASE("catching up takes only what the request could have hit") {
  manager<> cache(pool_of(40));
  const media_range cat[] = {{8, 12, "cat"}};
  const media_range dog[] = {{8, 12, "dog"}};
  const sequence_id salted = cache.admit(run_of(20), {.salt = "b", .media = cat, .is_deferred = true}).value().id;
  const sequence_id pictured = cache.admit(run_of(20), {.media = dog, .is_deferred = true}).value().id;
  const sequence_id equal = cache.admit(run_of(20), {.media = cat, .chunk = 6}).value().id;
  CHECK_THROWS_WITH(cache.catch_up(equal, run_of(20)), ContainsSubstring("6 uncommitted"));
  remember(cache, run_of(20), {.media = cat});
  cache.commit(equal, run_of(6));

  CHECK_THROWS_WITH(cache.catch_up(equal, run_of(21)), ContainsSubstring("was admitted with 20"));
  CHECK_THROWS_WITH(cache.catch_up(equal, run_of(20, 1)), ContainsSubstring("does not begin with"));
  CHECK(cache.catch_up(salted, run_of(20)) == 0);
  CHECK(cache.catch_up(pictured, run_of(20)) == 8);
  CHECK(cache.catch_up(equal, run_of(20)) == 19);
  CHECK(cache.usage(equal) == prompt_usage{13, 6, 1});
  cache.invalidate();
  remember(cache, run_of(20), {.media = dog});
  CHECK(cache.catch_up(pictured, run_of(20)) == 8);
}

TEST_CASE("catching up writes nothing for a request that is not to be cached") {
  manager<> cache(pool_of(40));
  const sequence_id id = cache.admit(run_of(20), {.do_not_cache = true, .chunk = 3}).value().id;
  remember(cache, run_of(20));
  cache.commit(id, run_of(3));
  cache.catch_up(id, run_of(20));
  CHECK(cache.usage(id).written_tokens == 0);
}

TEST_CASE("catching up leaves room for the rest of the prompt") {
  manager<> cache(pool_of(2));
  const sequence_id id = cache.admit(run_of(8), {.is_deferred = true}).value().id;
  remember(cache, run_of(8));
  CHECK(cache.catch_up(id, run_of(8)) == 4);
  CHECK(cache.reserve(id, 4));
}

}  // namespace
}  // namespace test
