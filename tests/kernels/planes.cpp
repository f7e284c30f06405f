// States, index planes, accepted drafts and key summaries, on real bytes.

#include <kvcache/storage/two_centroids.hpp>

#include "support/toy_engine.hpp"

namespace test {
namespace {

using namespace kvcache;

constexpr layer_spec attention{4, 2, 96, 64};

/// With blocks of 4 tokens, the first recurrent state spans several, and its rows do not fill one exactly.
model_shape hybrid_model() {
  layer_spec both = attention;
  both.index = {.width = 20, .format = index_format::fp8};
  both.recurrent = {.rows = 2, .row_bytes = 20};
  both.convolution = {.rows = 2, .row_bytes = 12};
  return {.layer_specs = {{.recurrent = {10, 816}, .convolution = {4, 12}},
                          both,
                          {.query_heads = 2, .kv_heads = 2, .head_size = 96, .value_size = 64, .keys_from = 1},
                          {.keeps = keep_window{12}, .index = {.width = 40}}}};
}

toy_engine hybrid_engine(std::size_t checkpoint_spacing = 0) {
  return {"f16", {.model = hybrid_model(), .block_size = 4, .prompts = {.checkpoint_spacing = checkpoint_spacing}}};
}

TEST_CASE("a new sequence's state is zero, whatever its blocks held") {
  toy_engine engine = hybrid_engine();
  const sequence_id stale = engine.cache.admit({}, {.do_not_cache = true}).value().id;
  const sequence_id other = engine.prefill({1, 1, 1});
  engine.feed(stale, {-1, -1, -1});
  const std::vector<block_id> stale_blocks = engine.cache.plan().state_blocks;
  engine.cache.release(stale);

  REQUIRE((engine.cache.admit(tokens{5}) && engine.cache.reserve(other, 1)));
  CHECK(engine.run({{5}, {2}}) == std::vector<toy_state>{{5, {0, 0, 5}}, {16, {1, 1, 2}}});
  const std::vector<block_id>& zeroed = engine.cache.plan().zeroed_blocks;
  CHECK(std::find_first_of(zeroed.begin(), zeroed.end(), stale_blocks.begin(), stale_blocks.end()) != zeroed.end());
}

TEST_CASE("rejected drafts leave no trace in the state") {
  const auto [kept, expected] = GENERATE(table<std::size_t, toy_state>(
      {{0, {15, {1, 1, 1}}}, {1, {33, {1, 2, 1}}}, {2, {71, {2, 3, 1}}}, {3, {149, {3, 4, 1}}}}));
  toy_engine engine = hybrid_engine();
  const sequence_id id = engine.prefill({1, 1, 1});
  const tokens drafts{2, 3, 4};
  REQUIRE(engine.cache.reserve_drafts(id, drafts.size()));
  engine.run({drafts});
  engine.cache.truncate(id, 3 + kept);
  engine.cache.commit(id, std::span(drafts).first(kept));
  CHECK(engine.feed(id, {1}) == expected);
  CHECK_THROWS_WITH(engine.cache.truncate(id, 2), ContainsSubstring("state"));
}

TEST_CASE("the padding of a short row does not reach its state") {
  toy_engine engine = hybrid_engine();
  const sequence_id id = engine.prefill({1, 1, 1});
  const sequence_id longer = engine.admit({});
  REQUIRE((engine.cache.reserve(id, 1) && engine.cache.reserve_drafts(longer, 4)));
  CHECK(engine.run({{2}, {1, 2, 3, 4}}) == std::vector<toy_state>{{16, {1, 1, 2}}, {26, {2, 3, 4}}});
}

TEST_CASE("only a state that a step ended on is a checkpoint") {
  toy_engine engine = hybrid_engine(4);
  const tokens ones(10, 1);
  const sequence_id id = engine.admit(ones);
  const bool follows_the_plan = GENERATE(false, true);
  if (!follows_the_plan) {
    engine.feed(id, tokens(3, 1));
    CHECK(engine.feed(id, tokens(7, 1)).sum == 1023);
  }
  engine.feed_up_to(id, ones);
  engine.cache.release(id);

  CHECK(engine.cache.probe(tokens(9, 1)) == (follows_the_plan ? 8 : 0));
  for (const std::size_t length : {5U, 9U}) {
    const sequence_id again = engine.admit(tokens(length, 1));
    if (follows_the_plan) CHECK(engine.cache.length(again) == length - 1);
    CHECK(engine.feed_up_to(again, tokens(length, 1)).sum == (1U << length) - 1);
  }
}

TEST_CASE("a fork's state is its own from its first step on") {
  toy_engine engine = hybrid_engine();
  const tokens prompt = run_of(6, 1);
  const sequence_id parent = engine.prefill(prompt);
  const sequence_id child = engine.cache.fork(parent).value();
  const sequence_id late = engine.cache.fork(parent).value();
  REQUIRE((engine.cache.reserve(parent, 1) && engine.cache.reserve(child, 2)));
  CHECK(engine.run({{7}, {8, 9}}) ==
        std::vector{toy_state::of(joined(prompt, {7})), toy_state::of(joined(prompt, {8, 9}))});
  CHECK(engine.feed(late, {10}) == toy_state::of(joined(prompt, {10})));
}

TEST_CASE("each shard and each pipeline stage holds its part of the states") {
  const auto device = make_any_device();
  const pool_type& type = detail::find_pool_type(device_pools(), toy_engine::policies_for("f16"));
  manager<any_eviction> driver(
      type.size_manager({.model = hybrid_model(), .pool_bytes = 1 << 17, .block_size = 4, .limits = {4}}, 0, true),
      any_eviction("lru"));
  std::vector<detail::any_pool> pools;
  pools.emplace_back(driver, type, pool_config{.shard = 1, .shards = 2});
  pools.emplace_back(driver, type, pool_config{.layers = 1});
  pools.emplace_back(driver, type, pool_config{.first_layer = 1});
  CHECK(pools[0].view().layer(0).recurrent.rows == 5);
  CHECK(pools[0].view().layer(1).index_keys.width == 20);
  CHECK_THROWS_WITH(detail::any_pool(driver, type, {.layers = 1, .shards = 4}),
                    "shards (4) must divide a state's rows (10)");

  const tokens prompt = run_of(11, 1);
  for (const std::size_t cached : {0U, 8U}) {
    const sequence_id id = driver.admit(prompt, {.is_deferred = true}).value().id;
    CHECK(driver.length(id) == cached);
    for (auto done = prompt.begin() + static_cast<int>(cached); done != prompt.end();) {
      const tokens chunk(done, done + static_cast<int>(driver.next_chunk(id, 100)));
      done += std::ssize(chunk);
      REQUIRE(driver.reserve(id, chunk.size()));
      const step_plan& plan = driver.prepare();
      for (detail::any_pool& pool : pools) {
        CHECK(toy_step(*device, plan, pool.apply(plan, device->stream()), {chunk}).run(pool.view()) ==
              std::vector{toy_state::of({prompt.begin(), done})});
      }
      driver.commit(id, chunk);
    }
  }
}

TEST_CASE("an index plane holds the rows of the tokens that end an entry, through hits and forks") {
  const auto [format, stored_as, entry_tokens] =
      GENERATE(table<index_format, number, int>({{index_format::f16, number::f16, 1},
                                                 {index_format::bf16, number::bf16, 4},
                                                 {index_format::f32, number::f32, 11},
                                                 {index_format::fp8, number::e4m3, 3}}));
  const index_shape shape{37, entry_tokens, format};
  layer_spec indexed = attention;
  indexed.index = shape;
  toy_engine engine(GENERATE("f16", "int4"), {.model = {.layer_specs = {indexed, {.index = shape}}}, .block_size = 8});
  const auto check = [&, stored_as = stored_as](sequence_id id, const tokens& all) {
    const int entries = static_cast<int>(all.size()) / shape.tokens;
    for (const int layer : {0, 1}) {
      std::vector<float> expected;
      for (int last = shape.tokens - 1; last < std::ssize(all); last += shape.tokens) {
        const auto row = as_stored(toy_row(layer, 2, all[static_cast<std::size_t>(last)], last, 37), stored_as);
        expected.insert(expected.end(), row.begin(), row.end());
      }
      CHECK(engine.entries(id, layer, {0, entries}) == expected);
    }
  };

  engine.cache.release(engine.prefill(run_of(23), 5));
  const tokens prompt = joined(run_of(19), run_of(7, 100));
  REQUIRE(engine.cache.probe(prompt) >= 16);
  const sequence_id parent = engine.prefill(prompt);
  const sequence_id child = engine.cache.fork(parent).value();
  engine.feed(child, run_of(9, 200));
  engine.feed(parent, run_of(8, 300));
  check(parent, joined(prompt, run_of(8, 300)));
  check(child, joined(prompt, run_of(9, 200)));
  CHECK_THROWS_WITH(engine.entries(child, 1, {0, 41}), ContainsSubstring("position"));
}

TEST_CASE("an accepted path is stored as if it had been fed plainly") {
  const std::string storage = GENERATE(from_range(pool_names));
  const bool is_small = GENERATE(true, false);
  CAPTURE(storage, is_small);
  cache_config config{.model = hybrid_model(), .block_size = 4, .layout = block_layout::token_major};
  if (!is_small) config = {.model = hybrid_model(), .block_size = 32, .reading = {.share = 0.5F}};
  // Drafts a and b are siblings, c is a's child, and d is b's. The larger tree's path also goes on into the next block.
  const tokens prompt = run_of(is_small ? 6 : 30);
  const tokens drafts = run_of(is_small ? 4 : 7, 100);
  const auto parents = is_small ? tokens{-1, -1, 0, 1} : tokens{-1, 0, 0, 1, 2, 2, 5};
  const auto path = is_small ? tokens{1, 3} : tokens{0, 2, 5, 6};
  tokens accepted;
  for (const int draft : path) accepted.push_back(100 + draft);
  const tokens all = joined(joined(prompt, accepted), {7});
  const auto length = static_cast<int>(all.size());

  toy_engine tree(storage, config);
  const sequence_id id = tree.prefill(prompt);
  REQUIRE(tree.cache.reserve_drafts(id, parents));
  tree.run({drafts});
  tree.cache.accept(tree.device->context(), id, path);
  tree.cache.commit(id, accepted);
  CHECK(tree.feed(id, {7}) == toy_state::of(all));

  toy_engine plain(storage, config);
  const sequence_id same = plain.prefill(prompt);
  plain.feed(same, accepted);
  plain.feed(same, {7});
  CHECK(tree.planes(id, 1, {0, length}) == plain.planes(same, 1, {0, length}));
  CHECK(tree.entries(id, 1, {0, length}) == plain.entries(same, 1, {0, length}));
  CHECK(tree.entries(id, 3, {length - 9, length}) == plain.entries(same, 3, {length - 9, length}));
  if (!is_small) CHECK((tree.summaries(id, 1, 2) == plain.summaries(same, 1, 2)));
  CHECK(tree.cache.table(0).size(id.index) == (is_small ? 3 : 2));
  tree.cache.release(id);
  CHECK(tree.cache.probe(joined(joined(prompt, drafts), {7})) <= prompt.size());
}

TEST_CASE("a latent layer may have no rotary part") {
  const block_layout layout = GENERATE(block_layout::native, block_layout::token_major, block_layout::joined_rows);
  toy_engine engine("latent", {.model = {1, 2, 1, 64, 64}, .layout = layout});
  const sequence_id id = engine.prefill(run_of(37));
  REQUIRE(engine.cache.reserve(id, 1));
  const batch_view batch = engine.cache.prepare(engine.device->stream());
  const any_layer layer = engine.cache.view().layer(0);
  write(engine.device->context(), layer, batch, engine.device->upload(toy_row(0, 0, 37, 37, 64)), {});

  const std::vector<float> stored = engine.planes(id, 0, {0, 38})[0];
  const auto row_of = [](const std::vector<float>& rows, int row) {
    return std::span(rows).subspan(static_cast<std::size_t>(row) * 64, 64);
  };
  for (const int token : {0, 37}) {
    const std::vector<float> row = as_stored(toy_row(0, 0, token, token, 64), number::int4);
    CHECK(std::ranges::equal(row_of(stored, token), row));
  }

  const std::vector<float> queries = as_stored(noise(128, 3), number::f16);
  std::vector<double> expected;
  for (const int head : {0, 1}) {
    reference_softmax softmax;
    for (int key = 0; key < 38; ++key) softmax.add(row_of(queries, head), row_of(stored, key), row_of(stored, key));
    softmax.finish(expected);
  }
  const std::vector<half> halves(queries.begin(), queries.end());
  for (const input_tensor given :
       {input_tensor(engine.device->upload(queries)), input_tensor(engine.device->upload(halves))}) {
    const std::span<float> output = engine.floats(128);
    attend(engine.device->context(), layer, batch, given, output);
    CHECK(error_of(engine.device->download(output), expected) < 2e-2);
  }
}

/// Two layers with summaries, one with a window, and one that shares.
cache_config summarized_config() {
  layer_spec windowed = attention;
  windowed.keeps = keep_window{8};
  return {.model = {.layer_specs = {{2, 1, 96, 64}, windowed, attention, {2, 2, 96, 64, keep_all(), 2}}},
          .block_size = 32,
          .limits = {.rewind = 64},
          .reading = {.share = 0.25F}};
}

TEST_CASE("a summary is that of its run's stored keys") {
  const std::string storage = GENERATE(from_range(pool_names));
  CAPTURE(storage);
  toy_engine engine(storage, summarized_config());
  const sequence_id id = engine.prefill(run_of(33));
  CHECK(engine.cache.view().layer(1).summaries.empty());
  CHECK(engine.cache.view().layer(3).summaries.data == engine.cache.view().layer(2).summaries.data);

  const std::vector<float> query = noise(96, 5);
  for (const int index : {0, 2}) {
    const any_layer layer = engine.cache.view().layer(index);
    const auto planes = engine.planes(id, index, {0, 32});
    for (int number = 0; const std::vector<std::byte>& found : engine.summaries(id, index, 2)) {
      const auto key = [&](int token, int channel) {
        const int row = (number / layer.kv_heads * 16 + token) * layer.kv_heads + number % layer.kv_heads;
        const bool is_rotary = channel >= layer.first_width;
        const int at =
            is_rotary ? row * layer.second_width + channel - layer.first_width : row * layer.first_width + channel;
        return planes[is_rotary ? 1 : 0][static_cast<std::size_t>(at)];
      };
      std::vector<std::byte> expected(found.size());
      two_centroids::summarize(key, 96, expected.data());
      // A GPU rounds differently, which may change a code by one.
      CHECK(std::abs(two_centroids::score(query.data(), 96, found.data()) -
                     two_centroids::score(query.data(), 96, expected.data())) < 0.05F);
      ++number;
    }
  }
}

TEST_CASE("summaries are the same however their keys got there") {
  const std::string storage = GENERATE("f16", "int4");
  CAPTURE(storage);
  const tokens prompt = run_of(70);
  toy_engine whole(storage, summarized_config());
  const auto expected = whole.summaries(whole.prefill(prompt), 2, 4);

  toy_engine engine(storage, summarized_config());
  sequence_id id{};
  SECTION("in chunks") { id = engine.prefill(prompt, 7); }
  SECTION("after a truncation") {
    id = engine.prefill(joined(run_of(41), run_of(25, 500)));
    engine.cache.truncate(id, 41);
    engine.feed_up_to(id, prompt);
  }
  SECTION("from a hit that ends inside a block") {
    engine.cache.release(engine.prefill(joined(run_of(52), run_of(13, 500))));
    CHECK(engine.cache.probe(prompt) == (storage == "f16" ? 52 : 32));
    id = engine.prefill(prompt);
  }
  SECTION("in a fork's copy of a block") {
    id = engine.cache.fork(engine.prefill(run_of(52))).value();
    engine.feed_up_to(id, prompt);
  }
  SECTION("made again for the tiers") {
    id = engine.prefill(prompt);
    const any_layer layer = engine.cache.view().layer(2);
    const detail::pool_description pool = engine.cache.pool().describe();
    for (const int entry : {0, 1}) {
      const block_id block = engine.cache.table(layer.group).entry(id.index, entry).block;
      const std::vector<std::byte> zeros(static_cast<std::size_t>(4 * layer.summaries.bytes));
      engine.device->copy(layer.summaries.at(block, 0, 0), zeros.data(), zeros.size());
      pool.summarize(pool.link.mark ? pool.link.mark() : detail::fence(), layer.group, block, 32);
    }
  }
  CHECK((engine.summaries(id, 2, 4) == expected));
}

TEST_CASE("a call for a plane that the layer lacks, or with too little memory, is refused") {
  toy_engine engine = hybrid_engine();
  const sequence_id id = engine.cache.admit(run_of(3)).value().id;
  const batch_view batch = engine.cache.prepare(engine.device->stream());
  const auto context = engine.device->context();
  const auto layer = [&](int index) { return engine.cache.view().layer(index); };
  const std::span<float> floats = engine.floats(2000);
  const std::span<std::byte> bytes = std::as_writable_bytes(floats);
  for (const int index : {0, 3}) {
    CHECK_THROWS_WITH(write(context, layer(index), batch, floats, floats), ContainsSubstring("no keys and values"));
    CHECK_THROWS_WITH(attend(context, layer(index), batch, floats, floats), ContainsSubstring("no keys and values"));
    CHECK_THROWS_WITH(gather(context, layer(index), 0, {0, 1}, floats, floats),
                      ContainsSubstring("no keys and values"));
  }
  CHECK_THROWS_WITH(write_index(context, layer(2), batch, floats), ContainsSubstring("no index plane"));
  CHECK_THROWS_WITH(write_index(context, layer(3), batch, floats.first(119)),
                    ContainsSubstring("too few for 3 tokens"));
  CHECK_THROWS_WITH(read_state(context, layer(3).recurrent, batch, bytes), ContainsSubstring("no such state"));
  CHECK_THROWS_WITH(read_state(context, layer(0).recurrent, batch, bytes), ContainsSubstring("8000 bytes, too few"));
  CHECK_THROWS_WITH(write_state(context, layer(1).recurrent, batch, bytes, -1), ContainsSubstring("back (-1)"));
  CHECK_THROWS_WITH(read_state(context, layer(1).recurrent, {.rows = batch.rows}, bytes),
                    ContainsSubstring("state_parts (0)"));
  CHECK_THROWS_WITH(move_drafts(context, layer(1), {id.index, 0, 2, {2, 1}}), ContainsSubstring("of the path (1)"));

  // On CUDA a kernel finds these, and the next wait reports them.
  batch_view cut = batch;
  cut.state_blocks = {batch.state_blocks.data(), 1};
  const auto wait = [&] { engine.device->download(floats); };
  CHECK_THROWS_WITH((write_state(context, layer(1).recurrent, cut, bytes), wait()), ContainsSubstring("state_blocks"));
  CHECK_THROWS_WITH((move_drafts(context, layer(1), {id.index, 0, 1, {9}}), wait()),
                    ContainsSubstring("does not hold the drafts"));
}

}  // namespace
}  // namespace test
