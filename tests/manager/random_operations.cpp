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

/// For half of the seeds, all but a few blocks are in slow memory.
std::size_t slow_blocks(std::size_t blocks, std::uint32_t seed) {
  return seed / 96 % 2 == 0 ? 0 : blocks - 1 - seed / 192 % 12;
}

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
                              .staging_parts = static_cast<int>(seed / 24 % 4) / 2,
                              .slow_blocks = slow_blocks(blocks, seed)};
  naive_model<typename TestType::type>(config, std::move(eviction), retention, seed).run(1200);
}

/// A rule that the library does not have: the query's chunk and the one before, of which attention reads a window.
struct keep_two_chunks {
  static constexpr std::string_view name = "two chunks";
  std::int32_t tokens;

  [[nodiscard]] std::int32_t first_needed(std::int32_t position) const noexcept {
    return std::max(position / (tokens / 2) - 1, 0) * (tokens / 2);
  }
  [[nodiscard]] attention_span span() const noexcept { return {.window = tokens / 2}; }
};

TEST_CASE("random operations agree with a naive model under other keep rules") {
  const int block_size = GENERATE(1, 4);
  const std::size_t blocks = GENERATE(60U, 4000U);
  const auto rules =
      GENERATE(values<std::vector<keep_rule>>({{keep_chunk{6}, keep_window{2}},
                                               {keep_chunk{8}, keep_window{8}, keep_all()},
                                               {keep_two_chunks{10}, keep_chunk{3}, keep_two_chunks{10}}}));
  const auto seed = static_cast<std::uint32_t>(mix(Catch::getSeed(), rules[0].tokens() * 100 + block_size) + blocks);
  CAPTURE(rules[0].name(), rules[0].tokens(), block_size, blocks, seed);
  manager_config config{.blocks = blocks * (block_size == 1 ? 3 : 1),
                        .block_size = block_size,
                        .limits = {.sequences = 5, .rewind = static_cast<int>(seed % 4)},
                        .staging_parts = static_cast<int>(seed / 4 % 2)};
  for (const keep_rule& rule : rules) config.model.layer_specs.push_back({.keeps = rule});
  naive_model<manager<>>(config, lru(), {}, seed).run(1000);
  if (rules[0].name() != keep_chunk::name) return;
  const token_retention retention{.sinks = 2, .window = 7};
  naive_model<manager<sink_window<lfu>, lowest_first, paged_table>>(config, sink_window<lfu>(retention), retention,
                                                                    seed)
      .run(1000);
  const token_budget allowance{.tokens = 20, .sinks = 2, .recent = 3, .context = 100'000};
  using scored = budget<attention_weighted, lfu>;
  naive_model<manager<scored>>(config, scored(allowance), {2, 99'998}, seed, allowance).run(1000);
}

TEST_CASE("random operations agree with a naive model of recurrent states") {
  const int block_size = GENERATE(1, 4);
  const std::size_t blocks = GENERATE(30U, 90U, 8000U);
  const keep_rule rule = GENERATE(values<keep_rule>({keep_all(), keep_window{5}}));
  const auto seed = static_cast<std::uint32_t>(mix(Catch::getSeed(), rule.tokens() * 100 + block_size) + blocks);
  CAPTURE(rule.tokens(), block_size, blocks, seed);
  manager_config config{.model = {.layer_specs = {{.recurrent = {1, 8}}, {.keeps = rule, .index = {8}}}},
                        .blocks = blocks * (block_size == 1 ? 3 : 1),
                        .block_size = block_size,
                        .limits = {.sequences = 5, .rewind = static_cast<int>(seed % 4)},
                        .staging_parts = static_cast<int>(seed / 4 % 2),
                        .prompts = {.checkpoint_spacing = std::size_t{seed} / 8 % 3 * 4},
                        .state_parts = static_cast<int>(1 + seed / 24 % 3),
                        .slow_blocks = slow_blocks(blocks, seed)};
  naive_model<manager<>>(config, lru(), {}, seed).run(1500);
  config.model.layer_specs.emplace_back();
  naive_model<manager<adaptive, free_list, paged_table>>(config, adaptive(), {}, seed).run(1500);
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
