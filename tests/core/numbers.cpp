#include <bit>
#include <cmath>
#include <kvcache/core/float16.hpp>
#include <kvcache/core/rope.hpp>
#include <kvcache/core/visibility.hpp>

#include "support/checks.hpp"
#include "support/reference.hpp"

namespace test {
namespace {

TEMPLATE_TEST_CASE("16-bit floats round to nearest even, at and around every tie", "", kvcache::half,
                   kvcache::bfloat16) {
  constexpr bool is_half = std::is_same_v<TestType, kvcache::half>;
  const auto value_of = [](int bits) {
    return static_cast<float>(std::bit_cast<TestType>(static_cast<std::uint16_t>(bits)));
  };
  constexpr int infinity = is_half ? 0x7C00 : 0x7F80;
  int wrong = 0;
  for (int bits = 0; bits + 1 < infinity; ++bits) {
    const float tie = value_of(bits) + (value_of(bits + 1) - value_of(bits)) / 2;
    const std::vector values{value_of(bits), std::nextafter(tie, 0.0F), tie, -tie, std::nextafter(tie, INFINITY)};
    const std::vector<float> expected = as_stored(values, is_half ? number::f16 : number::bf16);
    for (std::size_t i = 0; i < values.size(); ++i)
      wrong += static_cast<float>(TestType(values[i])) != expected[i] ? 1 : 0;
    wrong += TestType(value_of(bits)).bits != bits ? 1 : 0;
  }
  CHECK(wrong == 0);
  CHECK(TestType(is_half ? 65'520.0F : 3.4e38F).bits == infinity);
  CHECK(static_cast<float>(TestType(-INFINITY)) == -INFINITY);
  CHECK(std::isnan(static_cast<float>(TestType(NAN))));
}

TEST_CASE("RoPE scores depend only on distance, millions of tokens in") {
  const kvcache::rope rope(64, 10'000, GENERATE(kvcache::rope_pairs::halves, kvcache::rope_pairs::adjacent));
  const auto score = [&](std::int64_t start) {
    std::vector<float> query = noise(80, 1);
    std::vector<float> key = noise(80, 2);
    rope.apply(query, 80, start + 37);
    rope.apply(key, 80, start);
    return std::inner_product(query.begin(), query.end(), key.begin(), 0.0);
  };
  CHECK(std::abs(score(4'000'000) - score(0)) < 1e-5);
}

TEST_CASE("RoPE turns the pairs that it is told to") {
  std::vector<float> halves{1, 0, 0, 0, 9};
  std::vector<float> adjacent = halves;
  kvcache::rope(4).apply(halves, 5, 1);
  kvcache::rope(4, 10'000, kvcache::rope_pairs::adjacent).apply(adjacent, 5, 1);
  CHECK(halves == std::vector<float>{std::cos(1.0F), 0, std::sin(1.0F), 0, 9});
  CHECK(adjacent == std::vector<float>{std::cos(1.0F), std::sin(1.0F), 0, 0, 9});
  CHECK_THROWS_WITH(kvcache::rope(6).apply(halves, 5, 1), ContainsSubstring("rotary size (6)"));
}

TEST_CASE("the masking rule equals renumbering the kept tokens") {
  const int layer_window = GENERATE(0, 1, 4, 6, 9);
  const kvcache::token_retention retention =
      GENERATE(values<kvcache::token_retention>({{0, 0}, {0, 5}, {3, 1}, {3, 5}}));
  for (int position = 0; position < 20; ++position) {
    const kvcache::visible_keys keys = visible_from(position, layer_window, retention);
    std::vector<int> seen;
    for (int key = 0; key < 25; ++key) {
      if (keys.sinks.contains(key)) seen.push_back(key);
      if (keys.recent.contains(key)) seen.push_back(key);
    }
    REQUIRE(seen == seen_by(position, layer_window, retention.sinks, retention.window));
  }
}

}  // namespace
}  // namespace test
