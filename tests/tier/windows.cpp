#include "support/checks.hpp"
#include "tier/rig.hpp"

namespace test {
namespace {

TEST_CASE("with tiers, no hit under a window is shorter than without") {
  const kvcache::cache_config config = small_config(GENERATE(values<std::vector<int>>({{32}, {32, 32, 0}})), 1 << 17);
  const int length = GENERATE(160, 200);
  const auto hits = [&](bool has_tiers) {
    rig<> subject(config);
    kvcache::tiers chain(subject.cache, {.identity = identity});
    if (has_tiers) chain.add(kvcache::host_store({.bytes = 1 << 20}));
    std::vector<std::size_t> found;
    for (int chat = 0; chat < 4; ++chat) {
      const tokens prompt = run_of(length, 1000 * chat);
      subject.cache.release(subject.start(prompt));
      chain.store(prompt);
      chain.wait();
      static_cast<void>(chain.fetch(prompt));
      chain.wait();
      for (int earlier = 0; earlier <= chat; ++earlier)
        found.push_back(subject.cache.probe(run_of(length + 1, 1000 * earlier)));
    }
    return found;
  };
  const std::vector<std::size_t> without = hits(false);
  CHECK(std::cmp_equal(without[1], length));
  CHECK(hits(true) == without);
}

}  // namespace
}  // namespace test
