#include <algorithm>
#include <cmath>
#include <kvcache/core/rope.hpp>
#include <random>

#include "support/session.hpp"

namespace test {
namespace {

const kvcache::model_shape one_head{.layers = 1, .query_heads = 2, .kv_heads = 1, .head_size = 64};
constexpr storage_kind int4_storage{.first = number::int4};

TEST_CASE("staged keys equal the reference through random forks, drafts, hits and windows") {
  kvcache::model_shape model = one_head;
  model.layers = 2;
  model.windows = {0, 21};
  const auto [storage, block_size] =
      GENERATE(table<storage_kind, int>({{{.first = number::int8}, 0}, {int4_storage, 4}, {int4_storage, 32}}));
  const int window = GENERATE(0, 9);
  session run({.model = model,
               .storage = storage,
               .blocks = 300,
               .block_size = block_size,
               .retention = {.sinks = window / 3, .window = window}},
              variants().back());
  std::mt19937 dice(static_cast<unsigned>(block_size + window));
  const auto below = [&](std::size_t limit) { return static_cast<int>(dice() % limit); };
  std::vector<kvcache::sequence_id> live;
  for (int round = 0; round < 24; ++round) {
    if (live.size() == 3) {
      run.cache().release(live.front());
      live.erase(live.begin());
    }
    live.push_back(live.empty() || below(2) == 0 ? run.admit(run_of(1 + below(70))).id : run.fork(live.back()));
    for (const auto id : live) run.append(id, run_of(1 + below(5), 100 + below(2)));
    run.step();
    const auto id = live[static_cast<std::size_t>(below(live.size()))];
    const std::size_t kept = run.length(id) - 1;
    REQUIRE(run.truncate(id, kept) == kept);
  }
  for (const auto id : live) run.cache().release(id);
  CHECK(run.cache().statistics().used_blocks == 0);
  CHECK((window != 0 || run.cache().statistics().cached_tokens > 0));
}

TEST_CASE("with staged keys, hits and deep truncations round down to a block, and drafts do not") {
  session run({.model = one_head, .storage = int4_storage}, GENERATE(from_range(variants())));
  const auto id = run.admit(run_of(126)).id;
  run.fill();
  run.append(id, {1, 2, 3, 4});  // fills a block, and so quantizes it
  run.step();
  CHECK(run.truncate(id, 126) == 126);
  run.append(id, {5, 6, 7});
  run.step();
  CHECK(run.stored(id, 0, {0, 129}).first == run.cache().gather(0, id, {0, 129}).first);

  CHECK(run.admit(run_of(120)).cached_tokens == 64);
  CHECK(run.truncate(id, 60) == 0);
  run.append(id, {8});
  run.step();
}

TEST_CASE("the error of int4 keys under sinks and a window does not grow with the steps") {
  session run({.model = one_head, .storage = int4_storage, .blocks = 5, .retention = {.sinks = 4, .window = 100}},
              variants().back());
  const auto id = run.admit(run_of(64)).id;
  run.fill();
  const planes sinks = run.stored(id, 0, {0, 64});
  for (int step = 0; step < 1000; ++step) {
    run.append(id, {step});
    step % 333 == 0 ? static_cast<void>(run.step()) : run.fill();
    if (step == 0) CHECK(run.cache().gather(0, id, {0, 64}).first != sinks.first);
  }
  CHECK(run.cache().gather(0, id, {0, 4}).first == run.stored(id, 0, {0, 4}).first);
}

TEST_CASE("rotary outlier channels cost int4 keys little") {
  constexpr int length = 8192;
  constexpr std::size_t width = 128;
  const kvcache::rope rope(width);
  const auto error_with = [&](float constant) {
    std::vector<float> keys = noise(length * width, 1);
    for (int position = 0; position < length; ++position) {
      const auto key = std::span(keys).subspan(static_cast<std::size_t>(position) * width, width);
      key[width / 2 - 1] += constant;
      key[width - 1] += constant;
      rope.apply(key, width, position);
    }
    const auto cache = make_cache({.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = width},
                                   .storage = int4_storage,
                                   .blocks = 128},
                                  variants().front());
    const auto id = cache->admit(run_of(length), {}).value().id;
    cache->prepare();
    cache->write(0, {keys, keys});
    const std::vector<float> read = cache->gather(0, id, {0, length}).first;
    double squares = 0;
    for (std::size_t i = 0; i < keys.size(); ++i) squares += std::pow(read[i] - keys[i], 2);
    return std::sqrt(squares / static_cast<double>(keys.size()));
  };
  const double plain = error_with(0);
  CHECK((0.05 < plain && plain < 0.1));
  CHECK(error_with(300) < 1.5 * plain);
}

}  // namespace
}  // namespace test
