#include <future>

#include "tier/gated_store.hpp"

namespace test::chain_cases {
namespace {

using namespace kvcache;

TEST_CASE("host memory is a store") { check_store(host_store({.bytes = 1 << 20})); }

TEMPLATE_TEST_CASE("a prefix comes back to the bit, in any layout, with its scales", "", kv<f16>, (kv<int8, int4>),
                   (latent<fp8_e4m3, bf16>)) {
  using enum block_layout;
  cache_config config = small_config(GENERATE(values<std::vector<int>>({{}, {24}, {24, 24, 0}})));
  config.model.head_size = 48;
  config.model.value_size = 32;
  const scratch_folder folder;
  config.layout = GENERATE(transposed_keys, token_major);
  tiered<TestType>(config, {.identity = identity}, folder.store()).keep(run_of(100));

  config.layout = GENERATE(transposed_keys, head_major, token_major);
  tiered<TestType> other(config, {.identity = identity}, folder.store());
  CHECK(other.fetch(run_of(40)) == 32);
  CHECK(other.fetch(run_of(100)) == 64);
  CHECK(other.cache.probe(run_of(100)) == 96);
  CHECK(other.answer(run_of(100)) == rig<TestType>(config).answer(run_of(100)));
}

TEMPLATE_TEST_CASE("interleaved codes are stored as a view reads them, and come back", "", kv<int8>, kv<int4>) {
  const layer_place place{.heads = {2, 2, 96, 96}};
  const detail::layer_layout<TestType> own(place.heads, 64, block_layout::interleaved);
  const detail::layer_layout<TestType> stored(place.heads, 64, block_layout::head_major);
  const detail::layer_description layer(place, 64, block_layout::interleaved, TestType());
  const detail::layer_codec codec(layer);
  std::vector<std::byte> block(layer.own_bytes);
  for (std::size_t i = 0; i < block.size(); ++i) block[i] = static_cast<std::byte>(i * i % 251 + 1);
  std::vector<std::byte> record(layer.stored_bytes);
  const int written = GENERATE(64, 21);
  codec.pack(block.data(), record.data(), written);

  const auto differences = [](const auto& from, const auto& to, int count) {
    int found = 0;
    for (int i = 0; i < 2 * 64 * from.packs(); ++i) {
      const auto code = [i](const auto& plane) { return *plane.pack(block_id{}, i % 2, i / 2 % 64, i / 128); };
      found += code(to) == (i / 2 % 64 < count ? code(from) : 0) ? 0 : 1;
    }
    return found;
  };
  REQUIRE((own.first_plane(block.data(), 0).is_interleaved && own.second_plane(block.data(), 0).is_interleaved));
  CHECK(differences(own.first_plane(block.data(), 0), stored.first_plane(record.data(), 0), written / 64 * 64) == 0);
  CHECK(differences(own.second_plane(block.data(), 0), stored.second_plane(record.data(), 0), written) == 0);
  std::vector<std::byte> back(block.size());
  codec.unpack(record.data(), back.data());
  CHECK((back == block) == (written == 64));
}

TEST_CASE("another model, shard, shape or format finds nothing") {
  const scratch_folder folder;
  tiered(folder.store()).keep(run_of(40));
  const auto found = [&](const model_identity& other, const cache_config& config = small_config()) {
    return tiered<>(config, {.identity = other}, folder.store()).fetch(run_of(40));
  };
  CHECK(found(identity) == 32);
  CHECK(found({.model = "test, with another RoPE scaling"}) == 0);
  CHECK(found({.model = "test", .shard = 1, .shards = 2}) == 0);
  CHECK(found(identity, small_config({100, 0})) == 0);
  CHECK(tiered<kv<int8, int4>>(folder.store()).fetch(run_of(40)) == 0);
  CHECK_THROWS_WITH(found({}), ContainsSubstring("need a model identity"));
}

TEST_CASE("a block is read from the first tier that has it whole, and a small tier keeps a prefix's head") {
  const scratch_folder folder;
  tiered subject(host_store({.bytes = 40'000}), folder.store());  // six blocks
  subject.keep(run_of(64));
  subject.keep(run_of(64, 100));
  subject.flush();
  CHECK(subject.fetch(run_of(32)) == 32);
  CHECK(subject.totals(1).loaded_blocks == 0);
  CHECK(subject.fetch(run_of(64)) == 32);
  CHECK(subject.totals(1).loaded_blocks == 2);
  CHECK(subject.is_right(run_of(64)));
  subject.keep(run_of(64));
  CHECK(subject.totals(1).stored_blocks == 8);
}

TEST_CASE("a load takes only the room that there is, and keeps a time to live") {
  const scratch_folder folder;
  tiered(folder.store()).keep(run_of(200), {.time_to_live = 1h});
  std::chrono::nanoseconds now{};
  cache_config config = small_config({}, 5 * 6144);
  config.prompts.clock = [&] { return now; };
  tiered<> small(config, {.identity = identity}, folder.store());
  CHECK(small.fetch(run_of(200)) == 80);
  now = 1h;
  CHECK(small.cache.probe(run_of(200)) == 0);
}

TEST_CASE("the blocks of a slow load are not handed out, and all come back when it is cancelled") {
  for (int round = 0; round < 100; ++round) {
    std::promise<void> gate;
    tiered subject(gated_store{gate.get_future()});
    subject.keep(run_of(64));
    subject.flush();
    prefix_load load = subject.tiers.fetch(run_of(64));
    REQUIRE(comes_true([&] { return subject.tiers.poll() && subject.totals().loaded_blocks == 1; }));
    CHECK(subject.cache.statistics().used_blocks == 4);
    subject.flush();

    if (round % 2 == 0) gate.set_value();
    load = {};
    subject.tiers.wait();
    CHECK(subject.cache.statistics().used_blocks == 0);
    const sequence_id id = subject.start(run_of(600, 1000));
    if (round % 2 != 0) gate.set_value();
    subject.tiers.store(run_of(600, 1000));  // which the store gets to after the rest of the load
    subject.tiers.wait();
    if (round < 4) CHECK(subject.contents(id) == rig<>().answer(run_of(600, 1000)));
  }
}

TEST_CASE("a tier that never answers costs a miss and an error, and hides no other") {
  std::promise<void> gate;
  const scratch_folder folder;
  tiered(folder.store()).keep(run_of(40));
  tiered<> subject(small_config(), {.identity = identity, .timeout = 500ms, .rest = 1h},
                   gated_store{gate.get_future(), true}, folder.store());
  CHECK(subject.fetch(run_of(40)) == 32);
  subject.keep(run_of(40, 100));
  CHECK(subject.totals(0).errors == 1);
  CHECK(subject.totals(0).last_error == "no answer in 500 ms");
  CHECK(subject.totals(1).stored_blocks == 2);
  gate.set_value();
}

TEST_CASE("a load that is too slow ends with what it has") {
  std::promise<void> gate;
  tiered<> subject(small_config(), {.identity = identity, .timeout = 60s, .longest_load = 1s},
                   gated_store{gate.get_future()});
  subject.keep(run_of(64));
  subject.flush();
  CHECK(subject.fetch(run_of(64)) == 16);
  CHECK(subject.totals().last_error == "too slow: a load took over 1000 ms");
  gate.set_value();
}

TEST_CASE("a store that is busy with another load is not silent, and a slow load yields to a request") {
  tiered<> subject(small_config({}, 128 * 6144), {.identity = identity, .timeout = 1s}, gated_store{.pace = 20ms});
  subject.keep(run_of(1600));
  subject.keep(run_of(20, 5000));
  subject.flush();
  const prefix_load first = subject.tiers.fetch(run_of(1600));
  REQUIRE(comes_true([&] { return subject.tiers.poll() && subject.totals().loaded_blocks > 0; }));
  SECTION("busy") {
    CHECK(subject.fetch(run_of(20, 5000)) == 16);
    CHECK(subject.totals().errors == 0);
  }
  SECTION("short of blocks") {
    REQUIRE(comes_true([&] { return subject.cache.admit(run_of(1000, 9000)) || !subject.tiers.poll(); }));
    CHECK(first.is_done());
    CHECK(subject.totals().last_error == "too slow: a load took over 1000 ms");
  }
}

TEST_CASE("a prompt of whole blocks is loaded with the window that its last block sees") {
  const scratch_folder folder;
  const cache_config config = small_config({32});
  tiered<kv<int8, int4>>(config, {.identity = identity}, folder.store()).keep(run_of(128));
  tiered<kv<int8, int4>> other(config, {.identity = identity}, folder.store());
  CHECK(other.fetch(run_of(128)) == 128);
  CHECK(other.cache.probe(run_of(128)) == 112);
}

TEST_CASE("a store drops the tail of a loaded prefix first") {
  tiered subject(host_store({.bytes = 40'000}));  // six blocks
  subject.keep(run_of(64));
  subject.flush();
  REQUIRE(subject.fetch(run_of(64)) == 64);
  subject.keep(run_of(64, 100));
  subject.flush();
  CHECK(subject.fetch(run_of(64)) == 32);
}

TEST_CASE("tiers do not outlive the weights") {
  std::promise<void> gate;
  tiered subject(gated_store{gate.get_future()});
  subject.keep(run_of(64));
  subject.flush();
  const prefix_load load = subject.tiers.fetch(run_of(64));
  subject.cache.invalidate();
  gate.set_value();
  subject.tiers.wait();
  CHECK(subject.cache.probe(run_of(64)) == 0);
  CHECK_THROWS_WITH(subject.tiers.store(run_of(64)), ContainsSubstring("make new tiers"));
}

TEST_CASE("transfers overlap requests in a small pool") {
  const scratch_folder folder;
  tiered<> subject(small_config({}, 30 * 6144), {.identity = identity, .timeout = 60s}, host_store({.bytes = 100'000}),
                   folder.store(300'000));
  std::vector<prefix_load> loads(3);
  for (int step = 0; step < 300; ++step) {
    const auto prompt_of = [](int number) {
      return run_of(40 + number % 50, static_cast<int>(mix(0, number) % 17) * 100);
    };
    loads[static_cast<std::size_t>(step % 3)] = subject.tiers.fetch(prompt_of(step + 2));
    REQUIRE(comes_true([&] { return !subject.tiers.poll() || subject.cache.statistics().used_blocks < 20; }));
    REQUIRE(subject.is_right(prompt_of(step)));
    subject.tiers.store(prompt_of(step));
  }
  subject.tiers.wait();
  CHECK(subject.cache.statistics().used_blocks == 0);
  CHECK(subject.totals(0).loaded_blocks + subject.totals(1).loaded_blocks > 0);
  CHECK(subject.totals(0).errors + subject.totals(1).errors == 0);
}

}  // namespace
}  // namespace test::chain_cases
