// Transfers that compete: for the same blocks, for the pool, and for a store's room.

#include <array>
#include <future>

#include "tier/gated_store.hpp"
#include "tier/system_calls.hpp"

namespace test::contention_cases {
namespace {

using namespace kvcache;

constexpr std::size_t block_bytes = 6144;
const tiers_config patient{.identity = identity, .timeout = 60s, .rest = 0s};

TEST_CASE("eight fetches of one cold prefix cost what one does") {
  tiered<> subject(small_config({}, 600 * block_bytes), patient, host_store({.bytes = 1 << 21}));
  const tokens prompt = run_of(256 * 16);
  subject.keep(prompt);
  subject.flush();
  subject.remember(run_of(351 * 16, 10'000));
  const std::uint64_t reclaimed = subject.cache.statistics().reclaimed_blocks;

  std::array<prefix_load, 8> loads;
  for (prefix_load& each : loads) each = subject.tiers.fetch(prompt);
  while (subject.tiers.poll()) REQUIRE(subject.cache.statistics().used_blocks <= 256);
  CHECK(subject.totals().loaded_blocks == 256);
  CHECK(subject.cache.statistics().reclaimed_blocks - reclaimed == 7);
  for (const prefix_load& each : loads) CHECK(each.loaded_tokens() == prompt.size());
}

TEST_CASE("fetches of prompts that begin alike read each block once") {
  const cache_config config = small_config(GENERATE(values<std::vector<int>>({{}, {24, 24, 0}})), 1 << 20);
  tiered<> subject(config, patient, host_store({.bytes = 1 << 20}));
  const std::vector<tokens> prompts{run_of(70), joined(run_of(64), run_of(40, 500)), run_of(40), run_of(130)};
  for (const tokens& each : prompts) subject.keep(each);
  subject.flush();
  for (const tokens& each : prompts) subject.fetch(each);
  const std::uint64_t in_turn = subject.totals().loaded_blocks;
  subject.flush();

  std::vector<prefix_load> loads(prompts.size());
  for (std::size_t index = 0; index < prompts.size(); ++index) loads[index] = subject.tiers.fetch(prompts[index]);
  subject.tiers.wait();
  CHECK(subject.totals().loaded_blocks == 2 * in_turn);
  CHECK(subject.cache.statistics().used_blocks == 0);
  for (const tokens& each : prompts) CHECK(subject.cache.probe(each) >= each.size() / 16 * 16);
  for (const tokens& each : prompts) CHECK(subject.answer(each) == rig<>(config).answer(each));
}

TEST_CASE("a fetch waits only for the blocks that it shares, and outlives the fetch that it follows") {
  std::promise<void> gate;
  const scratch_folder folder;
  tiered(folder.store()).keep(run_of(100));
  tiered subject(host_store({.bytes = 1 << 20}), gated<disk_store>{gate.get_future(), false, 0ms, folder.store()});
  subject.keep(run_of(20));
  subject.flush();
  prefix_load leader = subject.tiers.fetch(run_of(70));
  REQUIRE(comes_true([&] { return subject.tiers.poll() && subject.totals(1).loaded_blocks == 1; }));

  const prefix_load shorter = subject.tiers.fetch(run_of(20));
  const prefix_load longer = subject.tiers.fetch(run_of(100));
  CHECK(comes_true([&] { return subject.tiers.poll() && shorter.is_done(); }));
  CHECK(subject.cache.probe(run_of(20)) == 16);
  CHECK((!leader.is_done() && !longer.is_done()));
  leader = {};
  gate.set_value();
  subject.tiers.wait();
  CHECK(longer.loaded_tokens() == 96);
  CHECK(subject.is_right(run_of(100)));
}

TEST_CASE("a store that stalls loses only its own writes, and still gets what is cached when it wakes") {
  std::promise<void> gate;
  tiered<> subject(small_config({}, 40 * block_bytes), patient, host_store({.bytes = 1 << 22}),
                   gated_store{gate.get_future(), true});
  for (int number = 0; number < 100; ++number) {
    subject.remember(run_of(64, number * 100));
    subject.tiers.store(run_of(64, number * 100));
    REQUIRE(comes_true([&] { return subject.tiers.poll() && subject.cache.statistics().used_blocks <= 8; }));
  }
  gate.set_value();
  subject.tiers.wait();
  CHECK(subject.totals(0).stored_blocks == 400);
  CHECK(subject.totals(1).stored_blocks == 40);
  CHECK(subject.totals(1).lost_blocks == 360);
  CHECK(subject.totals(0).errors + subject.totals(1).errors == 0);
}

TEST_CASE("a stalled store that is the only one holds no more than a quarter of the pool") {
  std::promise<void> gate;
  tiered<> subject(small_config({}, 40 * block_bytes), patient, gated_store{gate.get_future(), true});
  for (int number = 0; number < 30; ++number) {
    subject.remember(run_of(70, number * 100));
    subject.tiers.store(run_of(70, number * 100));
    subject.tiers.poll();
    REQUIRE(subject.cache.statistics().used_blocks <= 10);
  }
  gate.set_value();
  subject.tiers.wait();
  subject.flush();
  for (const int first : {0, 2900}) {
    CHECK(subject.fetch(run_of(70, first)) == 64);
    CHECK(subject.is_right(run_of(70, first)));
  }
}

TEST_CASE("in a roomy pool, writes need no further poll, and outlive the weights") {
  std::promise<void> gate;
  tiered subject(gated_store{gate.get_future(), true});
  subject.flush();  // a shortage that is over
  for (const int first : {0, 100}) {
    subject.remember(run_of(64, first));
    subject.tiers.store(run_of(64, first));
  }
  subject.tiers.poll();
  gate.set_value();
  if (GENERATE(false, true)) {
    subject.cache.invalidate();
    subject.tiers.wait();
  }
  CHECK(comes_true([&] { return subject.totals().stored_blocks == 8; }));
}

/// Blocks of 1 KiB, for thousands of prefixes.
cache_config tiny_config(std::size_t blocks) {
  return {.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = 16},
          .pool_bytes = blocks * 1024,
          .block_size = 16,
          .limits = {.sequences = 4}};
}

TEST_CASE("a store that is far behind gets every prefix that is still cached") {
  std::promise<void> gate;
  tiered<> subject(tiny_config(6000), patient,
                   gated_store{gate.get_future(), true, 0ms, host_store({.bytes = 1 << 24})});
  const bool polls = GENERATE(false, true);
  for (int number = 0; number < 5000; ++number) {
    subject.remember(run_of(16, number));
    subject.tiers.store(run_of(16, number));
    if (polls && number % 500 == 0) subject.tiers.poll();
  }
  if (!polls) subject.cache.invalidate();
  gate.set_value();
  subject.tiers.wait();
  CHECK(subject.totals().stored_blocks == 5000);
  CHECK(subject.totals().lost_blocks == 0);
}

TEST_CASE("a store that is far behind skips the prefixes that have left the pool") {
  std::promise<void> gate;
  tiered<> subject(tiny_config(40), patient, gated_store{gate.get_future(), true});
  const auto prompt_of = [](int number) { return joined(run_of(16), run_of(16, 100 + number)); };
  for (int number = 0; number < 4200; ++number) {
    subject.remember(prompt_of(number));
    subject.tiers.store(prompt_of(number));
    if (number % 10 == 0) subject.tiers.poll();
  }
  gate.set_value();
  subject.tiers.wait();
  CHECK(subject.totals().stored_blocks == 40);
  CHECK(subject.totals().lost_blocks > 8000);  // a skipped prefix counts whole, with its shared head
  subject.flush();
  CHECK(subject.fetch(prompt_of(4199)) == 32);
}

TEST_CASE("while the pool is short, an old write pins nothing, and holds up no newer one") {
  std::promise<void> gate;
  tiered<> subject(small_config(), {.identity = identity, .timeout = 1s, .rest = 0s},
                   gated_store{gate.get_future(), true});
  const auto poll_short = [&] {
    REQUIRE(!subject.cache.admit(run_of(16 * 40, 9000)));
    return subject.tiers.poll();
  };
  const sequence_id running = subject.start(run_of(64, 5000));
  for (const int first : {0, 100}) {
    subject.remember(run_of(64, first));
    subject.tiers.store(run_of(64, first));
  }
  poll_short();
  gate.set_value();
  std::this_thread::sleep_for(1100ms);
  REQUIRE(comes_true([&] { return !poll_short(); }));
  CHECK(subject.totals().stored_blocks <= 4);
  subject.cache.release(running);
  subject.keep(run_of(64, 200));
  subject.flush();
  CHECK(subject.fetch(run_of(64, 200)) == 64);
}

TEST_CASE("a write that was put off does not store the blocks of new weights") {
  std::promise<void> gate;
  tiered subject(host_store({.bytes = 1 << 20}), gated_store{gate.get_future(), true});
  subject.remember(run_of(64));
  subject.tiers.store(run_of(64));
  REQUIRE(comes_true([&] {
    subject.flush();
    return subject.tiers.poll() && subject.cache.statistics().used_blocks == 0;
  }));
  subject.cache.invalidate();
  subject.remember(run_of(64));
  gate.set_value();
  subject.tiers.wait();
  CHECK(subject.totals(1).stored_blocks == 0);
}

/// The store has room for six blocks.
void check_keeps_head(auto store) {
  tiered subject(std::move(store));
  const request_options options{.time_to_live = GENERATE(0h, 1h)};
  subject.keep(run_of(40, 5000));
  for (int round = 0; round < 2; ++round) {
    subject.keep(run_of(400), options);
    subject.flush();
    CHECK(subject.fetch(run_of(400)) == 96);
    CHECK(subject.totals().stored_blocks == 2 + 6);
  }
  CHECK(subject.is_right(run_of(400)));
  subject.keep(run_of(40, 6000));
  subject.flush();
  CHECK(subject.fetch(run_of(40, 6000)) == 32);
  CHECK(subject.fetch(run_of(400)) == 64);
  CHECK(subject.totals().last_error.empty());
}

TEST_CASE("a prefix larger than a store keeps its head there") {
  const scratch_folder folder;
  SECTION("in host memory") { check_keeps_head(host_store({.bytes = 40'000})); }
  SECTION("on disk") { check_keeps_head(folder.store(6 * 8192)); }
  SECTION("on a disk that fills first") {
    const call_watcher full(
        [&](std::string_view /*call*/, const fs::path& /*file*/) { return folder.files().size() > 6 ? ENOSPC : 0; });
    check_keeps_head(folder.store());
  }
}

}  // namespace
}  // namespace test::contention_cases
