// Tiers and saved sequences of a pool that has slow memory.

#include "tier/gated_store.hpp"
#include "tier/hybrid.hpp"

namespace test::hybrid_cases {
namespace {

/// With summaries, and a fast region that has room for a state and a few blocks.
[[nodiscard]] cache_config with_slow_memory(const scratch_folder& folder) {
  cache_config config = hybrid_config(16);
  config.reading = {.share = 0.5F, .min_tokens = 512};
  config.pool_bytes = 8 * cache<kv<f16>>::block_bytes(config);
  config.slow_memory = {.bytes = 1 << 19, .folder = folder.path.string()};
  return config;
}

[[nodiscard]] cache_config all_fast(cache_config config) {
  config.pool_bytes = std::exchange(config.slow_memory, {}).bytes;
  return config;
}

TEST_CASE("blocks go to and from a tier while others move between fast and slow memory") {
  const scratch_folder folder;
  const cache_config config = with_slow_memory(folder);
  std::promise<void> gate;
  const bool waits_to_write = GENERATE(true, false);
  tiered<> subject(config, patient, gated_store{gate.get_future().share(), waits_to_write});
  subject.remember(run_of(100));
  subject.tiers.store(run_of(100));
  prefix_load load;
  if (!waits_to_write) {
    subject.tiers.wait();
    subject.flush();
    load = subject.tiers.fetch(run_of(100));
    while (subject.totals().loaded_blocks == 0) subject.tiers.poll();
  }
  const sequence_id other = subject.start(run_of(1, 500));
  for (int length = 10; length < 300; length += 9) subject.run(other, run_of(length, 500));
  gate.set_value();
  subject.tiers.wait();
  CHECK(subject.cache.statistics().moved_blocks > 0);
  rig<> cold(all_fast(config));
  CHECK(subject.contents(other) == cold.contents(cold.start(run_of(298, 500))));
  subject.cache.release(other);

  if (waits_to_write) {
    subject.remember(run_of(static_cast<int>(subject.cache.statistics().blocks - 4) * 16, 900), {.do_not_cache = true});
    subject.flush();
    REQUIRE(subject.fetch(run_of(100)) == 96);
  }
  CHECK(subject.cache.probe(run_of(100)) == 96);
  CHECK(subject.answer(run_of(100)) == cold.answer(run_of(100)));
}

TEST_CASE("a sequence is saved and restored alike, wherever its blocks live") {
  const scratch_folder folder;
  rig<> split(with_slow_memory(folder));
  rig<> whole(all_fast(with_slow_memory(folder)));
  const sequence_id id = split.start(run_of(1));
  for (int length = 10; length <= 199; length += 9) split.run(id, run_of(length));
  REQUIRE(split.cache.statistics().moved_blocks > 0);
  const sequence_id same = whole.start(run_of(199));
  const std::vector<std::byte> saved = save_sequence(split.cache, id, owner);
  CHECK(saved == save_sequence(whole.cache, same, owner));

  const sequence_id copy = restore_sequence(split.cache, saved, owner).value();
  for (int length = 208; length < 300; length += 9) {
    split.run(copy, run_of(length));
    whole.run(same, run_of(length));
  }
  CHECK(split.contents(copy) == whole.contents(same));
  CHECK(split.states == whole.states);
}

}  // namespace
}  // namespace test::hybrid_cases
