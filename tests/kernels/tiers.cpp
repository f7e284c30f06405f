#include <kvcache/tiers.hpp>

#include "support/mixed_model.hpp"
#include "support/session.hpp"
#include "support/toy_engine.hpp"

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

/// Moves a sequence out of the pool, writes other tokens over all that it had, and brings it back: saved, or else as a
/// prefix from a tier.
kvcache::sequence_id moved_out_and_back(toy_engine& engine, kvcache::sequence_id id, const tokens& prompt,
                                        bool is_saved) {
  kvcache::tiers tiers(engine.cache, {.identity = mixed_identity, .timeout = std::chrono::minutes(1)});
  tiers.add(kvcache::host_store({.bytes = 4 << 20}));
  const std::vector<std::byte> saved = kvcache::save_sequence(engine.cache, id, {mixed_identity});
  engine.cache.release(id);
  tiers.store(prompt);
  tiers.wait();

  const kvcache::sequence_id filler = engine.cache.admit({}, {.do_not_cache = true}).value().id;
  const tokens others = run_of(engine.cache.view().layer(0).block_size, 900);
  while (engine.cache.reserve(filler, others.size())) {
    engine.run({others});
    engine.cache.commit(filler, others);
  }
  engine.cache.release(filler);
  REQUIRE(engine.cache.probe(prompt) == 0);
  if (is_saved) return kvcache::restore_sequence(engine.cache, saved, {mixed_identity}).value();

  const kvcache::prefix_load load = tiers.fetch(prompt);
  tiers.wait();
  REQUIRE(load.loaded_tokens() == prompt.size() / others.size() * others.size());
  return engine.prefill(prompt);
}

TEST_CASE("states and index keys come back from a tier and from a saved sequence") {
  const kvcache::model_shape model{.layer_specs = {{2, 1, 64, 0, {}, -1, {20, 3, kvcache::index_format::fp8}},
                                                   {.recurrent = {10, 816}, .convolution = {4, 12}}}};
  toy_engine engine("f16", {.model = model, .block_size = 16}, 12);
  const kvcache::sequence_id before = engine.prefill(run_of(37));
  const std::vector<float> entries = engine.entries(before, 0, {0, 12});
  const kvcache::sequence_id id = moved_out_and_back(engine, before, run_of(37), GENERATE(false, true));
  CHECK(engine.feed(id, {37}) == toy_state::of(run_of(38)));
  CHECK(engine.entries(id, 0, {0, 12}) == entries);
}

TEST_CASE("selective reading gives the same bits after a load or a restore") {
  const std::string storage = GENERATE("f16", "int4");
  const bool is_saved = GENERATE(false, true);
  CAPTURE(storage, is_saved);
  const tokens prompt = run_of(309);
  const auto engine_for = [&](float share) {
    return toy_engine(storage, {.model = {1, 2, 1, 64}, .block_size = 32, .reading = {share, 64}}, 36);
  };
  // The steps fill a run and a block that the prompt began.
  const auto decode = [](toy_engine& engine, kvcache::sequence_id id) {
    std::vector<std::vector<float>> outputs;
    for (const tokens& more : {run_of(1), run_of(11), run_of(1)}) {
      REQUIRE(engine.cache.reserve(id, more.size()));
      const kvcache::batch_view batch = engine.cache.prepare(engine.device->stream());
      toy_step(*engine.device, engine.cache.plan(), batch, {more}).run(engine.cache.view());
      const std::span<float> output = engine.floats(128 * static_cast<int>(more.size()));
      attend(engine.device->context(), engine.cache.view().layer(0), batch,
             engine.device->upload(noise(output.size(), 3)), output);
      outputs.push_back(engine.device->download(output));
      engine.cache.commit(id, more);
    }
    return outputs;
  };
  toy_engine cold = engine_for(0.4F);
  const auto expected = decode(cold, cold.prefill(prompt));
  toy_engine full = engine_for(1);
  REQUIRE(decode(full, full.prefill(prompt)).back() != expected.back());

  toy_engine engine = engine_for(0.4F);
  CHECK(decode(engine, moved_out_and_back(engine, engine.prefill(prompt), prompt, is_saved)) == expected);
}

}  // namespace
}  // namespace test
