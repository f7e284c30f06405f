// What needs version 2 of the stored format: index planes, states, bidirectional spans, encoders and selective reading.

#include <map>

#include "tier/gated_store.hpp"

namespace test::hybrid_cases {
namespace {

using namespace kvcache;
using quantized = kv<int8, int4>;

const sequence_owner owner{.identity = identity, .salt = "a"};
const tiers_config patient{.identity = identity, .timeout = 60s, .rest = 0s};

[[nodiscard]] cache_config spaced(std::size_t spacing, cache_config config = hybrid_config()) {
  config.prompts.checkpoint_spacing = spacing;
  return config;
}

[[nodiscard]] int version_of(std::span<const std::byte> record) { return std::to_integer<int>(record[8]); }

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

/// The record with other bytes at `offset`, and a right checksum.
[[nodiscard]] std::vector<std::byte> patched(std::vector<std::byte> record, std::size_t offset, std::int32_t value) {
  std::memcpy(&record.at(offset), &value, sizeof value);
  const std::uint64_t checksum = XXH3_64bits(record.data(), record.size() - 8);
  std::memcpy(&record[record.size() - 8], &checksum, 8);
  return record;
}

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

/// Into other blocks, another layout and a used pool.
template <class Storage, class Eviction = lru>
void check_resumes(cache_config config, const auto&... allowance) {
  rig<Storage, Eviction> first(config, Eviction(allowance...));
  int length = GENERATE(0, 5, 32, 101);
  const sequence_id id = first.start(run_of(length));
  config.layout = block_layout::token_major;
  rig<Storage, Eviction> second(config, Eviction(allowance...));
  second.remember(run_of(40, 500), {.do_not_cache = true});
  const std::vector<std::byte> saved = save_sequence(first.cache, id, owner);
  CHECK(version_of(saved) == 2);
  const sequence_id copy = restore_sequence(second.cache, saved, owner).value();
  CHECK(save_sequence(second.cache, copy, owner) == saved);
  for (const int added : {1, 7, 12}) {
    first.run(id, run_of(length += added));
    second.run(copy, run_of(length));
    REQUIRE(second.states == first.states);
    REQUIRE(second.contents(copy) == first.contents(id));
  }
  std::uint32_t expected = 0;
  for (const token_id token : run_of(length)) expected = 3 * expected + static_cast<std::uint32_t>(token);
  CHECK(second.states.at(0) == expected);
  second.cache.release(copy);
  CHECK(second.cache.statistics().free_blocks == second.cache.statistics().blocks);
}

TEST_CASE("a restored sequence has its states and index keys, and goes on as the saved one does") {
  SECTION("in f16") { check_resumes<kv<f16>>(hybrid_config()); }
  SECTION("with staged keys and a window") { check_resumes<quantized>(hybrid_config(16, keep_window{24})); }
  SECTION("with a budget") {
    check_resumes<quantized, budget<>>(hybrid_config(16), token_budget{.tokens = 80, .recent = 4});
  }
}

TEST_CASE("a saved state is the same in any pool, and holds nothing that another request left") {
  rig<> clean(hybrid_config());
  const std::vector<std::byte> saved = save_sequence(clean.cache, clean.start(run_of(22)), owner);
  const auto state = std::as_bytes(std::span(clean.states));
  CHECK(std::ranges::equal(std::span(saved).last(state.size() + 8).first(state.size()), state));

  rig<quantized> larger(hybrid_config(16));
  REQUIRE(larger.cache.block_bytes() != clean.cache.block_bytes());
  const std::vector<std::byte> other = save_sequence(larger.cache, larger.start(run_of(22)), owner);
  CHECK(std::ranges::equal(std::span(other).last(state.size() + 8).first(state.size()), state));

  rig<> used(hybrid_config());
  used.remember(run_of(64, 700), {.do_not_cache = true});
  const sequence_id id = used.start(run_of(22));
  CHECK(save_sequence(used.cache, id, owner) == saved);
  const sequence_id child = used.cache.fork(id).value();
  REQUIRE(used.cache.reserve(child, 1));
  used.cache.truncate(child, 22);  // its state still waits for its copy
  CHECK(save_sequence(used.cache, child, owner) == saved);
}

TEST_CASE("a sequence that is saved before a bidirectional span still has it") {
  const std::vector<media_range> image{{20, 24, "image", true}};
  rig first;
  const std::vector<std::byte> saved =
      save_sequence(first.cache, first.start(run_of(30), {.media = image, .chunk = 19}), owner);
  rig second;
  const sequence_id id = restore_sequence(second.cache, saved, owner).value();
  CHECK_THROWS_WITH(second.cache.reserve(id, 3), ContainsSubstring("see each other"));
  REQUIRE(second.cache.reserve(id, 6));
  CHECK(std::ranges::equal(second.cache.prepare().mask_positions, std::array{19, 23, 23, 23, 23, 24}));
}

TEST_CASE("an encoder and its decoder are saved apart, and joined again") {
  const int length = GENERATE(64, 70);
  const std::vector<media_range> audio{{0, length, "audio"}};
  const request_options options{.media = audio, .is_encoder = true};
  const token_budget allowance{.tokens = 48, .recent = 4};
  rig<quantized, budget<>> first(small_config(), budget<>(allowance));
  const sequence_id encoder = first.start(run_of(length), options);
  const sequence_id decoder = first.start(run_of(3), {.cache_up_to = 0});
  first.cache.attach_encoder(decoder, encoder);

  rig<quantized, budget<>> second(small_config(), budget<>(allowance));
  const auto moved = [&](sequence_id id) {
    return restore_sequence(second.cache, save_sequence(first.cache, id, owner), owner).value();
  };
  const sequence_id new_decoder = moved(decoder);
  const sequence_id new_encoder = moved(encoder);
  second.cache.attach_encoder(new_decoder, new_encoder);
  CHECK(second.contents(new_encoder) == first.contents(encoder));
  CHECK(second.cache.probe(run_of(length), options) == 0);
  REQUIRE(second.cache.reserve(new_decoder, 1));
  CHECK(second.cache.prepare().encoder_rows[0].length == length);
}

TEST_CASE("a sequence reads selectively from where it did, and only under the same share") {
  rig first(selective_config());
  const auto saved = save_sequence(first.cache, first.start(run_of(40), {.full_read_tokens = 21}), owner);
  rig second(selective_config());
  REQUIRE(second.cache.reserve(restore_sequence(second.cache, saved, owner).value(), 1));
  CHECK(second.cache.prepare().rows[0].selective_from == 21);

  cache_config config = selective_config();
  config.reading = GENERATE(values<selective_reading>({{0.5F, 16}, {0.25F, 32}, {1, 16}}));
  rig other(config);
  CHECK_THROWS_WITH(restore_sequence(other.cache, saved, owner), ContainsSubstring("another share or min_tokens"));
}

TEST_CASE("a saved sequence that does not suit the model, or is unsound, is an error and changes nothing") {
  const std::vector<media_range> image{{2, 5, "image", true}};
  rig<> subject(hybrid_config());
  const auto saved = save_sequence(subject.cache, subject.start(run_of(9), {.media = image}), owner);
  const cache_statistics before = subject.cache.statistics();
  const auto [offset, value, cause] = GENERATE(table<std::size_t, std::int32_t, const char*>({
      {8, 1, "version 1, which cannot hold"},
      {8, 3, "reads versions up to 2"},
      {12, 3, "not a saved sequence"},
      {64, -1, "selectively from an impossible position"},
      {64, 5, "with selective reading"},
      {80, 1000, "impossible media range"},
      {88, 2, "impossible media range"},
      {92, 0, "impossible position"},
  }));
  CHECK_THROWS_WITH(restore_sequence(subject.cache, patched(saved, offset, value), owner), ContainsSubstring(cause));
  CHECK(subject.cache.statistics() == before);
}

TEST_CASE("nothing is loaded or restored into a model with other states or index planes") {
  const scratch_folder folder;
  tiered<> first(hybrid_config(), patient, folder.store());
  first.keep(run_of(9));
  const auto saved = save_sequence(first.cache, first.start(run_of(9)), owner);
  cache_config config = hybrid_config();
  std::vector<layer_spec>& layers = config.model.layer_specs;
  SECTION("rows of the same bytes in all") { layers[1].recurrent = {.rows = 15, .row_bytes = 88}; }
  SECTION("the other state") { std::swap(layers[2].recurrent, layers[2].convolution); }
  SECTION("a format of the same size") { layers[2].index.format = index_format::bf16; }
  SECTION("as many entries in a block") { layers[2].index.tokens = 2; }
  tiered<> other(config, patient, folder.store());
  CHECK(other.fetch(run_of(9)) == 0);
  CHECK_THROWS_WITH(restore_sequence(other.cache, saved, owner), ContainsSubstring("another model identity, shape"));
}

TEST_CASE("a sequence is not restored where its blocks fit and its state does not") {
  rig<> subject(hybrid_config());
  const sequence_id id = subject.start(run_of(3));
  const auto saved = save_sequence(subject.cache, id, owner);
  const std::size_t needed = subject.cache.statistics().used_blocks;
  while (subject.cache.statistics().free_blocks >= needed) REQUIRE(subject.cache.reserve(id, 4));
  const cache_statistics before = subject.cache.statistics();
  REQUIRE(std::cmp_greater_equal(before.free_blocks, subject.cache.groups().size()));
  CHECK(!restore_sequence(subject.cache, saved, owner));
  CHECK(subject.cache.statistics() == before);
}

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
