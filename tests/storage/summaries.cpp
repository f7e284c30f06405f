#include <array>
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <kvcache/storage/two_centroids.hpp>

namespace test {
namespace {

constexpr int summarized_width = 8;
using small_summary = std::array<std::byte, kvcache::two_centroids::bytes(summarized_width)>;

small_summary summary_of_run(const auto& key) {
  small_summary summary{};
  kvcache::two_centroids::summarize(key, summarized_width, summary.data());
  return summary;
}

float score_along(int channel, const small_summary& summary) {
  std::array<float, summarized_width> query{};
  query.at(static_cast<std::size_t>(channel)) = 1;
  return kvcache::two_centroids::score(query.data(), summarized_width, summary.data());
}

TEST_CASE("a run of equal keys scores the logarithm of its true sum") {
  for (const float value : {0.0F, 3.0F, -2.0F}) {
    const small_summary summary = summary_of_run([&](int /*token*/, int /*channel*/) { return value; });
    CHECK(std::abs(score_along(1, summary) - (value + std::log(16.0F))) < 0.01F);
  }
}

TEST_CASE("a key unlike its neighbours has a cluster of its own, though RoPE turns other channels farther") {
  const small_summary summary = summary_of_run([](int token, int channel) {
    const float angle = 0.25F * static_cast<float>(token);
    if (channel < 2) return 10 * (channel == 0 ? std::cos(angle) : std::sin(angle));
    return channel == 2 && token == 6 ? 5.0F : 0.0F;
  });
  const auto sizes = kvcache::two_centroids::trailer_of(summary.data(), summarized_width);
  CHECK(static_cast<float>(sizes.log_sizes[0]) == 0);
  // Channel 3 is 0 in every key, so the difference is all the odd key's.
  const float expected = std::log((15 + std::exp(5.0F)) / 16);
  CHECK(std::abs(score_along(2, summary) - score_along(3, summary) - expected) < 0.05F);
}

}  // namespace
}  // namespace test
