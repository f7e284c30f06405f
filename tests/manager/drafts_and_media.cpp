#include <chrono>
#include <utility>

#include "manager/driving.hpp"

namespace test {
namespace {

using namespace kvcache;
using numbers = std::vector<std::int32_t>;

TEST_CASE("a tree's drafts are positioned by depth, and only the accepted path is cached") {
  manager<> pool(pool_of(20));
  const sequence_id id = start(pool, run_of(6));
  REQUIRE(pool.reserve_drafts(id, numbers{-1, -1, 0, 1}));
  CHECK_THROWS_WITH(pool.accept(id, numbers{1}), ContainsSubstring("no prepared tree"));
  const step_plan& plan = pool.prepare();
  CHECK(plan.positions == numbers{6, 6, 7, 7});
  CHECK(plan.ancestors == std::vector<std::uint64_t>{0b1, 0b10, 0b101, 0b1010});

  CHECK_THROWS_WITH(pool.reserve(id, 1), ContainsSubstring("accept a path first"));
  CHECK_THROWS_WITH(pool.commit(id, tokens{'a'}), ContainsSubstring("a tree of drafts follows the first 6"));
  CHECK_THROWS_WITH(pool.truncate(id, 7), ContainsSubstring("a tree of drafts follows the first 6"));
  CHECK_THROWS_WITH(pool.accept(id, numbers{0, 3}), ContainsSubstring("draft 3 is not a child"));
  CHECK_THROWS_WITH(pool.accept(id, numbers{1, 1}), ContainsSubstring("draft 1 is not a child"));
  CHECK_THROWS_WITH(pool.accept(id, numbers{4}), ContainsSubstring("an accepted draft (4)"));

  const draft_path path = pool.accept(id, numbers{1, 3});
  CHECK(numbers{path.first, path.count, path.drafts[0], path.drafts[1]} == numbers{6, 2, 1, 3});
  pool.commit(id, tokens{'b', 'd'});
  feed(pool, id, {'e'});
  CHECK(pool.statistics().used_blocks == 3);
  pool.release(id);
  CHECK(cached(pool, joined(run_of(6), {'b', 'd', 'e'})) == 9);
  CHECK(cached(pool, joined(run_of(6), {'a', 'c'})) == 6);
}

TEST_CASE("drafts that are no tree, or that do not come last, are refused") {
  manager<> pool(pool_of(40));
  const sequence_id id = start(pool, run_of(6));
  CHECK_THROWS_WITH(pool.reserve_drafts(id, numbers{-1, 1}), ContainsSubstring("draft 1 has the parent 1"));
  CHECK_THROWS_WITH(pool.reserve_drafts(id, numbers(65, -1)), ContainsSubstring("a tree's drafts (65)"));
  REQUIRE(pool.reserve_drafts(id, 2));
  CHECK_THROWS_WITH(pool.reserve(id, 1), ContainsSubstring("must come last"));

  manager<> pooled({.model = {.layer_specs = {{.index = {.width = 8, .tokens = 4}}}}, .blocks = 8});
  CHECK_THROWS_WITH(pooled.reserve_drafts(start(pooled, run_of(3)), numbers{-1, -1}), ContainsSubstring("as a chain"));
}

TEST_CASE("no step or hit ends inside an image") {
  const media_range image[] = {{3, 9, "cat", true}};
  const request_options options{.media = image, .chunk = 6};
  manager<> pool(pool_of(6));
  const admission admitted = pool.admit(run_of(12), options).value();
  CHECK(admitted.reserved_tokens == 3);
  CHECK(pool.prepare().mask_positions.empty());
  pool.commit(admitted.id, run_of(3));

  CHECK_THROWS_WITH(pool.reserve(admitted.id, 5), ContainsSubstring("from 3 up to 9 see each other"));
  CHECK(pool.next_chunk(admitted.id, 2) == 6);
  CHECK(pool.next_chunk(admitted.id, 7) == 7);
  feed(pool, admitted.id, run_of(9, 3));
  CHECK(pool.plan().mask_positions == numbers{8, 8, 8, 8, 8, 8, 9, 10, 11});
  CHECK_THROWS_WITH(pool.truncate(admitted.id, 8), ContainsSubstring("see each other"));
  pool.release(admitted.id);
  CHECK(pool.probe(run_of(12), options) == 11);

  remember(pool, run_of(16, 100));  // which leaves the first two blocks
  CHECK(pool.probe(run_of(12), options) == 3);
  CHECK_THROWS_WITH(pool.admit(run_of(8), options), ContainsSubstring("must end within the prompt's 8 tokens"));
}

TEST_CASE("an encoder's keys are shared by beams and by requests with the same input") {
  manager_config config = pool_of(40);
  config.staging_parts = GENERATE(0, 1);
  const int length = GENERATE(8, 10);
  manager<> pool(config);
  const media_range audio[] = {{0, length, "hello"}};
  const media_range other[] = {{0, length, "goodbye"}};
  const tokens frames(static_cast<std::size_t>(length));
  const request_options options{.media = audio, .is_encoder = true};
  const sequence_id encoder = start(pool, frames, options);
  const std::size_t used = pool.statistics().used_blocks;
  if (config.staging_parts > 0) CHECK(pool.table(1).size(encoder.index) == 1);

  const admission again = pool.admit(frames, options).value();
  CHECK((again.cached_tokens == frames.size() && again.reserved_tokens == 0));
  CHECK(pool.statistics().used_blocks == used);
  CHECK(pool.release(again.id).cached_tokens == frames.size());
  CHECK(pool.probe(frames, {.media = other, .is_encoder = true}) == 0);
  CHECK(pool.probe(frames, {.salt = "other", .media = audio, .is_encoder = true}) == 0);

  const sequence_id decoder = pool.admit(run_of(12, 1)).value().id;
  pool.attach_encoder(decoder, encoder);
  pool.prepare();
  pool.commit(decoder, run_of(12, 1));
  const sequence_id beam = pool.fork(decoder).value();
  REQUIRE(pool.reserve(std::vector<reservation>{{decoder}, {beam}}));
  const step_plan& plan = pool.prepare();
  REQUIRE(plan.encoder_rows.size() == 2);
  const batch_row& row = plan.encoder_rows[1];
  CHECK(numbers{row.table_row, row.first_token, row.tokens, row.length} == numbers{encoder.index, 1, 1, length});

  pool.release(decoder);
  CHECK_THROWS_WITH(pool.release(encoder), ContainsSubstring("the encoder of 1 live sequences"));
  pool.release(beam);
  pool.release(encoder);
  CHECK(pool.probe(run_of(12, 1)) == 0);
  CHECK(std::cmp_equal(pool.probe(frames, options), config.staging_parts == 0 ? length : (length - 1) / 4 * 4));
}

TEST_CASE("a request that shares a live encoder keeps its own time to live") {
  using namespace std::chrono_literals;
  std::chrono::seconds now{};
  manager_config config = pool_of(40);
  config.prompts.clock = [&] { return now; };
  manager<> pool(config);
  const media_range audio[] = {{0, 10, "hello"}};
  const request_options lasting{.media = audio, .time_to_live = 100s, .is_encoder = true};
  sequence_id first = start(pool, tokens(10), {.media = audio, .time_to_live = 5s, .is_encoder = true});
  CHECK(pool.explain(tokens(10), lasting) == cache_miss{miss_reason::none, 10});
  sequence_id second = pool.admit(tokens(10), lasting).value().id;
  if (GENERATE(false, true)) std::swap(first, second);
  pool.release(first);
  pool.release(second);
  now = 99s;
  CHECK(pool.probe(tokens(10), lasting) == 10);
  now = 100s;
  CHECK(pool.probe(tokens(10), lasting) == 0);
}

TEST_CASE("an encoder that is not to be cached shares none of its own keys, and is never saved") {
  manager_config config = pool_of(40);
  config.staging_parts = 1;
  manager<> pool(config);
  const media_range audio[] = {{0, 10, "hello"}};
  const request_options shared{.media = audio, .is_encoder = true};
  const request_options secret{.media = audio, .do_not_cache = true, .is_encoder = true};
  remember(pool, tokens(10), shared);
  start(pool, tokens(10), secret);
  CHECK(pool.probe(tokens(10), shared) == 8);

  start(pool, tokens(10), shared);
  const admission beside = pool.admit(tokens(10), secret).value();
  CHECK(beside.cached_tokens == 10);
  CHECK_THROWS_WITH(pool.transfers()->snapshot(beside.id), ContainsSubstring("do_not_cache"));
}

TEST_CASE("an encoder needs a digest, and layers that keep all") {
  const media_range audio[] = {{0, 8, "hello"}};
  manager<> pool(pool_of(40));
  CHECK_THROWS_WITH(pool.admit(tokens(8), {.is_encoder = true}), ContainsSubstring("needs one media range"));
  const sequence_id encoder = pool.admit(tokens(8), {.media = audio, .is_encoder = true}).value().id;
  CHECK_THROWS_WITH(pool.attach_encoder(pool.admit(tokens(1)).value().id, encoder), ContainsSubstring("0 of its 8"));
  manager<> windowed(pool_of(40, {4, 0}));
  CHECK_THROWS_WITH(windowed.admit(tokens(8), {.media = audio, .is_encoder = true}),
                    ContainsSubstring("keep every token"));
}

TEST_CASE("a token from a selective read is never shared") {
  manager_config config = pool_of(40);
  config.reading = {.share = 0.25F, .min_tokens = 8};
  manager<> pool(config);
  serve(pool, run_of(13), 100, run_of(11, 13));
  CHECK(pool.plan().rows[0].selective_from == 13);
  CHECK(cached(pool, run_of(24)) == 12);

  serve(pool, run_of(2, 100), 100, run_of(14, 102));  // up to min_tokens, all is read
  CHECK(cached(pool, run_of(16, 100)) == 8);

  const request_options selective_prompt{.full_read_tokens = 9};
  CHECK(pool.probe(run_of(13), selective_prompt) == 8);
  remember(pool, run_of(20, 200), selective_prompt);
  CHECK(cached(pool, run_of(20, 200)) == 8);

  const sequence_id id = start(pool, run_of(10, 300));
  feed(pool, id, {310});
  pool.extend_prompt(id, 20);
  feed(pool, id, run_of(9, 311));
  CHECK(pool.plan().rows[0].selective_from == 20);
  CHECK(cached(pool, run_of(20, 300)) == 8);
}

TEST_CASE("no block of an image is shared if any of its tokens is lossy") {
  const media_range image[] = {{6, 18, "cat", true}};
  const auto check_only_first_block_is_shared = [&](auto& pool, sequence_id lossy) {
    pool.commit(lossy, run_of(20));
    const sequence_id exact = start(pool, run_of(20), {.media = image});
    for (int index = 0; index < 3; ++index)
      CHECK((pool.table().entry(exact.index, index).block == pool.table().entry(lossy.index, index).block) ==
            (index == 0));
  };
  manager_config config = pool_of(40, {}, 20);
  SECTION("under a window") {
    manager<sink_window<>> pool(config, sink_window<>({.sinks = 1, .window = 30}));
    const sequence_id id = pool.admit(run_of(20), {.media = image, .budget = 13}).value().id;
    pool.prepare();
    check_only_first_block_is_shared(pool, id);
  }
  SECTION("from a selective read") {
    config.reading = {.share = 0.25F, .min_tokens = 8};
    manager<> pool(config);
    const sequence_id id = pool.admit(run_of(20), {.media = image, .full_read_tokens = 13}).value().id;
    pool.prepare();
    if (GENERATE(false, true)) pool.extend_prompt(id, 30);
    check_only_first_block_is_shared(pool, id);
  }
}

}  // namespace
}  // namespace test
