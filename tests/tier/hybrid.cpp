// Stored prefixes that need version 2 of the format: index planes, checkpoints, bidirectional spans and encoders.

#include "tier/hybrid.hpp"

#include <map>

namespace test::hybrid_cases {
namespace {

/// A folder's files, by the version and the kind in their headers.
[[nodiscard]] std::multimap<std::pair<int, int>, fs::path> records_in(const scratch_folder& folder) {
  std::multimap<std::pair<int, int>, fs::path> records;
  for (const fs::path& file : folder.files()) {
    const std::string bytes = read_file(file);
    records.emplace(std::pair<int, int>(bytes.at(8), bytes.at(12)), file);
  }
  return records;
}
constexpr std::pair old_block(1, 1);
constexpr std::pair new_block(2, 1);
constexpr std::pair checkpoint(2, 3);

/// Leaves keys and values for 12 tokens in the folder, and states at 4 and 12.
void keep_two_checkpoints(const scratch_folder& folder, const request_options& options = {}) {
  tiered<> first(hybrid_config(), patient, folder.store());
  first.remember(run_of(5), options);
  first.keep(run_of(13), options);
  REQUIRE(records_in(folder).count(new_block) == 3);
  REQUIRE(records_in(folder).count(checkpoint) == 2);
}

TEST_CASE("a load ends at the last checkpoint that the prompt can use, and reads nothing else") {
  const scratch_folder folder;
  keep_two_checkpoints(folder);
  const auto [prompt, hit] = GENERATE(table<tokens, std::size_t>(
      {{joined(run_of(10), run_of(3, 50)), 4}, {run_of(12), 4}, {run_of(13), 12}, {run_of(30), 12}, {run_of(4), 0}}));
  tiered<> subject(hybrid_config(), patient, folder.store());
  CHECK(subject.fetch(prompt) == hit);
  CHECK(subject.cache.probe(prompt) == hit);
  CHECK(subject.totals().loaded_blocks == (hit == 0 ? 0 : hit / 4 + 1));
  CHECK(subject.fetch(prompt) == 0);
  CHECK(subject.answer(prompt) == rig<>(hybrid_config()).answer(prompt));
  CHECK(subject.totals().errors == 0);
}

TEST_CASE("without a checkpoint, no block is loaded") {
  const scratch_folder folder;
  keep_two_checkpoints(folder);
  for (const auto& [kind, file] : records_in(folder)) {
    if (kind == checkpoint) fs::remove(file);
  }
  tiered<> subject(hybrid_config(), patient, folder.store());
  CHECK(subject.fetch(run_of(13)) == 0);
  CHECK(subject.totals().loaded_blocks == 0);
}

TEST_CASE("a hit may have its blocks in the pool or one store, and its checkpoint in another") {
  const scratch_folder blocks;
  const scratch_folder states;
  keep_two_checkpoints(blocks);
  fs::create_directory(states.path / "blocks");
  for (const auto& [kind, file] : records_in(blocks)) {
    if (kind == checkpoint) fs::rename(file, states.path / "blocks" / file.filename());
  }
  tiered<> subject(hybrid_config(), patient, blocks.store(), states.store());
  const bool has_blocks = GENERATE(false, true);
  if (has_blocks) subject.remember(run_of(18));  // with a checkpoint at 16 alone
  REQUIRE(subject.cache.probe(run_of(13)) == 0);
  CHECK(subject.fetch(run_of(13)) == 12);
  CHECK(subject.totals(0).loaded_blocks == (has_blocks ? 0U : 3U));
  CHECK(subject.totals(1).loaded_blocks == 1);
  CHECK(subject.answer(run_of(13)) == rig<>(hybrid_config()).answer(run_of(13)));
}

TEST_CASE("stored checkpoints obey salts and expiry") {
  const scratch_folder folder;
  keep_two_checkpoints(folder, {.salt = "a", .time_to_live = 1h});
  cache_config config = hybrid_config();
  std::chrono::nanoseconds now{};
  config.prompts.clock = [&] { return now; };
  tiered<> subject(config, patient, folder.store());
  CHECK(subject.fetch(run_of(13)) == 0);
  CHECK(subject.fetch(run_of(13), {.salt = "a"}) == 12);
  now += 61min;
  subject.cache.prepare();
  CHECK(subject.cache.statistics().free_blocks == subject.cache.statistics().blocks);

  for (const auto& [kind, file] : records_in(folder)) {
    REQUIRE(file.extension() == ".kvt");
    if (kind == checkpoint) fs::last_write_time(file, fs::file_time_type::clock::now() - 1s);
  }
  CHECK(subject.fetch(run_of(13), {.salt = "a"}) == 0);
}

TEST_CASE("a damaged checkpoint is a counted miss, and the next load takes the one before it") {
  const scratch_folder folder;
  tiered<> first(hybrid_config(), patient, folder.store());
  first.keep(run_of(13));
  const fs::path last = records_in(folder).find(checkpoint)->second;
  first.keep(run_of(5));
  std::string bytes = read_file(last);
  bytes.at(100) ^= 1;
  std::ofstream(last, std::ios::binary) << bytes;

  tiered<> subject(hybrid_config(), patient, folder.store());
  CHECK(subject.fetch(run_of(13)) == 0);
  CHECK_THAT(subject.totals().last_error, ContainsSubstring("checkpoint ") && ContainsSubstring("checksum is wrong"));
  CHECK(subject.cache.statistics().free_blocks == subject.cache.statistics().blocks);
  CHECK(subject.fetch(run_of(13)) == 4);
}

TEST_CASE("a load takes the last checkpoint for which the pool has room") {
  const scratch_folder folder;
  tiered<>(spaced(8), patient, folder.store()).keep(run_of(41));
  tiered<> subject(hybrid_config(), patient, folder.store());
  const auto take = [&](sequence_id id) { return subject.cache.reserve(id, 4); };
  const auto used = [&] { return subject.cache.statistics().used_blocks; };
  const sequence_id filler = subject.cache.admit({}).value().id;
  REQUIRE(take(filler));
  const std::size_t state_and_block = used();
  REQUIRE(take(filler));
  const std::size_t room = state_and_block + 4 * (used() - state_and_block);  // for 20 tokens, or a few more
  while (subject.cache.statistics().free_blocks > room) REQUIRE(take(filler));
  const prefix_load load = subject.tiers.fetch(run_of(41));
  subject.tiers.wait();
  CHECK(load.loaded_tokens() == 16);
}

TEST_CASE("loads that share blocks read them once, and each its own checkpoint") {
  const scratch_folder folder;
  keep_two_checkpoints(folder);
  tiered<> subject(hybrid_config(), patient, folder.store());
  const std::array loads{subject.tiers.fetch(run_of(13)), subject.tiers.fetch(run_of(7)),
                         subject.tiers.fetch(run_of(14))};
  subject.tiers.wait();
  CHECK(loads[0].loaded_tokens() == 12);
  CHECK(loads[1].loaded_tokens() == 4);
  CHECK(loads[2].loaded_tokens() == 12);
  CHECK(subject.totals().loaded_blocks == 3 + 2);
}

TEST_CASE("an answer's checkpoint is stored as it was, while its sequence goes on") {
  const scratch_folder folder;
  tiered<> first(hybrid_config(), patient, folder.store());
  const sequence_id id = first.start(run_of(6));
  for (int length = 7; length <= 21; ++length) {
    first.run(id, run_of(length));
    if (length == 12) first.tiers.store(run_of(12));
  }
  first.tiers.wait();
  tiered<> second(hybrid_config(), patient, folder.store());
  CHECK(second.fetch(run_of(21)) == 12);
  CHECK(second.answer(run_of(21)) == rig<>(hybrid_config()).answer(run_of(21)));
}

TEST_CASE("transfers do not keep a conversation's old checkpoints in the pool") {
  const auto hits = [](bool has_transfers) {
    tiered<> subject(hybrid_config(), patient, host_store({.bytes = 1 << 20}));
    for (const int length : {5, 13, 21}) subject.remember(run_of(length));
    if (has_transfers) {
      subject.tiers.store(run_of(21));
      REQUIRE(subject.fetch(run_of(21)) == 0);
    }
    const sequence_id filler = subject.cache.admit({}).value().id;
    while (subject.cache.statistics().reclaimed_blocks == 0) REQUIRE(subject.cache.reserve(filler, 4));
    return std::array{subject.cache.probe(run_of(5)), subject.cache.probe(run_of(21))};
  };
  CHECK(hits(false) == std::array<std::size_t, 2>{0, 20});
  CHECK(hits(true) == hits(false));
}

TEST_CASE("in a small pool with transfers under way, every request gets the answer of a cold run") {
  cache_config config = spaced(12, hybrid_config(4, GENERATE(keep_rule(), keep_rule(keep_window{24}))));
  rig<> cold(config);
  config.pool_bytes = 72 * cold.cache.block_bytes();
  tiered<> subject(config, patient, host_store({.bytes = 1 << 20}));
  std::vector<prefix_load> loads;
  for (int turn = 0; turn < 60; ++turn) {
    const auto below = [&](int limit, std::uint64_t salt) {
      return static_cast<int>(mix(salt, turn) % static_cast<std::uint64_t>(limit));
    };
    const tokens prompt = joined(run_of(8 * below(3, 1), 100 * below(3, 2)), run_of(1 + below(24, 3), below(2, 4)));
    loads.push_back(subject.tiers.fetch(prompt));
    below(3, 5) == 0 ? static_cast<void>(subject.tiers.poll()) : subject.tiers.wait();
    while (subject.cache.statistics().used_blocks > 24) subject.tiers.poll();
    REQUIRE(subject.answer(prompt) == cold.answer(prompt, {.salt = std::to_string(turn)}));
    subject.tiers.store(prompt);
  }
  subject.tiers.wait();
  CHECK(std::ranges::count_if(loads, [](const prefix_load& each) { return each.loaded_tokens() > 0; }) > 5);
  CHECK(subject.totals().errors == 0);
  CHECK(subject.cache.statistics().used_blocks == 0);
}

/// Into another layout, and a pool that is full of NaN.
template <class Storage>
void check_loads_exactly(cache_config config) {
  const scratch_folder folder;
  config.layout = GENERATE(block_layout::native, block_layout::head_major);
  tiered<Storage>(config, patient, folder.store()).keep(run_of(70));
  struct alignas(64) line {
    std::array<std::byte, 64> bytes;
  };
  std::vector<line> memory(std::exchange(config.pool_bytes, 0) / sizeof(line));
  config.memory = std::as_writable_bytes(std::span(memory));
  config.layout = GENERATE(block_layout::token_major, block_layout::head_major);
  const std::vector<float> cold = rig<Storage>(config).answer(run_of(75));
  tiered<Storage> subject(config, patient, folder.store());
  std::ranges::fill(config.memory, std::byte{0xff});
  CHECK(subject.fetch(run_of(75)) == (config.block_size == 4 ? 68 : 64));
  CHECK(subject.answer(run_of(75)) == cold);
}

TEST_CASE("index keys and states come back from a tier as a cold run has them") {
  const keep_rule rule = GENERATE(keep_rule(), keep_rule(keep_window{24}));
  SECTION("in f16") { check_loads_exactly<kv<f16>>(hybrid_config(4, rule)); }
  SECTION("with staged keys") { check_loads_exactly<quantized>(hybrid_config(16, rule)); }
}

TEST_CASE("index keys survive a tier, a fork and an append") {
  cache_config config = hybrid_config();
  config.model.layer_specs.erase(config.model.layer_specs.begin() + 1);
  config.model.layer_specs[1].recurrent = {};
  tiered<> subject(config, patient, host_store({.bytes = 1 << 20}));
  subject.keep(run_of(12));
  subject.remember(run_of(static_cast<int>(subject.cache.statistics().blocks) * 4, 900), {.do_not_cache = true});
  REQUIRE(subject.fetch(run_of(12)) == 12);
  const sequence_id parent = subject.start(run_of(10));
  const sequence_id child = subject.cache.fork(parent).value();
  const tokens longer = joined(run_of(10), run_of(9, 40));
  subject.run(child, longer);
  rig<> cold(config);
  CHECK(subject.contents(child) == cold.contents(cold.start(longer)));
}

TEST_CASE("a load never ends inside a bidirectional span, whose blocks have keys of their own") {
  const std::vector<media_range> image{{20, 40, "image", true}};
  const std::vector<media_range> causal{{20, 40, "image"}};
  const scratch_folder folder;
  tiered(folder.store()).keep(run_of(45), {.media = image});
  CHECK(records_in(folder).count(old_block) == 1);
  CHECK(records_in(folder).count(new_block) == 1);
  CHECK(tiered(folder.store()).fetch(run_of(70), {.media = image}) == 16);

  tiered(folder.store()).keep(run_of(70), {.media = image});
  CHECK(tiered(folder.store()).fetch(run_of(70), {.media = image}) == 64);
  CHECK(tiered(folder.store()).fetch(run_of(70), {.media = causal}) == 16);

  const std::vector<media_range> last{{20, 48, "image", true}};
  tiered(folder.store()).keep(run_of(48), {.media = last});
  CHECK(tiered(folder.store()).fetch(run_of(48), {.media = last}) == 16);
  CHECK(tiered(folder.store()).fetch(run_of(49), {.media = last}) == 48);
}

TEST_CASE("an encoder's keys come back whole, so that it need not run") {
  const int length = GENERATE(9, 32, 41);
  const tokens input(static_cast<std::size_t>(length), 1);
  const std::vector<media_range> audio{{0, length, "audio", GENERATE(false, true)}};
  const std::vector<media_range> other{{0, length, "other"}};
  const request_options options{.media = audio, .is_encoder = true};
  tiered subject(host_store({.bytes = 1 << 20}));
  subject.keep(input, options);
  subject.flush();
  CHECK(subject.fetch(input, {.media = other, .is_encoder = true}) == 0);
  CHECK(subject.fetch(input, options) == input.size());
  const admission admitted = subject.cache.admit(input, options).value();
  CHECK(admitted.cached_tokens == input.size());
  rig cold;
  CHECK(subject.contents(admitted.id) == cold.contents(cold.start(input, options)));
}

// Every release must open these files. Never change them.
TEST_CASE("the files of format version 2 open") {
  const scratch_folder folder;
  fs::copy(fs::path(KVCACHE_TESTS) / "tier/fixtures/version-2", folder.path, fs::copy_options::recursive);
  const std::vector<media_range> image{{3, 7, "image", true}};
  tiered<> hybrid(hybrid_config(), patient, folder.store());
  CHECK(hybrid.fetch(run_of(10), {.media = image}) == 8);
  rig<> cold(hybrid_config());
  CHECK(hybrid.answer(run_of(10), {.media = image}) == cold.answer(run_of(10)));

  const sequence_id restored = restore_sequence(hybrid.cache, folder.path / "hybrid.kv", owner).value();
  hybrid.run(restored, run_of(14));
  CHECK(hybrid.contents(restored) == cold.contents(cold.start(run_of(14))));
  CHECK(hybrid.states == cold.states);

  const std::vector<media_range> audio{{0, 5, "audio"}};
  tiered<> selective(selective_config(), patient, folder.store());
  CHECK(selective.fetch(run_of(5), {.media = audio, .is_encoder = true}) == 5);
  const sequence_id reader = restore_sequence(selective.cache, folder.path / "selective.kv", owner).value();
  CHECK(selective.contents(reader) == selective.contents(selective.start(run_of(20))));
}

}  // namespace
}  // namespace test::hybrid_cases
