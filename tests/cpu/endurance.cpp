#include <malloc.h>

#include <fstream>
#include <kvcache/kvcache.hpp>

#include "support/checks.hpp"
#include "support/reference.hpp"

namespace test {
namespace {

constexpr int width = 8;
constexpr int sinks = 4;
constexpr int window = 60;

std::vector<float> raw(int position, int tensor) {
  return noise(width, mix(static_cast<std::uint64_t>(position), tensor));
}

std::vector<float> rotated(int position, int tensor, int to) {
  static const kvcache::rope rope(width);
  std::vector<float> head = raw(position, tensor);
  rope.apply(head, width, to);
  return head;
}

std::size_t resident_pages() {
  std::size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages;
}

TEST_CASE("five million tokens stream through sinks and a window in flat memory, and attention is still right") {
  constexpr int length = 5'000'000;
  constexpr int chunk = 25;
  using streaming = kvcache::sink_window<>;
  kvcache::cache<kvcache::kv<kvcache::f32>, streaming> cache(
      {.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = width}, .pool_bytes = 1 << 16},
      streaming({.sinks = sinks, .window = window}));
  kvcache::cpu_context cpu(1);
  const auto id = cache.admit({}).value().id;

  std::vector<float> tensors[4];  // keys, values, queries, sink queries
  std::vector<float> output(std::size_t{chunk} * width);
  std::size_t max_blocks = 0;
  int max_entries = 0;
  const auto stream_to = [&](int end) {
    for (auto first = static_cast<int>(cache.length(id)); first < end && cache.reserve(id, chunk); first += chunk) {
      const kvcache::batch_view batch = cache.prepare();
      for (auto& tensor : tensors) tensor.clear();
      for (int token = 0; token < chunk; ++token) {
        const int at = batch.positions[token];
        const std::vector<float> made[] = {rotated(at, 0, at), raw(at, 1), rotated(at, 2, at),
                                           rotated(at, 2, batch.sink_positions[token])};
        for (int i = 0; i < 4; ++i) tensors[i].insert(tensors[i].end(), made[i].begin(), made[i].end());
      }
      kvcache::write(cpu, cache.view().layer(0), batch, tensors[0], tensors[1]);
      kvcache::attend(cpu, cache.view().layer(0), batch, tensors[2], output, {.sink_queries = tensors[3]});
      max_blocks = std::max(max_blocks, cache.statistics().blocks - cache.statistics().free_blocks);
      max_entries = std::max(max_entries, cache.table().size(id.index));
      cache.commit(id, run_of(chunk, first));
    }
  };

  stream_to(100'000);
  const auto early = std::tuple(max_blocks, max_entries);
  const std::size_t pages = resident_pages();
  const std::size_t heap = ::mallinfo2().uordblks;
  stream_to(length);
  const std::size_t later_heap = ::mallinfo2().uordblks;
  const std::size_t later_pages = resident_pages();
  REQUIRE(cache.length(id) == length);
  CHECK(std::tuple(max_blocks, max_entries) == early);
  CHECK(max_entries <= 9);
  CHECK(later_heap <= heap + 4096);
  CHECK(later_pages <= pages + 16);

  // Fresh attention over the kept tokens, renumbered from 0.
  reference_softmax fresh;
  std::vector<std::vector<float>> values;
  for (int place = 0; place < sinks + window; ++place) {
    const int position = place < sinks ? place : length - sinks - window + place;
    fresh.add(rotated(length - 1, 2, sinks + window - 1), rotated(position, 0, place),
              values.emplace_back(raw(position, 1)));
  }
  std::vector<double> expected;
  fresh.finish(expected);
  CHECK(error_of(std::span(output).last(width), expected) < 1e-5);
}

}  // namespace
}  // namespace test
