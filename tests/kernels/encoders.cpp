#include <array>

#include "support/device.hpp"

namespace test {
namespace {

std::span<const float> row_of(const std::vector<float>& values, int index, int width) {
  return std::span(values).subspan(static_cast<std::size_t>(index) * static_cast<std::size_t>(width),
                                   static_cast<std::size_t>(width));
}

TEST_CASE("every token of a decoder reads all its encoder's keys, even if those are fewer") {
  constexpr int size = 64;
  const variant way = variants().back();
  const storage_kind storage = all_storage[GENERATE(1U, 3U, 5U)];
  const int length = GENERATE(5, 64, 70);
  const auto cache = make_cache({.model = small_layer(), .storage = storage}, way);

  const std::array media{kvcache::media_range{0, length, "a recording"}};
  const auto encoder = cache->admit(run_of(length), {.media = media, .is_encoder = true}).value().id;
  cache->prepare();
  const auto count = static_cast<std::size_t>(length) * 2 * size;
  cache->write(0, {noise(count, 1), noise(count, 2)});
  cache->commit(encoder, run_of(length));
  const planes held = cache->gather(0, encoder, {0, length});

  constexpr int tokens = 21;
  for (const int prompt : {tokens - 1, 1})
    cache->attach_encoder(cache->admit(run_of(prompt, 1000 * prompt), {}).value().id, encoder);
  cache->prepare();
  const std::vector<float> queries = as_stored(noise(std::size_t{tokens} * 4 * size, 3), way.inputs);
  const attend_result result = cache->attend(0, {.queries = queries, .is_causal = false, .reads_encoder = true});

  std::vector<double> expected;
  for (int query = 0; query < tokens * 4; ++query) {
    reference_softmax softmax;
    for (int key = query % 4 / 2; key < 2 * length; key += 2)
      softmax.add(row_of(queries, query, size), row_of(held.first, key, size), row_of(held.second, key, size));
    softmax.finish(expected);
  }
  CAPTURE(storage.first, length);
  CHECK(error_of(result.output, expected) < way.tolerance(storage));
}

}  // namespace
}  // namespace test
