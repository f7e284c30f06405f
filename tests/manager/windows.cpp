// Which blocks of layers with a window stay cached when the pool is short.

#include <kvcache/eviction/adaptive.hpp>

#include "manager/driving.hpp"

namespace test {
namespace {

using namespace kvcache;

/// Five layers with a window of 1,024 tokens to each full one, in blocks of 16.
manager_config gemma_pool(std::size_t blocks, int rewind = 16) {
  return {.model = {.layers = 6, .windows = {1024, 1024, 1024, 1024, 1024, 0}},
          .blocks = blocks,
          .limits = {.sequences = 2, .rewind = rewind}};
}

/// What the next turn of a chat with so many tokens needs of it.
std::size_t gemma_blocks(std::size_t length) { return (length + 5120) / 16; }

/// Tokens that no other call has given.
class writer {
 public:
  tokens operator()(int count) { return run_of(count, std::exchange(next_, next_ + count)); }

 private:
  int next_ = 0;
};

/// Fills the pool with the ends of chats that never go on, as a server's is.
void fill_with_old_chats(auto& cache, writer& write) {
  while (cache.statistics().reclaimed_blocks == 0) serve(cache, write(900), 900);
}

TEST_CASE("blocks that slid out of a window go before those that a next turn needs") {
  manager<> cache(pool_of(GENERATE(22U, 24U), {4, 0}));
  serve(cache, run_of(32), 4);
  serve(cache, run_of(32, 100), 4);
  CHECK(cached(cache, run_of(32)) == 32);
  CHECK(cached(cache, run_of(32, 100)) == 32);
}

TEMPLATE_TEST_CASE("long chats that take turns all hit in 1.25 times the blocks that they need", "", lru, lfu, fifo,
                   adaptive) {
  // The template changes so many tokens at the end of the answer, or of the prompt.
  const auto [from_answer, from_prompt] = GENERATE(table<int, int>({{0, 0}, {5, 0}, {27, 0}, {0, 4}}));
  const int rewind = GENERATE(0, 16);
  CAPTURE(from_answer, from_prompt, rewind);
  constexpr std::size_t turns = 5;
  manager<TestType> cache(gemma_pool(6 * gemma_blocks(6000 + turns * 250) * 5 / 4, rewind));
  writer write;
  std::vector<tokens> chats(6);
  for (std::size_t turn = 0; turn < turns; ++turn) {
    for (tokens& chat : chats) {
      const tokens prompt = joined(chat, write(turn == 0 ? 6150 : 150));
      const tokens answer = write(100);
      const std::size_t hit = serve(cache, prompt, 512, answer);
      CAPTURE(turn, chat.size(), hit);
      CHECK((from_prompt == 0 ? hit == chat.size() : hit + 16 > chat.size()));
      chat = from_prompt == 0 ? joined(prompt, answer) : prompt;
      chat.resize(chat.size() - static_cast<std::size_t>(from_answer + from_prompt));
    }
  }
}

TEMPLATE_TEST_CASE("a system prompt is kept from the second request that has it", "", lru, lfu, fifo, adaptive) {
  manager<TestType> cache(gemma_pool(3 * gemma_blocks(5000)));
  writer write;
  if (GENERATE(false, true)) fill_with_old_chats(cache, write);
  const tokens system = write(GENERATE(500, 2048, 2055));
  for (int request = 0; request < 12; ++request) {
    CAPTURE(request, system.size());
    const std::size_t hit = serve(cache, joined(system, write(2500)), 512, write(20));
    if (request >= 2) CHECK(hit == system.size());
  }
}

TEST_CASE("in a pool full of old chats, a turn may still rewrite the last") {
  manager<> cache(gemma_pool(4 * gemma_blocks(5000), GENERATE(0, 16)));
  writer write;
  fill_with_old_chats(cache, write);
  tokens chat;
  SECTION("by its last tokens") {
    for (std::size_t turn = 0; turn < 6; ++turn) {
      const tokens prompt = joined(chat, write(700));
      const tokens answer = write(101);
      CHECK(serve(cache, prompt, 512, answer) == chat.size());
      chat = joined(prompt, answer);
      chat.resize(chat.size() - 6 * turn - 2);
    }
  }
  SECTION("by leaving out its reasoning, once that has been seen") {
    for (int turn = 0; turn < 5; ++turn) {
      const tokens prompt = joined(chat, write(1100));
      const std::size_t hit = serve(cache, prompt, 512, write(1200));
      if (turn >= 2) CHECK(hit + 16 > chat.size());
      chat.assign(prompt.begin(), prompt.end() - 4);
    }
  }
}

TEST_CASE("blocks that slid out still go first while a full pool's prompt is being stored") {
  manager<> cache(pool_of(40, {4, 0}));
  const auto tier = cache.transfers();
  const tokens stored = run_of(64, 100);
  serve(cache, run_of(32), 4);
  serve(cache, stored, 4);
  std::vector<detail::lease> leases;
  tier->pin(detail::prompt_of(stored, {}), leases, true);
  serve(cache, run_of(16, 500), 4);
  CHECK(cached(cache, run_of(32)) == 32);
  tier->release(leases);
  CHECK(cached(cache, stored) == 64);
}

TEST_CASE("a prefix that is shorter than the window shrinks from its tail") {
  manager<> cache(pool_of(10, {100}));
  serve(cache, run_of(40), 4);
  serve(cache, run_of(12, 100), 4);
  CHECK(cached(cache, run_of(40)) == 28);
}

TEST_CASE("the window at cache_up_to is kept") {
  manager<> cache(pool_of(40, {4, 0}));
  remember(cache, run_of(40), {.cache_up_to = 24});
  serve(cache, run_of(80, 100), 4);
  CHECK(cached(cache, run_of(40)) == 24);
}

TEST_CASE("a huge chunk that is committed in small parts leaves what one commit would") {
  manager<> cache(pool_of(40'000, {8}));
  const tokens prompt = run_of(100'000);
  const sequence_id id = cache.admit(prompt).value().id;
  cache.prepare();
  for (std::size_t done = 0; done < 60'000; done += 4) cache.commit(id, std::span(prompt).subspan(done, 4));
  CHECK(cache.statistics().used_blocks <= 2 + 10'000 * 9 / 8);
  SECTION("at its end") {
    for (std::size_t done = 60'000; done < prompt.size(); done += 4)
      cache.commit(id, std::span(prompt).subspan(done, 4));
  }
  SECTION("or when the rest is taken back") { cache.truncate(id, 60'000); }
  CHECK(cache.statistics().used_blocks == 2);
}

}  // namespace
}  // namespace test
