// Saved sequences with index planes, states, bidirectional spans, encoders or selective reading.

#include "tier/hybrid.hpp"

namespace test::hybrid_cases {
namespace {

/// The record with other bytes at `offset`, and a right checksum.
[[nodiscard]] std::vector<std::byte> patched(std::vector<std::byte> record, std::size_t offset, std::int32_t value) {
  std::memcpy(&record.at(offset), &value, sizeof value);
  const std::uint64_t checksum = XXH3_64bits(record.data(), record.size() - 8);
  std::memcpy(&record[record.size() - 8], &checksum, 8);
  return record;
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

}  // namespace
}  // namespace test::hybrid_cases
