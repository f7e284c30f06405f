#include "tier/system_calls.hpp"

namespace test::saved_cases {
namespace {

using namespace kvcache;
using quantized = kv<int8, int4>;

const sequence_owner owner{.identity = identity, .salt = "a"};
const fs::path fixtures = fs::path(KVCACHE_TESTS) / "tier/fixtures";

/// The copy lands in other blocks, in another layout, and then both go on.
template <class Storage, class Eviction>
void check_resumes(cache_config config, const auto&... allowance) {
  const tokens all = run_of(200);
  rig<Storage, Eviction> first(config, Eviction(allowance...));
  const sequence_id id = first.start(run_of(GENERATE(0, 33, 96, 101)));
  config.layout = block_layout::token_major;
  rig<Storage, Eviction> second(config, Eviction(allowance...));
  second.start(run_of(20, 500));
  const sequence_id copy = restore_sequence(second.cache, save_sequence(first.cache, id, owner), owner).value();
  CHECK(save_sequence(second.cache, copy, owner) == save_sequence(first.cache, id, owner));

  for (int step = 0; step < 8; ++step) {
    REQUIRE(second.contents(copy) == first.contents(id));
    REQUIRE((first.cache.reserve(id, 7) && second.cache.reserve(copy, 7)));
    first.step(id, all);
    second.step(copy, all);
  }
  second.cache.release(copy);
  CHECK(second.cache.probe(all) == 0);
}

TEST_CASE("a restored sequence goes on as the saved one does") {
  const cache_config config = small_config(GENERATE(values<std::vector<int>>({{}, {24, 24, 0}})));
  SECTION("with staged keys") { check_resumes<quantized, lru>(config); }
  SECTION("behind sinks and a window") { check_resumes<kv<f16>, sink_window<>>(config, token_retention{2, 40}); }
  SECTION("with a budget's holes and scores") {
    check_resumes<quantized, budget<>>(config, token_budget{.tokens = 80, .recent = 4});
  }
}

TEST_CASE("a saved sequence holds nothing that another request left in its blocks") {
  rig<quantized> clean;
  rig<quantized> used;
  used.remember(run_of(64, 700), {.do_not_cache = true});
  CHECK(save_sequence(used.cache, used.start(run_of(21)), owner) ==
        save_sequence(clean.cache, clean.start(run_of(21)), owner));
}

TEST_CASE("a sequence whose last block waits for its copy is saved from the original") {
  rig subject;
  const sequence_id id = subject.start(run_of(21));
  const sequence_id child = subject.cache.fork(id).value();
  REQUIRE(subject.cache.reserve(child, 1));
  CHECK_THROWS_WITH(save_sequence(subject.cache, child, owner), ContainsSubstring("its 1 uncommitted tokens"));
  subject.cache.truncate(child, 21);
  CHECK(save_sequence(subject.cache, child, owner) == save_sequence(subject.cache, id, owner));
}

TEST_CASE("a file that is cut or flipped anywhere is an error, and changes nothing") {
  rig subject;
  const sequence_id id = subject.start(run_of(9));
  const std::vector<float> contents = subject.contents(id);
  const cache_statistics before = subject.cache.statistics();
  std::vector<std::byte> saved = save_sequence(subject.cache, id, owner);
  for (std::size_t at = 0; at < saved.size(); ++at) {
    REQUIRE_THROWS_AS(restore_sequence(subject.cache, std::span(saved).first(at), owner), store_error);
    saved[at] ^= std::byte{4};
    REQUIRE_THROWS_AS(restore_sequence(subject.cache, saved, owner), store_error);
    saved[at] ^= std::byte{4};
  }
  CHECK(subject.cache.statistics() == before);
  CHECK(subject.contents(id) == contents);
}

TEST_CASE("a sequence is restored only for its owner, under its policy, and where there is room") {
  const scratch_folder folder;
  const fs::path file = folder.path / "chat.kv";
  rig subject;
  save_sequence(subject.cache, subject.start(run_of(400)), owner, file);
  CHECK(fs::status(file).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
  CHECK(!restore_sequence(subject.cache, file, owner));
  CHECK_THROWS_WITH(restore_sequence(subject.cache, file, {.identity = identity}),
                    ContainsSubstring("chat.kv: the sequence was saved under another"));
  CHECK_THROWS_WITH(restore_sequence(subject.cache, file, {.identity = {"other"}, .salt = "a"}),
                    ContainsSubstring("another model identity"));
  CHECK_THROWS_WITH(restore_sequence(subject.cache, folder.path / "none", owner), ContainsSubstring("No such file"));
  rig<kv<f16>, sink_window<>> streaming;
  CHECK_THROWS_WITH(restore_sequence(streaming.cache, file, owner), ContainsSubstring("another eviction policy"));
  CHECK_THROWS_WITH(save_sequence(subject.cache, subject.start(run_of(3), {.do_not_cache = true}), owner),
                    ContainsSubstring("do_not_cache"));
}

TEST_CASE("a saved file is synced before it gets its name, and its folder after") {
  const scratch_folder folder;
  const fs::path file = folder.path / "chat.kv";
  rig subject;
  const sequence_id id = subject.start(run_of(20));
  std::vector<std::pair<bool, bool>> syncs;
  int error = 0;
  const call_watcher watcher([&](std::string_view call, const fs::path& synced) {
    if (call == "fsync") syncs.emplace_back(fs::equivalent(synced, folder.path), fs::exists(file));
    return call == "fsync" ? error : 0;
  });
  save_sequence(subject.cache, id, owner, file);
  CHECK(syncs == std::vector{std::pair(false, false), std::pair(true, true)});

  const std::string before = read_file(file);
  error = EIO;
  CHECK_THROWS_WITH(save_sequence(subject.cache, subject.start(run_of(9)), owner, file),
                    ContainsSubstring("chat.kv: Input/output error"));
  CHECK(read_file(file) == before);
  CHECK(std::distance(fs::directory_iterator(folder.path), {}) == 1);
}

TEST_CASE("a sequence with more blocks in one layer than a table's row holds is not restored") {
  rig<quantized, budget<>> subject(small_config(), budget<>({.tokens = 48, .recent = 4}));
  const auto driver = subject.cache.transfers();
  detail::sequence_snapshot snapshot = driver->snapshot(subject.start(run_of(70)));
  REQUIRE(snapshot.kinds.size() == 4);
  const auto blocks = static_cast<std::int32_t>(subject.cache.statistics().blocks / 2);
  for (auto& kind : snapshot.kinds) {
    for (auto& entry : kind.entries) entry.position += entry.position == 0 ? 0 : blocks * 16;
  }
  snapshot.length += blocks * 16;
  auto& entries = snapshot.kinds[0].entries;
  for (std::int32_t block = blocks; block > 0; --block) entries.insert(entries.begin() + 1, {block * 16});
  CHECK(!driver->restore(snapshot));
}

TEST_CASE("a model that format 1 can describe has the same keys and bytes when it is described layer by layer") {
  const cache_config alike = small_config({24, 24, 0});
  cache_config listed = alike;
  listed.model = {.layer_specs = {{2, 2, 16, 0, keep_window{24}}, {2, 2, 16, 16, keep_window{24}}, {2, 2, 16}}};
  rig<quantized> first(alike);
  rig<quantized> second(listed);
  CHECK(save_sequence(first.cache, first.start(run_of(70)), {identity}) ==
        save_sequence(second.cache, second.start(run_of(70)), {identity}));
}

// Every release must open these files. Never change them.
TEST_CASE("the files of format version 1 open") {
  const scratch_folder folder;
  fs::copy(fixtures / "version-1", folder.path, fs::copy_options::recursive);
  const std::vector<media_range> media{{3, 7, "image"}};
  tiered plain(folder.store());
  CHECK(plain.fetch(run_of(20), {.salt = "a", .adapter = "b", .media = media}) == 16);
  CHECK(plain.answer(run_of(20), {.salt = "a", .adapter = "b", .media = media}) == rig<>().answer(run_of(20)));

  const cache_config windows = small_config({24, 24, 0});
  tiered<quantized> packed(windows, {.identity = identity}, folder.store());
  CHECK(packed.fetch(run_of(40)) == 32);
  CHECK(packed.answer(run_of(40)) == rig<quantized>(windows).answer(run_of(40)));

  rig<quantized, budget<>> lossy(windows, budget<>({.tokens = 48, .recent = 4}));
  const sequence_id restored = restore_sequence(lossy.cache, folder.path / "sequence.kv", owner).value();
  CHECK(lossy.contents(restored) == lossy.contents(lossy.start(run_of(70))));
}

}  // namespace
}  // namespace test::saved_cases
