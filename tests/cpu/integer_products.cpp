#include <algorithm>
#include <cmath>

#include "support/session.hpp"

namespace test {
namespace {

constexpr int prompt_tokens = 330;

/// The output of a prompt's last `count` tokens, in a cache with one KV head.
std::vector<float> last_outputs(const cache_spec& spec, const variant& way, const planes& written,
                                const std::vector<float>& queries, int count) {
  const auto cache = make_cache(spec, way);
  const auto id = cache->admit(run_of(prompt_tokens - count), {}).value().id;
  const std::ptrdiff_t early = std::ptrdiff_t{prompt_tokens - count} * spec.model.head_size;
  cache->prepare();
  cache->write(0, written);
  cache->commit(id, run_of(prompt_tokens - count));
  REQUIRE(cache->reserve(id, static_cast<std::size_t>(count)));
  cache->prepare();
  cache->write(0, {{written.first.begin() + early, written.first.end()},
                   {written.second.begin() + early, written.second.end()}});
  return cache->attend(0, {.queries = queries}).output;
}

std::vector<double> exact_outputs(const planes& held, const std::vector<float>& queries, std::size_t width) {
  std::vector<double> outputs;
  for (std::size_t query = 0; query < queries.size(); query += width) {
    reference_softmax softmax;
    for (std::size_t at = 0; at < held.first.size(); at += width)
      softmax.add({&queries[query], width}, {&held.first[at], width}, {&held.second[at], width});
    softmax.finish(outputs);
  }
  return outputs;
}

TEST_CASE("integer products add less than a quarter of their format's error") {
  const variant way = GENERATE(from_range(variants()));
  const auto [format, block_size] = GENERATE(table<number, int>({{number::int8, 32}, {number::int4, 64}}));
  const auto [heads, head_size] = GENERATE(table<int, int>({{7, 64}, {13, 96}, {22, 128}}));
  const bool has_outliers = GENERATE(false, true);
  CAPTURE(way.name, format, heads, has_outliers);
  const auto width = static_cast<std::size_t>(head_size);

  planes raw{noise(prompt_tokens * width, 1), noise(prompt_tokens * width, 2)};
  std::vector<float> queries = noise(static_cast<std::size_t>(heads) * width, 3);
  for (std::size_t i = 0; has_outliers && i < raw.first.size(); ++i) {
    if (i % width == 5) raw.first[i] *= 12;
    if (i % width == 9) raw.first[i] += 40;
    if (i % width == 11) raw.first[i] *= 300;
    if (i % width == 11 && i < queries.size()) queries[i] /= 300;
    raw.second[i] *= std::ldexp(1.0F, static_cast<int>(i / width % 7) - 3);
  }
  raw = {as_stored(raw.first, way.inputs), as_stored(raw.second, way.inputs)};
  queries = as_stored(queries, way.inputs);

  planes stored{as_stored(raw.first, number::f16), {}};
  seal(stored.first, prompt_tokens, block_size, head_size, format);
  for (std::size_t at = 0; at < raw.second.size(); at += width) {
    const std::vector<float> row = as_stored({&raw.second[at], width}, format);
    stored.second.insert(stored.second.end(), row.begin(), row.end());
  }
  const std::vector<double> expected = exact_outputs(stored, queries, width);
  const double format_error =
      error_of(std::vector<float>(expected.begin(), expected.end()), exact_outputs(raw, queries, width));

  const cache_spec spec{.model = {.layers = 1, .query_heads = heads, .kv_heads = 1, .head_size = head_size},
                        .storage = {.first = format}};
  CHECK(error_of(last_outputs(spec, way, raw, queries, 1), expected) < format_error / 4);
}

TEST_CASE("integer products give the same bits whatever the chunk, layout and threads") {
  const variant way = GENERATE(from_range(variants()));
  const auto [heads, head_size] = GENERATE(table<int, int>({{1, 128}, {2, 96}, {3, 64}}));
  cache_spec spec{.model = {.layers = 1, .query_heads = heads, .kv_heads = 1, .head_size = head_size},
                  .storage = all_storage[GENERATE(2U, 3U, 5U)]};
  spec.model.windows = {GENERATE(0, 150)};
  const auto width = static_cast<std::size_t>(head_size);
  const planes written{noise(prompt_tokens * width, 1), noise(prompt_tokens * width, 2)};
  const std::ptrdiff_t token_floats = std::ptrdiff_t{heads} * head_size;
  const std::vector<float> queries = noise(static_cast<std::size_t>(80 * token_floats), 3);
  const auto last_output = [&](int chunk, kvcache::block_layout layout, int threads) {
    spec.layout = layout;
    spec.threads = threads;
    const auto all = last_outputs(spec, way, written, {queries.end() - chunk * token_floats, queries.end()}, chunk);
    return std::vector(all.end() - token_floats, all.end());
  };

  using enum kvcache::block_layout;
  const std::vector<float> alone = last_output(1, native, 1);
  CHECK(last_output(80, native, 3) == alone);
  CHECK(last_output(2, token_major, 2) == alone);
  CHECK(last_output(13, transposed_keys, 2) == alone);
}

TEST_CASE("a NaN in a quantized key, a value or a query is not rounded away") {
  const variant way = GENERATE(from_range(variants()));
  constexpr std::size_t width = 64;
  const cache_spec spec{.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = width},
                        .storage = all_storage[GENERATE(3U, 5U)]};
  planes written{noise(prompt_tokens * width, 1), noise(prompt_tokens * width, 2)};
  std::vector<float> query = noise(width, 3);
  float* const places[] = {&written.first[70 * width + 3], &written.second[70 * width + 3], &query[3]};
  *places[GENERATE(0, 1, 2)] = NAN;
  const std::vector<float> output = last_outputs(spec, way, written, query, 1);
  CHECK(std::all_of(output.begin(), output.end(), [](float value) { return std::isnan(value); }));
}

}  // namespace
}  // namespace test
