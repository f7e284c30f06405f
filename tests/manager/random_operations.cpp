#include <catch2/catch_get_random_seed.hpp>
#include <kvcache/alloc/lowest_first.hpp>
#include <kvcache/eviction/adaptive.hpp>
#include <kvcache/eviction/sink_window.hpp>
#include <kvcache/table/paged_table.hpp>

#include "manager/naive_model.hpp"

namespace test {
namespace {

using namespace kvcache;

template <class Eviction, class Allocator, class Table>
struct policies {
  using eviction = Eviction;
  using type = manager<Eviction, Allocator, Table>;
};

TEMPLATE_TEST_CASE("random operations agree with a naive model", "", (policies<lru, free_list, flat_table>),
                   (policies<lfu, lowest_first, flat_table>), (policies<adaptive, free_list, paged_table>),
                   (policies<sink_window<lfu>, lowest_first, paged_table>)) {
  const std::vector<int> windows = GENERATE(values<std::vector<int>>({{}, {6}, {5, 5, 0}, {1, 9, 0}}));
  const int block_size = GENERATE(1, 4, 8);
  const std::size_t blocks = GENERATE(14U, 60U, 4000U);
  const auto seed = static_cast<std::uint32_t>(mix(Catch::getSeed(), std::ssize(windows) * 100 + block_size) + blocks);
  CAPTURE(windows, block_size, blocks, seed);

  typename TestType::eviction eviction;
  token_retention retention;
  if constexpr (requires { eviction.retention(); }) {
    retention = {.sinks = static_cast<int>(seed % 6), .window = 7};
    eviction = typename TestType::eviction(retention);
  }
  const manager_config config{.model = {.layers = 3, .windows = windows},
                              .blocks = blocks * (block_size == 1 ? 3 : 1),
                              .block_size = block_size,
                              .limits = {.sequences = 5, .rewind = static_cast<int>(seed / 6 % 4)},
                              .staging_parts = static_cast<int>(seed / 24 % 4) / 2};
  naive_model<typename TestType::type>(config, std::move(eviction), retention, seed).run(1200);
}

TEST_CASE("random operations agree with a naive model where default tables share pages") {
  const manager_config config{.model = {.layers = 3, .windows = {5, 5, 0}},
                              .blocks = 100'000,
                              .block_size = 1,
                              .limits = {.sequences = 5, .rewind = 2}};
  naive_model<manager<>> model(config, lru(), {}, Catch::getSeed());
  REQUIRE(model.manager().table_words() < 1'500'000);  // half of what flat rows would take
  model.run(1000);
}

TEMPLATE_TEST_CASE("random operations under a budget agree with a naive model", "",
                   (policies<budget<attention_weighted, lfu>, free_list, flat_table>),
                   (policies<budget<position_weighted, fifo>, lowest_first, paged_table>)) {
  const std::vector<int> windows = GENERATE(values<std::vector<int>>({{}, {30}, {3, 25, 0}}));
  const int block_size = GENERATE(1, 4);
  const std::size_t blocks = GENERATE(40U, 4000U);
  const int context = GENERATE(28, 100'000);
  const auto seed = static_cast<std::uint32_t>(mix(Catch::getSeed(), std::ssize(windows) * 100 + block_size) + blocks);
  CAPTURE(windows, block_size, blocks, context, seed);

  const token_budget allowance{.tokens = 20, .sinks = static_cast<int>(seed % 6), .recent = 3, .context = context};
  const manager_config config{.model = {.layers = 3, .windows = windows},
                              .blocks = blocks * (block_size == 1 ? 3 : 1),
                              .block_size = block_size,
                              .limits = {.sequences = 5, .rewind = static_cast<int>(seed / 6 % 4)},
                              .staging_parts = static_cast<int>(seed / 24 % 4) / 2};
  naive_model<typename TestType::type>(config, typename TestType::eviction(allowance),
                                       {allowance.sinks, context - allowance.sinks}, seed, allowance)
      .run(1500);
}

}  // namespace
}  // namespace test
