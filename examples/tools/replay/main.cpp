#include <CLI/CLI.hpp>
#include <algorithm>
#include <exception>
#include <iostream>
#include <kvcache/core/version.hpp>
#include <map>
#include <numeric>
#include <set>

#include "replay/output.hpp"
#include "replay/timed.hpp"

namespace replay {
namespace {

struct options {
  std::string file;
  trace_units units;
  std::string workload;
  std::uint32_t seed = 1;
  std::vector<std::size_t> capacities{1000, 2000, 4000, 8000, 16000};
  std::vector<std::string> evictions{"fifo", "lru", "lfu", "adaptive", "optimum"};
  int block_size = 512;
  std::string model;
  std::vector<std::size_t> spacings{0};
  bool matches_lru = false;
  bool is_timed = false;
  cost_model costs{.gpus = 16};
  int reserved_length = 0;
  bool json = false;
  std::string plot;
};

void add_options(CLI::App& app, options& chosen) {
  app.option_defaults()->always_capture_default();
  app.set_version_flag("--version", std::string(kvcache::version));
  auto* file = app.add_option("TRACE", chosen.file, "Requests in Mooncake's format, one JSON object a line");
  auto* workload = app.add_option("--workload", chosen.workload, "Generate a trace instead")
                       ->check(CLI::IsMember(workload_names))
                       ->excludes(file);
  app.add_option("--tokens-per-id", chosen.units.tokens_per_id, "The tokens that each of the trace's hash_ids covers")
      ->check(CLI::Range(1, 1 << 24))
      ->excludes(workload);
  static const std::map<std::string, double> milliseconds{{"s", 1e3}, {"ms", 1}, {"us", 1e-3}, {"ns", 1e-6}};
  app.add_option_function<std::string>(
         "--timestamp-unit", [&](const std::string& unit) { chosen.units.timestamp_ms = milliseconds.at(unit); },
         "What the trace's timestamps count")
      ->check(CLI::IsMember(milliseconds))
      ->default_str("ms")
      ->excludes(workload);
  app.add_option("--seed", chosen.seed, "For --workload");
  app.add_option("--capacity-blocks", chosen.capacities, "Sizes of the pool")
      ->delimiter(',')
      ->check(CLI::Range(1, 1 << 26));
  app.add_option("--eviction", chosen.evictions, "Reclaim orders; the optimum knows the future")
      ->delimiter(',')
      ->transform(CLI::IsMember(std::vector(chosen.evictions), CLI::ignore_case));
  app.add_option("--block-size", chosen.block_size, "Tokens in a block; by default, one id's")
      ->check(CLI::IsMember({1, 2, 4, 8, 16, 32, 64, 128, 256, 512}));
  auto* timed = app.add_flag("--timed", chosen.is_timed, "Simulate arrivals, batching and preemption");
  auto* model = app.add_option("--model", chosen.model, "Cache this model's windows and states, from its config.json")
                    ->type_name("CONFIG_OR_FOLDER")
                    ->excludes(timed);
  app.add_option("--checkpoint-spacing", chosen.spacings,
                 "Also save the model's states every so many tokens; 0 is never")
      ->delimiter(',')
      ->check(CLI::Range(0, 1 << 30))
      ->needs(model);
  app.add_flag("--match-lru", chosen.matches_lru, "Find the pool with which lru has the same hits")->excludes(timed);
  app.add_option("--gpus", chosen.costs.gpus, "For --timed: the H200s that share the work")->check(CLI::Range(1, 4096));
  app.add_option("--reserve", chosen.reserved_length,
                 "For --timed: compare with reserving this many tokens for each request")
      ->check(CLI::Range(1, 1 << 25));
  app.add_flag("--json", chosen.json, "Print a line of JSON for each capacity and policy");
  app.add_option("--plot", chosen.plot, "Draw the hit rates")->type_name("FILE.svg");
}

/// Fills in what the flags imply.
void complete(const CLI::App& app, options& chosen) {
  const auto unless_given = [&](const char* flag, auto& value, const std::remove_cvref_t<decltype(value)>& implied) {
    if (app.count(flag) == 0) value = implied;
  };
  if (chosen.file.empty() && chosen.workload.empty()) throw CLI::RequiredError("TRACE or --workload");
  unless_given("--block-size", chosen.block_size, std::gcd(chosen.block_size, chosen.units.tokens_per_id));
  if (app.count("--model") > 0) {
    if (chosen.model.empty()) throw CLI::ValidationError("--model is empty");
    if (chosen.workload == "h200") throw CLI::ValidationError("--model cannot go with --workload h200, which is timed");
    unless_given("--eviction", chosen.evictions, {"lru", "adaptive"});
    if (std::count(chosen.evictions.begin(), chosen.evictions.end(), "optimum") > 0)
      throw CLI::ValidationError("--model has no optimum, which knows nothing of windows and states");
  }
  if (chosen.workload == "h200") {
    // What 141 GB leave after 70 of weights and 5 of activations.
    constexpr double pool_bytes = 66e9;
    chosen.is_timed = true;
    unless_given("--block-size", chosen.block_size, 16);
    unless_given("--capacity-blocks", chosen.capacities,
                 {static_cast<std::size_t>(pool_bytes / chosen.costs.token_bytes / chosen.block_size)});
    unless_given("--eviction", chosen.evictions, {"lru"});
    unless_given("--gpus", chosen.costs.gpus, 1);
    unless_given("--reserve", chosen.reserved_length, 4096);
  } else if (chosen.is_timed) {
    unless_given("--eviction", chosen.evictions, {"lru", "adaptive"});
  } else if (app.count("--gpus") + app.count("--reserve") > 0) {
    throw CLI::ValidationError("--gpus and --reserve need --timed");
  }
  if (chosen.is_timed && std::count(chosen.evictions.begin(), chosen.evictions.end(), "optimum") > 0)
    throw CLI::ValidationError("--timed has no optimum, since there the order of the requests depends on the policy");
  if (chosen.reserved_length != 0 && !chosen.plot.empty())
    throw CLI::ValidationError("--plot draws no run with --reserve");
  std::sort(chosen.capacities.begin(), chosen.capacities.end());
}

void add_runs(results& lines, const trace& requests, const pool_choice& pool, const options& chosen) {
  nlohmann::ordered_json start{{"eviction", pool.eviction},
                               {"capacity_blocks", pool.blocks},
                               {"block_size", pool.block_size},
                               {"requests", requests.size()}};
  if (!chosen.model.empty()) start["pool_bytes"] = pool.blocks * pool.model.capacity_bytes;
  if (pool.model.state_parts != 0) start["checkpoint_spacing"] = pool.checkpoint_spacing;
  if (!chosen.is_timed) {
    const double rate = hit_rate(requests, pool);
    lines.emplace_back(start)["hit_rate"] = rate;
    if (chosen.matches_lru && pool.eviction != "lru" && pool.eviction != "optimum")
      lines.back()["lru_blocks"] = blocks_for_lru(requests, pool, rate);
    return;
  }
  for (const int reserved : std::set{0, chosen.reserved_length}) {
    const timed_result found = run_timed(requests, pool, chosen.costs, reserved);
    lines.emplace_back(start).update({{"simulated", true},
                                      {"gpus", chosen.costs.gpus},
                                      {"memory", reserved != 0 ? "reserved" : "paged"},
                                      {"hit_rate", found.hit_rate},
                                      {"ttft_median_ms", found.median_ttft_ms},
                                      {"ttft_p99_ms", found.p99_ttft_ms},
                                      {"tokens_per_s", found.tokens_per_second},
                                      {"concurrency", found.concurrency},
                                      {"wasted_share", found.wasted_share},
                                      {"preemptions", found.preemptions}});
  }
}

void run(const options& chosen) {
  const hosted_model model = chosen.model.empty() ? hosted_model() : read_model(chosen.model, chosen.block_size);
  if (model.state_parts == 0 && chosen.spacings != options().spacings)
    throw std::runtime_error("--checkpoint-spacing is given, but " + chosen.model + " has no layer with a state");
  const std::size_t policies = chosen.evictions.size() * chosen.spacings.size();
  const trace requests =
      chosen.workload.empty() ? read_trace(chosen.file, chosen.units) : generate(chosen.workload, chosen.seed);
  results lines;
  for (const std::size_t blocks : chosen.capacities) {
    for (const std::string& eviction : chosen.evictions) {
      for (const std::size_t spacing : chosen.spacings)
        add_runs(lines, requests, {eviction, blocks, chosen.block_size, model, spacing}, chosen);
    }
  }
  if (chosen.json) {
    for (const auto& line : lines) std::cout << line.dump() << '\n';
  } else if (chosen.is_timed) {
    print_timed(lines);
  } else {
    print_hit_rates(lines, policies);
  }
  if (!chosen.plot.empty()) draw(lines, policies, chosen.plot);
}

}  // namespace
}  // namespace replay

int main(int argc, char** argv) {
  CLI::App app("Runs a trace of requests through the cache's manager, to choose a policy and a pool size.",
               "kvcache-replay");
  try {
    replay::options chosen;
    replay::add_options(app, chosen);
    app.parse(argc, argv);
    replay::complete(app, chosen);
    replay::run(chosen);
    return 0;
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  } catch (const std::bad_alloc&) {
    std::cerr << "error: out of memory: lower --capacity-blocks\n";
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
  }
  return 1;
}
