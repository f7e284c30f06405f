#include <array>
#include <bit>
#include <cmath>
#include <kvcache/conformance/format.hpp>
#include <kvcache/interop/ggml.hpp>
#include <kvcache/kvcache.hpp>

#include "formats/rotated.hpp"
#include "support/checks.hpp"
#include "support/reference.hpp"

namespace test {
namespace {

using namespace kvcache;

/// Writes tokens of one head, and reads them back.
template <class Format>
std::vector<float> round_trip(const std::vector<float>& values, int head_size) {
  cache<kv<Format>> pool(
      {.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = head_size}, .pool_bytes = 1 << 16});
  cpu_context cpu(1);
  const int length = static_cast<int>(values.size()) / head_size;
  const auto id = pool.admit(run_of(length)).value().id;
  write(cpu, pool.view().layer(0), pool.prepare(), values, values);
  std::vector<float> read(values.size());
  gather(cpu, pool.view().layer(0), id.index, {0, length}, read, read);
  return read;
}

TEMPLATE_TEST_CASE("every 8-bit float has its value, and ties round to even", "", fp8_e4m3, fp8_e5m2) {
  constexpr bool is_e4m3 = std::is_same_v<TestType, fp8_e4m3>;
  constexpr int steps = is_e4m3 ? 8 : 4;
  const auto value_of = [&](int bits) {
    return std::ldexp(static_cast<float>(bits < steps ? 2 * bits : steps + bits % steps),
                      bits / steps - (is_e4m3 ? 10 : 17));
  };
  constexpr int last = is_e4m3 ? 126 : 123;
  REQUIRE(value_of(last) == TestType::largest_code);
  for (int bits = 0; bits <= last; ++bits) {
    CAPTURE(bits);
    REQUIRE(TestType::encode(value_of(bits)).bits == bits);
    REQUIRE(static_cast<float>(TestType::encode(-value_of(bits))) == -value_of(bits));
    if (bits < last) REQUIRE(TestType::encode((value_of(bits) + value_of(bits + 1)) / 2).bits == bits + bits % 2);
  }
  CHECK(TestType::encode(INFINITY).bits == last);
  CHECK(std::isnan(static_cast<float>(TestType::encode(NAN))));
}

TEST_CASE("fp8 has a scale for each token, and saturates without one") {
  const std::vector<float> values{0.01F, 0, 0, 465, 1000, -1000};
  const std::vector<float> scaled = round_trip<fp8_e4m3>(values, 3);
  for (std::size_t i = 0; i < values.size(); ++i) CHECK(std::abs(scaled[i] - values[i]) <= std::abs(values[i]) / 16);
  CHECK(round_trip<unscaled<fp8_e4m3>>(values, 3) == std::vector<float>{5 * 0x1p-9F, 0, 0, 448, 448, -448});
}

TEST_CASE("the quantized formats conform") {
  CHECK_NOTHROW(conformance::check_format<int4>(1.0F / 8));
  CHECK_NOTHROW(conformance::check_format<fp8_e4m3>(1.0F / 27));
  CHECK_NOTHROW(conformance::check_format<fp8_e5m2>(1.0F / 13));
  CHECK_NOTHROW(conformance::check_format<q8_0>(0.005F));
  CHECK_NOTHROW(conformance::check_format<q4_0>(0.126F));
  CHECK_NOTHROW(conformance::check_format<formats::rotated<q8_0>>(0.02F));
  CHECK_THROWS_WITH(conformance::check_format<formats::rotated<q4_0>>(0.02F), ContainsSubstring("is read back as"));
}

TEST_CASE("q8_0 and q4_0 have ggml's bytes") {
  STATIC_CHECK((sizeof(q8_0::code) == 34 && sizeof(q4_0::code) == 18));
  float values[32]{16, -16, 3, -2.9F};
  values[16] = -5;
  const auto four = q4_0::encode(values);
  CHECK(static_cast<float>(four.scale) == -2);
  CHECK(std::vector<int>(four.pairs, four.pairs + 5) == std::vector{0xB0, 0x8F, 0x87, 0x89, 0x88});
  const auto eight = q8_0::encode(values);
  CHECK(std::vector<int>(eight.steps, eight.steps + 5) == std::vector{127, -127, 24, -23, 0});
}

TEMPLATE_TEST_CASE("ggml's formats saturate a finite value, and keep a NaN", "", q8_0, q4_0) {
  const auto stored = [](float value, int channel) {
    float values[32]{value, 1};
    TestType::decode(TestType::encode(values), values);
    return values[channel];
  };
  const float largest = std::is_same_v<TestType, q8_0> ? 127 * 65504.0F : 8 * 65504.0F;
  CHECK(stored(-3e38F, 0) == -largest);
  CHECK(stored(3e38F, 0) == largest);
  CHECK(stored(3e38F, 2) == 0);
  CHECK(std::isnan(stored(INFINITY, 1)));
  CHECK(std::isnan(stored(NAN, 2)));
}

TEST_CASE("the example rotation is Hadamard's") {
  struct exact {
    enum : std::uint8_t { channels = 32 };
    using code = std::array<float, channels>;
    static code encode(const float (&values)[channels]) { return std::to_array(values); }
  };
  for (unsigned row = 0; row < 64; ++row) {
    float values[64]{};
    values[row] = 8;
    const auto turned = formats::rotated<exact>::encode(values);
    for (unsigned column = 0; column < 64; ++column)
      REQUIRE(turned.codes[column / 32][column % 32] == (std::popcount(row & column) % 2 == 0 ? 1 : -1));
  }
}

}  // namespace
}  // namespace test
