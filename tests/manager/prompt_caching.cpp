#include <kvcache/interop/prometheus.hpp>
#include <random>
#include <set>

#include "manager/driving.hpp"

namespace test {
namespace {

using namespace kvcache;
using namespace std::chrono_literals;
using enum miss_reason;
using media = std::vector<media_range>;

struct timed_manager {
  std::chrono::nanoseconds now = 0s;
  manager<> subject;

  explicit timed_manager(manager_config config) : subject(with_clock(std::move(config))) {}
  manager_config with_clock(manager_config config) {
    config.prompts.clock = [this] { return now; };
    return config;
  }
};

cache_miss why(const manager<>& subject, const tokens& prefix, const request_options& options = {}) {
  return subject.explain(joined(prefix, {-1}), options);
}

TEST_CASE("tokens are shared only as far as their media are the same") {
  manager<> subject(pool_of(40));
  const media cat{{4, 8, "cat"}};
  remember(subject, run_of(12), {.media = cat});
  CHECK(cached(subject, run_of(12), {.media = cat}) == 12);
  CHECK(cached(subject, run_of(12), {.media = media{{4, 8, "dog"}}}) == 4);
  CHECK(cached(subject, run_of(12), {.media = media{{4, 9, "cat"}}}) == 4);
  CHECK(cached(subject, run_of(12), {.media = media{{2, 8, "cat"}}}) == 2);
  CHECK(cached(subject, run_of(12), {.media = media{{4, 8, "cat"}, {10, 11, "x"}}}) == 10);
  CHECK(cached(subject, run_of(12)) == 4);
  CHECK(why(subject, run_of(12)) == cache_miss{diverged, 4});

  // The cache keeps its own copy of a digest.
  for (int image = 0; image < 9; ++image)
    remember(subject, run_of(12), {.media = media{{5, 7, std::string(40, 'a') + std::to_string(image)}}});
  for (int image = 0; image < 9; ++image)
    CHECK(cached(subject, run_of(12), {.media = media{{5, 7, std::string(40, 'a') + std::to_string(image)}}}) == 12);
}

TEST_CASE("among prompts that differ in tokens and media, the hit is the longest") {
  std::mt19937 random(GENERATE(1U, 2U, 3U));
  using prompt = std::pair<tokens, media>;
  const auto draw = [&] {
    prompt drawn;
    for (int position = 0, size = 1 + static_cast<int>(random() % 8); position < size; ++position) {
      drawn.first.push_back(random() % 4 == 0 ? 1 : 0);
      if (random() % 3 == 0) drawn.second.push_back({position, position + 1, random() % 2 == 0 ? "cat" : "dog"});
    }
    return drawn;
  };
  const auto symbol = [](const prompt& of, std::size_t position) {
    const auto range = std::ranges::find(of.second, static_cast<int>(position), &media_range::begin);
    return std::pair(of.first[position], range == of.second.end() ? "" : range->digest);
  };

  manager<> subject(pool_of(400));
  std::vector<prompt> known;
  for (int round = 0; round < 150; ++round) {
    const prompt next = draw();
    std::size_t longest = 0;
    for (const prompt& other : known) {
      std::size_t common = 0;
      while (common < std::min(next.first.size(), other.first.size()) && symbol(next, common) == symbol(other, common))
        ++common;
      longest = std::max(longest, common);
    }
    REQUIRE(cached(subject, next.first, {.media = next.second}) == longest);
    remember(subject, next.first, {.media = next.second});
    known.push_back(next);
  }
}

TEST_CASE("prompts that share a first token alone do not share their terms") {
  timed_manager timed(pool_of(20));
  const tokens other = joined(run_of(1), run_of(7, 50));
  remember(timed.subject, run_of(8), {.time_to_live = 1s});
  remember(timed.subject, other);
  remember(timed.subject, joined(run_of(2), run_of(6, 90)), {.time_to_live = 1h});
  timed.now = 2s;
  timed.subject.prepare();
  CHECK(cached(timed.subject, other) == 8);
  CHECK(cached(timed.subject, run_of(8)) == 2);
}

TEST_CASE("a block that expires takes with it no token that another request wants for longer") {
  manager_config config = pool_of(20, GENERATE(values<std::vector<int>>({{}, {20, 0}})));
  config.block_size = 16;
  timed_manager timed(config);
  auto& [now, subject] = timed;
  const request_options lasting{.time_to_live = GENERATE(0s, 10s)};
  const bool is_shorter_first = GENERATE(false, true);
  if (is_shorter_first) remember(subject, run_of(12), lasting);
  remember(subject, run_of(16), {.time_to_live = 5s});
  if (!is_shorter_first) remember(subject, run_of(12), lasting);
  now = 6s;
  for (const bool is_freed : {false, true}) {
    if (is_freed) subject.prepare();
    CHECK(subject.probe(run_of(13)) == 12);
    CHECK(subject.probe(run_of(20)) == 12);
  }
}

TEST_CASE("a longer block of lower priority does not stand in for a request's own") {
  manager<> subject(pool_of(3));
  remember(subject, run_of(4), {.priority = cache_priority::low});
  remember(subject, run_of(3), {.priority = cache_priority::high});
  remember(subject, run_of(8, 50));
  CHECK(cached(subject, run_of(4)) == 3);
}

TEST_CASE("a prompt counts once, however often it is preempted") {
  manager<lfu> subject(pool_of(50));
  remember(subject, run_of(8, 500));
  remember(subject, run_of(9, 500));  // a true hit
  const cache_statistics before = subject.statistics();
  const sequence_id id = start(subject, run_of(100));
  feed(subject, id, run_of(60, 100));
  CHECK(subject.release(id) == prompt_usage{.written_tokens = 100});
  for (int times = 0; times < 3; ++times)
    CHECK(subject.release(start(subject, run_of(161), {.is_resumed = true})) == prompt_usage{});
  const cache_statistics after = subject.statistics();
  CHECK(after.requests - before.requests == 1);
  CHECK(after.prompt_tokens - before.prompt_tokens == 100);
  CHECK(after.cached_tokens - before.cached_tokens == 0);
  CHECK(after.written_tokens - before.written_tokens == 100);

  remember(subject, run_of(180, 1000));
  CHECK(cached(subject, run_of(8, 500)) == 8);
}

TEST_CASE("a prompt counts once, however often it is forked") {
  manager<> subject(pool_of(20));
  const sequence_id parent = start(subject, run_of(6));
  const sequence_id child = subject.fork(parent).value();
  feed(subject, parent, {7, 7});
  feed(subject, child, {8, 8});
  CHECK(subject.release(child) == prompt_usage{});
  CHECK(subject.release(parent) == prompt_usage{.written_tokens = 6});
  CHECK(subject.statistics().written_tokens == 6);
}

TEST_CASE("a hit that does not fit is no error, even if a cold start would pass the token limit") {
  manager_config config = pool_of(12, {8, 8});
  config.limits.tokens = 48;
  manager<> subject(config);
  const sequence_id id = start(subject, run_of(4));
  for (int done = 4; done < 100; done += 4) feed(subject, id, run_of(4, done));
  const sequence_id other = start(subject, run_of(4, 500));
  CHECK_FALSE(subject.admit(run_of(140)));
  subject.release(other);
  CHECK(subject.admit(run_of(140)));
}

TEST_CASE("what is written in the place of truncated media is not cached as that media") {
  manager<> subject(pool_of(40));
  const media cat{{4, 8, "cat"}};
  const sequence_id id = subject.admit(run_of(12), {.media = cat, .chunk = 6}).value().id;
  subject.prepare();
  subject.commit(id, run_of(6));
  subject.truncate(id, 4);
  feed(subject, id, run_of(8, 4));
  subject.release(id);
  CHECK(cached(subject, run_of(12), {.media = cat}) == 4);
}

TEST_CASE("wrong options are refused with their cause, and change nothing") {
  manager<> subject(pool_of(9));
  const auto refuses = [&](const request_options& options, const char* cause) {
    CHECK_THROWS_WITH(subject.admit(run_of(9), options), ContainsSubstring(cause));
  };
  refuses({.media = media{{2, 5, "a"}, {4, 6, "b"}}}, "from 4 up to 6 must not be empty or begin before 5");
  refuses({.media = media{{2, 2, "a"}}}, "must not be empty");
  refuses({.media = media{{2, 3, ""}}}, "has no digest");
  refuses({.time_to_live = -1ns}, "time_to_live (-1 ns)");
  CHECK(subject.statistics() == manager<>(pool_of(9)).statistics());
  std::vector<cache_event> events;
  CHECK_THROWS_WITH(subject.take_events(events), ContainsSubstring("prompts.events"));
}

TEST_CASE("a time to live starts again at each hit, and frees the blocks when it ends") {
  timed_manager timed(pool_of(20, GENERATE(values<std::vector<int>>({{}, {6, 0}}))));
  auto& [now, subject] = timed;
  remember(subject, run_of(12), {.time_to_live = 5min});
  now = 4min;
  remember(subject, run_of(14));  // asks for none, and gets the hit's
  now = 8min;
  CHECK(cached(subject, run_of(14)) == 14);
  now = 9min;
  CHECK(cached(subject, run_of(14)) == 0);
  CHECK(why(subject, run_of(14)) == cache_miss{expired, 0});
  subject.prepare();
  CHECK(subject.statistics().free_blocks == 20);
  CHECK(subject.statistics().expired_blocks == 4 * static_cast<std::size_t>(subject.groups().size()));
  CHECK(why(subject, run_of(14)) == cache_miss{expired, 0});
}

TEST_CASE("a block keeps the longest time asked of it, and does not expire while in use") {
  timed_manager timed(pool_of(20));
  auto& [now, subject] = timed;
  remember(subject, run_of(8), {.time_to_live = std::chrono::nanoseconds::max()});
  const sequence_id id = start(subject, run_of(16), {.time_to_live = 1s});
  now = 1h;
  CHECK(cached(subject, run_of(16)) == 16);
  subject.release(id);
  now += 1s;
  CHECK(why(subject, run_of(16)) == cache_miss{expired, 8});
}

TEST_CASE("expired blocks go first, then priorities in order, and none wedges the pool") {
  timed_manager timed(pool_of(8));
  auto& [now, subject] = timed;
  remember(subject, run_of(8, 100), {.time_to_live = 9h, .priority = cache_priority::high});
  remember(subject, run_of(8, 200));
  remember(subject, run_of(8, 300), {.priority = cache_priority::low});
  remember(subject, run_of(8, 400), {.time_to_live = 1s, .priority = cache_priority::high});
  now = 2s;
  const sequence_id id = subject.admit({}).value().id;
  REQUIRE(subject.reserve(id, 8));
  for (const int first : {300, 200, 100}) {
    for (const std::size_t left : {8U, 4U}) {
      CHECK(cached(subject, run_of(8, first)) == left);
      REQUIRE(subject.reserve(id, 4));
    }
    CHECK(cached(subject, run_of(8, first)) == 0);
  }
}

TEST_CASE("usage divides the prompt into read, written and neither") {
  manager_config config = pool_of(40);
  config.prompts.min_tokens = 6;
  manager<> subject(config);
  const auto usage_of = [&](const tokens& prompt, const request_options& options = {}) {
    const sequence_id id = start(subject, prompt, options);
    feed(subject, id, {-7});
    return subject.release(id);
  };
  CHECK(usage_of(run_of(5)) == prompt_usage{0, 0, 5});
  CHECK(subject.explain(run_of(5)).reason == too_short);
  CHECK(usage_of(run_of(10), {.do_not_cache = true}) == prompt_usage{0, 0, 10});
  CHECK(subject.statistics().idle_blocks == 0);
  CHECK(usage_of(run_of(10)) == prompt_usage{0, 10, 0});
  CHECK(usage_of(run_of(20), {.do_not_cache = true}) == prompt_usage{10, 0, 10});
  CHECK(usage_of(run_of(20), {.cache_up_to = 17}) == prompt_usage{10, 6, 4});
  CHECK(usage_of(joined(run_of(5), run_of(5, 50))) == prompt_usage{0, 10, 0});  // the common part is too short
  CHECK(subject.usage(start(subject, run_of(7, 70))) == prompt_usage{0, 4, 3});
  CHECK_THAT(
      prometheus_text(subject.statistics(), "model=\"a\""),
      ContainsSubstring("# TYPE kvcache_written_tokens_total counter\nkvcache_written_tokens_total{model=\"a\"} 30\n"));
}

TEST_CASE("a miss is explained, and alike for a salt whatever other salts have done") {
  manager<> subject(pool_of(6));
  remember(subject, run_of(14));
  tokens stamped = run_of(14);
  const std::size_t place = GENERATE(0U, 4U, 6U, 13U);
  stamped[place] = 99;
  CHECK(why(subject, stamped) == cache_miss{diverged, place});
  CHECK(why(subject, run_of(14)) == cache_miss{none, 14});
  CHECK(subject.explain(run_of(14)) == cache_miss{none, 13});
  CHECK(why(subject, run_of(20)) == cache_miss{unseen, 14});
  CHECK(why(subject, stamped, {.salt = "b"}) == cache_miss{unseen, 0});

  remember(subject, run_of(12, 100));
  CHECK(why(subject, run_of(20)) == cache_miss{evicted, 12});
  remember(subject, run_of(24, 200), {.salt = "b"});
  CHECK(why(subject, run_of(14)) == cache_miss{evicted, 0});
  CHECK(why(subject, run_of(14), {.salt = "c"}) == cache_miss{unseen, 0});
}

TEST_CASE("after invalidate nothing old is served, not even by a sequence that was running") {
  manager<> subject(pool_of(20));
  remember(subject, run_of(12));
  const sequence_id running = start(subject, run_of(10));
  const sequence_id waiting = subject.admit(run_of(7)).value().id;  // for a copy
  subject.invalidate();
  CHECK(why(subject, run_of(12)) == cache_miss{invalidated, 0});
  feed(subject, running, run_of(10, 10));
  subject.release(running);
  subject.release(waiting);
  CHECK(subject.statistics().free_blocks == 20);
  remember(subject, run_of(12));
  CHECK(cached(subject, run_of(12)) == 12);
}

TEST_CASE("a router that follows the events, or starts again when told, predicts every hit") {
  manager_config config = pool_of(30);
  config.prompts.events = GENERATE(6U, 1000U);
  timed_manager timed(config);
  auto& [now, subject] = timed;
  std::mt19937 random(1);
  std::set<std::uint64_t> known;
  std::vector<cache_event> events;
  for (int step = 0; step < 2000; ++step, now += 1s) {
    tokens prompt(random() % 6 * 4);
    for (std::size_t at = 0; at < prompt.size(); at += 4) prompt[at] = static_cast<int>(random() % 3);
    const request_options options{.salt = step % 3 == 0 ? "a" : "",
                                  .time_to_live = random() % 3 * 10s,
                                  .priority = static_cast<cache_priority>(static_cast<int>(random() % 3) - 1)};
    subject.prepare();
    if (!subject.take_events(events)) known.clear();
    for (const cache_event& event : events)
      REQUIRE((event.kind == cache_event::stored ? known.insert(event.hash).second : known.erase(event.hash) == 1));
    const auto hashes = prefix_hashes(prompt, 4, options);
    const auto unknown = std::find_if(hashes.begin(), hashes.end(), [&](auto hash) { return !known.contains(hash); });
    REQUIRE(cached(subject, prompt, options) == 4 * static_cast<std::size_t>(unknown - hashes.begin()));
    remember(subject, prompt, options);
    if (step % 500 == 499) subject.invalidate();
  }
  CHECK((subject.statistics().lost_events > 0) == (config.prompts.events == 6));
  CHECK(subject.statistics().expired_blocks > 0);
}

}  // namespace
}  // namespace test
