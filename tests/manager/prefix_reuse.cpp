#include <algorithm>
#include <random>

#include "manager/driving.hpp"

namespace test {
namespace {

using kvcache::manager;

TEST_CASE("a hit is exact to the token") {
  manager<> cache(pool_of(16));
  remember(cache, run_of(10, 1));
  CHECK(cache.probe(tokens{5, 6, 7, 8, 9}) == 0);
  CHECK(cache.probe(run_of(10, 1)) == 9);
  for (int shared = 0; shared <= 10; ++shared)
    CHECK(cached(cache, run_of(shared, 1)) == static_cast<std::size_t>(shared));
}

TEST_CASE("the best of many siblings is found") {
  manager<> cache(pool_of(1000));
  std::mt19937 random(1);
  const auto some_block = [&] {
    tokens block(4);
    for (auto& token : block) token = static_cast<int>(random() % 6) + 1;
    return block;
  };
  std::vector<tokens> known;
  for (int round = 0; round < 300; ++round) {
    const tokens asked = some_block();
    std::ptrdiff_t best = 0;
    for (const tokens& block : known)
      best = std::max(best, std::mismatch(asked.begin(), asked.end(), block.begin()).first - asked.begin());
    REQUIRE(cached(cache, asked) == static_cast<std::size_t>(best));
    remember(cache, known.emplace_back(some_block()));
  }
}

TEST_CASE("salts and adapters isolate, and cannot be confused") {
  manager<> cache(pool_of(16));
  remember(cache, run_of(4), {.adapter = "x"});
  remember(cache, run_of(4), {.salt = "ab", .adapter = "c"});
  CHECK(cached(cache, run_of(4)) == 0);
  CHECK(cached(cache, run_of(4), {.salt = "x"}) == 0);
  CHECK(cached(cache, run_of(4), {.salt = "a", .adapter = "bc"}) == 0);
  CHECK(cached(cache, run_of(4), {.adapter = "x"}) == 4);
  CHECK(cached(cache, run_of(4), {.salt = "ab", .adapter = "c"}) == 4);
}

TEST_CASE("any number of salts can come and go") {
  manager<> cache(pool_of(3));
  for (int tenant = 0; tenant < 200; ++tenant) {
    const std::string salt = std::to_string(tenant);
    remember(cache, run_of(4), {.salt = salt});
    REQUIRE(cached(cache, run_of(4), {.salt = salt}) == 4);
  }
}

TEST_CASE("nothing is shared before it is committed") {
  manager<> cache(pool_of(8));
  const auto first = cache.admit(run_of(8)).value();
  cache.prepare();

  SECTION("not with an equal prompt, though the two then keep one copy") {
    const auto second = cache.admit(run_of(8)).value();
    CHECK(second.cached_tokens == 0);
    cache.prepare();
    cache.commit(first.id, run_of(8));
    cache.commit(second.id, run_of(8));
    CHECK(cache.statistics().used_blocks == 2);
  }
  SECTION("and not after a release") {
    cache.release(first.id);
    CHECK(cached(cache, run_of(8)) == 0);
    CHECK(cache.statistics().free_blocks == 8);
  }
}

TEST_CASE("a partial block is published at release, and rejected drafts are not") {
  manager<> cache(pool_of(8));
  const auto id = start(cache, run_of(7));
  CHECK(cached(cache, run_of(7)) == 4);
  cache.truncate(id, 6);
  cache.release(id);
  CHECK(cached(cache, run_of(7)) == 6);
}

TEST_CASE("tokens after a truncation are published under their own prefix") {
  manager<> cache(pool_of(8));
  const auto id = start(cache, run_of(9));
  cache.truncate(id, 3);
  feed(cache, id, run_of(5, 50));
  CHECK(cached(cache, joined(run_of(3), run_of(5, 50))) == 8);
  CHECK(cached(cache, run_of(9)) == 8);
}

/// Lets a test say which blocks go next.
struct scripted : kvcache::lru {
  std::vector<kvcache::block_id>* victims = nullptr;

  kvcache::block_id take() noexcept {
    const kvcache::block_id victim = victims->back();
    victims->pop_back();
    withdraw(victim);
    return victim;
  }
};

TEST_CASE("a hit is the longest length that every layer can serve") {
  std::vector<kvcache::block_id> victims;
  scripted policy;
  policy.victims = &victims;
  manager<scripted> cache(pool_of(8, {0, 10}), std::move(policy));
  const auto id = cache.admit(run_of(16)).value().id;
  victims = {cache.table(1).entry(id.index, 1).block, cache.table(0).entry(id.index, 3).block};
  cache.prepare();
  cache.commit(id, run_of(16));
  cache.release(id);
  CHECK(cached(cache, run_of(16)) == 16);

  // Now the full layer holds 0..11, and the window layer 0..3 and 8..15.
  REQUIRE(cache.admit(tokens{99}));
  CHECK(cached(cache, run_of(16)) == 4);
}

TEST_CASE("a conversation under a window continues from its tail after its head is reclaimed") {
  manager<> cache(pool_of(6, {8}));
  const auto id = start(cache, run_of(4));
  for (int first = 4; first < 40; first += 4) feed(cache, id, run_of(4, first));
  CHECK(cache.statistics().used_blocks == 2);
  cache.release(id);
  CHECK(cached(cache, run_of(40)) == 40);
  CHECK(cached(cache, run_of(12)) == 4);  // the end of its prompt
}

TEST_CASE("tokens computed after retention dropped one are never shared") {
  manager<kvcache::sink_window<>> cache(pool_of(16), kvcache::sink_window<>({.sinks = 2, .window = 7}));
  remember(cache, run_of(30));
  CHECK(cached(cache, run_of(30)) == 8);
}

}  // namespace
}  // namespace test
