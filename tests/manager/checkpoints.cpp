#include <chrono>

#include "manager/driving.hpp"
#include "support/allocations.hpp"

namespace test {
namespace {

using namespace kvcache;

/// One attention layer and one recurrent layer, whose state takes 3 blocks of 4 tokens.
manager_config hybrid_pool(std::size_t blocks, std::size_t spacing = 0) {
  return {.model = {.layer_specs = {{.recurrent = {1, 8}}, {}}},
          .blocks = blocks,
          .block_size = 4,
          .limits = {.sequences = 8},
          .prompts = {.checkpoint_spacing = spacing},
          .state_parts = 3};
}

/// Reads a prompt in the steps that the manager asks for, and returns where they end.
std::vector<std::size_t> read_in_steps(manager<>& pool, const tokens& prompt, const tokens& answer = {},
                                       const request_options& options = {}) {
  const admission admitted = pool.admit(prompt, options).value();
  std::vector<std::size_t> ends;
  for (std::size_t step = admitted.reserved_tokens;;) {
    pool.prepare();
    pool.commit(admitted.id, std::span(prompt).subspan(pool.length(admitted.id), step));
    ends.push_back(pool.length(admitted.id));
    if (ends.back() == prompt.size()) break;
    step = pool.next_chunk(admitted.id, 100);
    REQUIRE(pool.reserve(admitted.id, step));
  }
  for (const token_id token : answer) feed(pool, admitted.id, {token});
  pool.release(admitted.id);
  return ends;
}

using ends = std::vector<std::size_t>;

TEST_CASE("a hit is the longest length that has both keys and a state") {
  manager<> pool(hybrid_pool(100));
  CHECK(read_in_steps(pool, run_of(5), run_of(7, 5)) == ends{4, 5});  // states at 4 and 12
  CHECK(pool.statistics().idle_blocks == 3 + 2 * 3);

  const tokens shares_ten = joined(run_of(10), {-1, -2, -3});
  CHECK(pool.probe(shares_ten) == 4);
  CHECK(pool.explain(shares_ten) == cache_miss{miss_reason::no_state, 4});
  CHECK(pool.probe(run_of(12)) == 4);
  CHECK(pool.probe(run_of(13)) == 12);
  CHECK(pool.explain(run_of(13)).reason == miss_reason::none);
  CHECK(pool.probe(run_of(13), {.salt = "other"}) == 0);
}

TEST_CASE("keys whose states are reclaimed give no hit") {
  manager<> pool(hybrid_pool(11));
  read_in_steps(pool, run_of(5), run_of(7, 5));
  const sequence_id holder = start(pool, run_of(13));  // it keeps the keys, and leaves no room for their states
  start(pool, run_of(4, 100));
  pool.release(holder);
  CHECK(pool.probe(run_of(13)) == 0);
  CHECK(pool.explain(run_of(13)) == cache_miss{miss_reason::no_state, 0});
}

TEST_CASE("a checkpoint is reclaimed with its block, or first once its conversation has gone on") {
  manager<> pool(hybrid_pool(16));
  read_in_steps(pool, run_of(5, 100));
  read_in_steps(pool, run_of(5));
  read_in_steps(pool, run_of(9));
  CHECK(pool.statistics().idle_blocks == 3 + 3 * 3);
  const sequence_id id = start(pool, run_of(8, 200), {.do_not_cache = true});
  CHECK(ends{pool.probe(run_of(5, 100)), pool.probe(run_of(5)), pool.probe(run_of(9))} == ends{4, 0, 8});
  feed(pool, id, run_of(12));
  CHECK(ends{pool.probe(run_of(5, 100)), pool.probe(run_of(9))} == ends{0, 8});
  CHECK(pool.statistics().idle_blocks == 2 + 3);
}

TEST_CASE("a step that passes a checkpoint saves none") {
  manager<> pool(hybrid_pool(100, 4));
  const tokens ones(10, 1);
  const sequence_id id = pool.admit(ones, {.chunk = 3}).value().id;
  CHECK(pool.prepare().checkpoints == std::vector{4});
  pool.commit(id, std::span(ones).first(3));
  feed(pool, id, tokens(7, 1));
  pool.release(id);
  CHECK(pool.probe(tokens(9, 1)) == 0);

  CHECK(read_in_steps(pool, ones) == ends{4, 8, 10});
  CHECK(pool.probe(tokens(9, 1)) == 8);
  CHECK(pool.probe(tokens(7, 1)) == 4);
}

TEST_CASE("a checkpoint is saved where a prompt was seen to branch") {
  manager<> pool(hybrid_pool(100));
  const auto prompt = [](int rest) { return joined(run_of(8), run_of(6, rest)); };
  CHECK(read_in_steps(pool, prompt(100)) == ends{12, 14});
  CHECK(pool.probe(prompt(200)) == 0);
  CHECK(read_in_steps(pool, prompt(200)) == ends{8, 12, 14});
  CHECK(pool.probe(prompt(300)) == 8);
}

TEST_CASE("an answer keeps only its last checkpoint") {
  manager<> pool(hybrid_pool(100));
  read_in_steps(pool, run_of(6), run_of(35, 6));
  CHECK(pool.statistics().idle_blocks == 10 + 2 * 3);
  CHECK(cached(pool, run_of(41)) == 40);
  CHECK(cached(pool, run_of(39)) == 4);
}

TEST_CASE("a checkpoint is saved when the next step is reserved before the commit") {
  manager<> pool(hybrid_pool(100));
  const sequence_id id = pool.admit(run_of(10)).value().id;
  pool.prepare();
  REQUIRE(pool.reserve(id, 2));
  CHECK(pool.prepare().copies.size() == 3);
  pool.commit(id, run_of(10));
  CHECK(pool.probe(run_of(10)) == 8);
}

TEST_CASE("a checkpoint never takes the room that a sequence needs") {
  manager<> pool(hybrid_pool(3 + 4));
  REQUIRE(pool.fits(16));
  REQUIRE(!pool.fits(17));
  CHECK(read_in_steps(pool, run_of(10), run_of(6, 10)) == ends{8, 10});
  CHECK(cached(pool, run_of(16)) == 16);
}

TEST_CASE("a checkpoint never takes the room that another sequence needs") {
  manager<> pool(hybrid_pool(12));
  REQUIRE(pool.blocks_needed(run_of(5), 12) == 6);
  const sequence_id first = pool.admit(run_of(5)).value().id;
  const sequence_id second = pool.admit(run_of(5, 100)).value().id;
  const block_id state = pool.prepare().state_blocks[0];
  pool.commit(first, run_of(4));
  pool.commit(second, run_of(4, 100));
  REQUIRE(pool.reserve(first, 1));  // which takes all that is left, to copy its checkpoint
  REQUIRE(pool.statistics().used_blocks == 12);

  CHECK(!pool.reserve(second, 13));
  CHECK(pool.probe(run_of(5)) == 4);
  const bool is_alone = GENERATE(false, true);
  CHECK((is_alone ? pool.reserve(second, 1) : pool.reserve(std::vector<reservation>{{second}})));
  CHECK(pool.probe(run_of(5)) == 0);
  const step_plan& plan = pool.prepare();
  CHECK(plan.copies.empty());
  CHECK(plan.state_blocks[0] == state);
  CHECK(pool.statistics().used_blocks == 10);
}

TEST_CASE("checkpoints expire and are invalidated with their blocks") {
  using namespace std::chrono_literals;
  std::chrono::seconds now{};
  manager_config config = hybrid_pool(100);
  config.prompts.clock = [&] { return now; };
  manager<> pool(config);
  read_in_steps(pool, run_of(10), {}, {.time_to_live = 5s});
  read_in_steps(pool, run_of(10, 100));
  now = 6s;
  CHECK(pool.explain(run_of(10)).reason == miss_reason::expired);
  pool.prepare();
  CHECK(pool.statistics().idle_blocks == 2 + 3);
  pool.invalidate();
  CHECK(pool.statistics().free_blocks == 100);
}

TEST_CASE("a checkpoint that two requests compute keeps the longer time to live") {
  using namespace std::chrono_literals;
  std::chrono::seconds now{};
  manager_config config = hybrid_pool(100);
  config.prompts.clock = [&] { return now; };
  manager<> pool(config);
  const sequence_id brief = pool.admit(run_of(5), {.time_to_live = 5s}).value().id;
  const sequence_id lasting = pool.admit(run_of(5), {.time_to_live = 100s}).value().id;
  pool.prepare();
  for (const sequence_id id : {brief, lasting}) {
    pool.commit(id, run_of(4));
    pool.release(id);
  }
  now = 99s;
  CHECK(pool.probe(run_of(5)) == 4);
  now = 100s;
  pool.prepare();
  CHECK(pool.statistics().free_blocks == 100);
}

TEST_CASE("a prompt that arrives in pieces gets the checkpoint of its whole") {
  manager<> pool(hybrid_pool(100));
  const sequence_id id = start(pool, run_of(3));
  pool.extend_prompt(id, 14);
  CHECK(pool.next_chunk(id, 100) == 9);
  feed(pool, id, run_of(9, 3));
  feed(pool, id, run_of(10, 12));
  pool.release(id);
  CHECK(pool.probe(run_of(14)) == 12);
  CHECK_THROWS_WITH(pool.extend_prompt(start(pool, run_of(3)), 2), ContainsSubstring("it has 3"));
}

TEST_CASE("a truncation to a length without a state says so") {
  manager<> pool(hybrid_pool(100));
  const sequence_id id = start(pool, run_of(3));
  CHECK(pool.min_length(id) == 3);
  CHECK_THROWS_WITH(pool.truncate(id, 2), ContainsSubstring("no state there"));
  REQUIRE(pool.reserve_drafts(id, 3));
  CHECK(pool.prepare().rows[0].states.count == 3);
  CHECK(pool.min_length(id) == 3);
  CHECK(pool.truncate(id, 4) == 4);
  pool.commit(id, run_of(1, 3));
  CHECK(pool.statistics().used_blocks == 1 + 3);
}

TEST_CASE("a chain of drafts that is reserved in pieces stays last in its batch, with a state for each") {
  manager<> pool(hybrid_pool(100));
  const sequence_id id = start(pool, run_of(3));
  REQUIRE(pool.reserve_drafts(id, 2));
  REQUIRE(pool.reserve_drafts(id, 2));
  CHECK(pool.truncate(id, 5) == 5);
  CHECK_THROWS_WITH(pool.reserve(id, 2), ContainsSubstring("must come last"));
  const batch_row row = pool.prepare().rows[0];
  CHECK(std::vector{row.tokens, row.states.count} == std::vector{2, 2});
  CHECK(pool.reserve(id, 2));
}

TEST_CASE("a manager's state_parts must suit its model") {
  manager_config config = hybrid_pool(100);
  config.state_parts = 0;
  CHECK_THROWS_WITH(manager<>(config), ContainsSubstring("state_parts (0)"));
}

TEST_CASE("a steady decode step with states and drafts allocates nothing") {
  manager<> pool(hybrid_pool(200));
  const sequence_id id = start(pool, run_of(3));
  const std::vector<std::int32_t> parents{-1, -1, 1};
  const std::vector<std::int32_t> path{1, 2};
  const tokens accepted(3, 7);
  std::size_t before = 0;
  bool has_room = true;
  for (int step = 0; step < 40; ++step) {
    if (step == 20) before = allocations();
    has_room = has_room && pool.reserve(id, 1) && pool.reserve_drafts(id, parents);
    pool.prepare();
    static_cast<void>(pool.accept(id, path));
    pool.commit(id, accepted);
  }
  CHECK(allocations() == before);
  CHECK(has_room);
}

}  // namespace
}  // namespace test
