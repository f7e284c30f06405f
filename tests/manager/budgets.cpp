#include <algorithm>
#include <cmath>
#include <kvcache/eviction/budget.hpp>

#include "manager/driving.hpp"

namespace test {
namespace {

using namespace kvcache;
using starts = std::vector<int>;

/// Six blocks of 4: one of sinks, and up to two for the tail.
constexpr token_budget small{.tokens = 24, .sinks = 2, .recent = 4, .half_life = 8, .layers = 2};

starts held(const auto& subject, sequence_id id, int group = 0) {
  starts all;
  for (int index = 0; index < subject.table(group).size(id.index); ++index)
    all.push_back(subject.table(group).entry(id.index, index).first_position);
  return all;
}

/// Decodes up to `length`. `attention(query, block)` gives the mass, by positions.
void decode(auto& subject, sequence_id id, int length, const auto& attention) {
  for (auto position = static_cast<int>(subject.length(id)); position < length; ++position) {
    REQUIRE(subject.reserve(id, 1));
    const step_plan& plan = subject.prepare();
    std::vector<float> mass;
    mass.reserve(plan.mass_positions.size());
    for (const int block : plan.mass_positions) mass.push_back(static_cast<float>(attention(position, block)));
    subject.observe(plan, mass);
    subject.commit(id, {&position, 1});
  }
}

TEST_CASE("a budget caches no block that a hit could not reach") {
  manager<budget<fifo>> subject(pool_of(30), budget<fifo>(small));
  CHECK(subject.release(start(subject, run_of(100))).written_tokens == 24);
  CHECK(cached(subject, run_of(100)) == 23);
}

double uniform(int /*query*/, int /*block*/) { return 1; }

template <class Ranking>
starts kept_by(int length, const auto& attention, token_budget allowance = small) {
  manager<budget<Ranking>> subject(pool_of(static_cast<std::size_t>(allowance.tokens / 4)), budget<Ranking>(allowance));
  const sequence_id id = subject.admit({}).value().id;
  decode(subject, id, length, attention);
  return held(subject, id);
}

TEMPLATE_TEST_CASE("under uniform attention the sinks and the newest tokens survive, in a pool of just the budget", "",
                   fifo, lru, lfu, attention_weighted, position_weighted) {
  for (int length = 25; length <= 64; ++length) {
    const starts kept = kept_by<TestType>(length, uniform);
    CHECK(kept.front() == 0);
    CHECK(kept.back() == (length - 1) / 4 * 4);
    CHECK(std::count(kept.begin(), kept.end(), (length - 3) / 4 * 4) == 1);
    CHECK(kept.size() == (length % 4 == 0 ? 5 : 6));
  }
}

TEST_CASE("each ranking drops the block that it names") {
  // Only query 22 gives the sinks nothing, so that its shares outweigh all the others.
  const auto attention = [](int query, int block) {
    if (block == 0) return query == 22 ? 0 : 1000;
    if (block == 8) return query == 23 ? 0 : 1;
    if (block == 12) return query >= 22 ? 1 : 0;
    return block == 16 && query == 22 ? 0 : 1;
  };
  CHECK(kept_by<fifo>(24, attention) == starts{0, 8, 12, 16, 20});
  CHECK(kept_by<lru>(24, attention) == starts{0, 4, 12, 16, 20});
  CHECK(kept_by<lfu>(24, attention) == starts{0, 4, 8, 16, 20});
  CHECK(kept_by<attention_weighted>(24, attention) == starts{0, 4, 8, 12, 20});
}

TEST_CASE("lru forgets a block that was once popular, and lfu does not") {
  const auto attention = [](int query, int block) {
    const bool is_attended = block == 4 ? query < 40 : (query + block) % 3 == 0;
    return is_attended ? 1 : 0;
  };
  CHECK(kept_by<lru>(52, attention)[1] != 4);
  CHECK(kept_by<lfu>(52, attention)[1] == 4);
}

TEST_CASE("lfu keeps a new block that is always wanted over an old one that often was") {
  const auto attention = [](int query, int block) { return block == 100 || (block < 20 && query % 4 != 0) ? 1 : 0.01; };
  const starts kept = kept_by<lfu>(140, attention);
  CHECK(std::count(kept.begin(), kept.end(), 100) == 1);
}

TEST_CASE("attention mass decays") {
  const auto attention = [](int query, int block) {
    if (block != 4) return 1;
    return query < 30 ? 100 : 0;
  };
  CHECK(kept_by<attention_weighted>(40, attention)[1] == 4);
  CHECK(kept_by<attention_weighted>(100, attention)[1] != 4);
}

TEST_CASE("holes grow with distance under position_weighted") {
  const starts kept = kept_by<position_weighted>(4000, uniform, {.tokens = 128, .sinks = 2, .recent = 4});
  for (const int distance : {16, 64, 256, 1024}) {
    const auto count = std::count_if(
        kept.begin(), kept.end(), [&](int start) { return distance <= 4000 - start && 4000 - start < 4 * distance; });
    CHECK((3 <= count && count <= 8));
  }
}

TEST_CASE("a budget too small for its sinks and tail is refused with the minimum") {
  using policy = budget<>;
  CHECK_THROWS_WITH(manager<policy>(pool_of(9), policy({.tokens = 11, .sinks = 2, .recent = 4})),
                    "a budget of 11 tokens is too small for its sinks and recent tail: the minimum is 12");
  CHECK_THROWS_WITH(manager<policy>(pool_of(9, {}, 16), policy(small)), ContainsSubstring("the minimum is 28"));
  CHECK_THROWS_WITH(policy({.recent = 0}), ContainsSubstring("recent (0)"));
  CHECK_THROWS_WITH(policy({.context = 10}), ContainsSubstring("context (10) must be between 68"));

  manager<policy> subject(pool_of(9), policy(small));
  const cache_statistics before = subject.statistics();
  CHECK_THROWS_WITH(subject.admit(run_of(3), {.budget = 11}), ContainsSubstring("the minimum is 12"));
  CHECK_THROWS_WITH(subject.admit(run_of(3), {.budget = 25}), ContainsSubstring("must not exceed the policy's (24)"));
  CHECK(subject.statistics() == before);
  CHECK_THROWS_WITH(manager<>(pool_of(9)).admit(run_of(3), {.budget = 12}),
                    ContainsSubstring("needs the eviction policy"));
  CHECK_THROWS_WITH(manager<sink_window<>>(pool_of(9)).admit(run_of(3), {.budget = 4}),
                    ContainsSubstring("minimum is 5"));
}

TEST_CASE("each sequence has its own budget, which its forks inherit") {
  manager<budget<fifo>> subject(pool_of(40), budget<fifo>(small));
  const sequence_id usual = start(subject, run_of(41));
  const sequence_id tight = start(subject, run_of(41, 100), {.budget = 12});
  const sequence_id child = subject.fork(tight).value();
  feed(subject, child, run_of(20));
  CHECK(held(subject, usual) == starts{0, 24, 28, 32, 36, 40});
  CHECK(held(subject, tight) == starts{0, 36, 40});
  CHECK(held(subject, child) == starts{0, 56, 60});
  CHECK(subject.statistics().used_blocks == 11);
  CHECK(subject.fits(1'000'000, 136));
  CHECK(!subject.fits(1'000'000, 140));
  CHECK(subject.fits(1'000'000, 140, 12));

  manager<sink_window<>> streaming(pool_of(40));
  CHECK(held(streaming, start(streaming, run_of(41), {.budget = 12})) == starts{0, 32, 36, 40});
}

TEST_CASE("forks score their shared blocks apart") {
  manager<budget<>> subject(pool_of(40), budget<>(small));
  const sequence_id parent = start(subject, run_of(16));
  const sequence_id child = subject.fork(parent).value();
  decode(subject, parent, 60, [](int /*query*/, int block) { return block == 4 ? 9 : 1; });
  decode(subject, child, 60, [](int /*query*/, int block) { return block == 8 ? 9 : static_cast<int>(block != 4); });
  CHECK(held(subject, parent)[1] == 4);
  CHECK(held(subject, child)[1] == 8);
}

TEST_CASE("each layer keeps its own blocks, and a prefix still goes tail first") {
  manager<budget<>> subject(pool_of(12), budget<>({.tokens = 24, .sinks = 2, .recent = 4}));
  remember(subject, run_of(20));
  remember(subject, run_of(12, 100));
  CHECK(cached(subject, run_of(20)) == 12);

  const auto mass_of = [](int block, int favourite) {
    return block == favourite ? 9.F : static_cast<float>(block > 12);
  };
  const sequence_id id = subject.admit({}).value().id;
  for (int position = 0; position < 60; ++position) {
    REQUIRE(subject.reserve(id, 1));
    const step_plan& plan = subject.prepare();
    const std::size_t entries = plan.mass_positions.size() / 2;
    std::vector<float> mass;  // [entry][layer]
    for (std::size_t entry = 0; entry < entries; ++entry) {
      mass.push_back(mass_of(plan.mass_positions[entry], 4));
      mass.push_back(mass_of(plan.mass_positions[entries + entry], 12));
    }
    subject.observe(plan, mass);
    subject.commit(id, {&position, 1});
  }
  CHECK(held(subject, id, 0)[1] == 4);
  CHECK(held(subject, id, 1)[1] == 12);
}

TEST_CASE("a long prompt is thinned as if it had been decoded") {
  using policy = budget<position_weighted>;
  manager<policy> subject(pool_of(1000), policy({.tokens = 128, .sinks = 2, .recent = 4}));
  const starts kept = held(subject, start(subject, run_of(4000)));
  REQUIRE(kept.size() == 31);
  for (std::size_t index = 1; index < kept.size(); ++index)
    CHECK(kept[index] - kept[index - 1] <= 4 + (4000 - kept[index - 1]) / 2);
}

TEST_CASE("tokens computed after a drop are never served, even past a rollback") {
  manager<budget<fifo>> subject(pool_of(40, {}, 4), budget<fifo>(small));
  const sequence_id id = subject.admit({}).value().id;
  decode(subject, id, 24, uniform);
  subject.truncate(id, 20);
  feed(subject, id, run_of(4, 500));
  subject.release(id);
  CHECK(cached(subject, joined(run_of(20), run_of(4, 500))) == 20);
  CHECK(cached(subject, run_of(60)) == 23);
  CHECK(cached(subject, run_of(60), {.budget = 16}) == 15);
}

TEST_CASE("a truncation into a hole is refused") {
  manager<budget<fifo>> subject(pool_of(40), budget<fifo>(small));
  const sequence_id id = start(subject, run_of(41));
  CHECK_THROWS_WITH(subject.truncate(id, 26), ContainsSubstring("has dropped tokens"));
  CHECK(subject.truncate(id, 27) == 27);
}

TEST_CASE("a budget leaves a model's small windows whole, and bounds its large ones") {
  manager<budget<fifo>> mixed(pool_of(60, {0, 9}), budget<fifo>(small));
  CHECK(held(mixed, start(mixed, run_of(41)), 1) == starts{32, 36, 40});
  manager<budget<fifo>> wide(pool_of(60, {0, 36}), budget<fifo>(small));
  CHECK(held(wide, start(wide, run_of(41)), 1) == starts{20, 24, 28, 32, 36, 40});
}

TEST_CASE("mass that comes late, for a released sequence or as NaN does no harm") {
  manager<budget<>> subject(pool_of(40), budget<>(small));
  const sequence_id gone = subject.admit(run_of(8)).value().id;
  const step_plan late = subject.prepare();
  subject.release(gone);
  const sequence_id id = start(subject, run_of(8, 100));
  std::vector<float> mass(static_cast<std::size_t>(late.masses));
  for (std::size_t index = 1; index < mass.size(); index += 2) mass[index] = 1;
  subject.observe(late, mass);
  CHECK_THROWS_WITH(subject.observe(late, {}), "block_mass has 0 values, but the plan asks for 16");
  decode(subject, id, 40, [](int /*query*/, int /*block*/) { return NAN; });
  CHECK(held(subject, id) == starts{0, 24, 28, 32, 36});
}

}  // namespace
}  // namespace test
