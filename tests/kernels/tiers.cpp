#include <kvcache/tiers.hpp>

#include "support/mixed_model.hpp"
#include "support/session.hpp"

namespace test {
namespace {

const kvcache::model_identity mixed_identity{.model = "mixed"};

TEST_CASE("layers of different shapes and rules equal the reference after a round trip through a tier") {
  const storage_kind storage = GENERATE(storage_kind{number::f16}, storage_kind{number::int8});
  session run({.model = mixed_model, .storage = storage, .blocks = 96}, variants().back());
  kvcache::tiers tiers(run.cache(), {.identity = mixed_identity, .timeout = std::chrono::minutes(1)});
  tiers.add(kvcache::host_store({.bytes = 4 << 20}));
  const auto first = run.admit(run_of(70)).id;
  run.fill();
  run.cache().release(first);
  tiers.store(run_of(70));
  tiers.wait();

  const auto filler = run.cache().admit({}, {}).value().id;
  while (run.cache().reserve(filler, 16)) {
  }
  run.cache().release(filler);
  const kvcache::prefix_load load = tiers.fetch(run_of(70));
  tiers.wait();
  CHECK(load.loaded_tokens() == 64);
  CHECK(run.admit(run_of(70)).cached_tokens == 64);
  run.step();
}

TEST_CASE("such a sequence is restored into another layout, and goes on equal to the reference") {
  const storage_kind storage = GENERATE(storage_kind{number::f16}, storage_kind{number::int8});
  session before({.model = mixed_model, .storage = storage}, variants().back());
  const auto saved_id = before.admit(run_of(75)).id;
  before.fill();
  const std::vector<std::byte> saved = kvcache::save_sequence(before.cache(), saved_id, {mixed_identity});

  session after({.model = mixed_model, .storage = storage, .layout = kvcache::block_layout::token_major},
                variants().back());
  after.cache().prepare();  // names the stream, on which the test's pool is still being filled
  const auto id = kvcache::restore_sequence(after.cache(), saved, {mixed_identity}).value();
  after.adopt(id, run_of(75));
  after.append(id, run_of(7, 100));
  after.step();

  kvcache::model_shape other = mixed_model;
  other.layer_specs[2].keeps = other.layer_specs[5].keeps = kvcache::keep_window{40};
  CHECK_THROWS_AS(kvcache::restore_sequence(*make_cache({.model = other, .storage = storage}, variants().back()), saved,
                                            {mixed_identity}),
                  kvcache::store_error);
}

}  // namespace
}  // namespace test
