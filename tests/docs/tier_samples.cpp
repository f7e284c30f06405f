// The code samples of docs/tiers.md. They are built with the tiers' tests.

#include <kvcache/tier/remote_store.hpp>

#include "tier/support.hpp"

namespace test::tier_samples {
namespace {

[[maybe_unused]] void add_server(kvcache::tiers& tiers) {
  tiers.add(kvcache::remote_store({.url = "valkeys://user:password@cache.example:6379"}));
}

TEST_CASE("the sample tiers keep a prompt, and the sample sequence is swapped") {
  const scratch_folder scratch;
  const fs::path& folder = scratch.path;
  rig engine;
  auto& cache = engine.cache;
  const tokens prompt = run_of(40);

  kvcache::tiers tiers(cache, {.identity = {.model = "my-model, revision 5f0b02c"}});
  tiers.add(kvcache::host_store({.bytes = 64 << 20}));
  tiers.add(kvcache::disk_store({.folder = folder, .bytes = 1 << 30}));

  const kvcache::prefix_load load = tiers.fetch(prompt, {.salt = "tenant 7"});
  while (!load.is_done()) tiers.poll();  // an engine runs its other requests meanwhile
  const kvcache::sequence_id id = cache.admit(prompt, {.salt = "tenant 7"}).value().id;
  engine.step(id, prompt);  // prepare, write, attend and commit
  tiers.store(prompt, {.salt = "tenant 7"});

  const kvcache::sequence_owner owner{.identity = {.model = "my-model, revision 5f0b02c"}, .salt = "tenant 7"};
  const std::vector<std::byte> saved = kvcache::save_sequence(cache, id, owner);
  cache.release(id);
  const std::optional<kvcache::sequence_id> resumed = kvcache::restore_sequence(cache, saved, owner);

  tiers.wait();
  CHECK(tiers.statistics()[1].stored_blocks == 2);
  CHECK(cache.length(resumed.value()) == 40);
}

}  // namespace
}  // namespace test::tier_samples
