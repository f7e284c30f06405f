// Times `attend` and `write` on one layer, beside the limits of the machine or a baseline. docs/performance.md
// gives the method.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "machine_limits.hpp"
#include "workload.hpp"

namespace {

using bench::workload_spec;
using kvcache::cpu_context;

constexpr int rounds = 9;

/// Reports the median of each figure over the rounds.
class medians {
 public:
  void add(const std::string& name, double value) { samples_[name].push_back(value); }
  void report(benchmark::State& state) {
    for (auto& [name, values] : samples_) {
      std::sort(values.begin(), values.end());
      state.counters[name] = values[values.size() / 2];
    }
  }

 private:
  std::map<std::string, std::vector<double>> samples_;
};

std::string name_of(const workload_spec& spec, const std::string& suffix) {
  using std::to_string;
  return spec.format + "/" + to_string(spec.query_heads) + "x" + to_string(spec.kv_heads) + "x" +
         to_string(spec.head_size) + "/" + (suffix.empty() ? to_string(spec.lengths[0]) : suffix);
}

std::string phase_of(const workload_spec& spec) { return spec.new_tokens == 1 ? "decode/" : "prefill/"; }

void add_case(const std::string& name, const auto& run) {
  benchmark::RegisterBenchmark(name.c_str(), run)->Iterations(rounds)->UseManualTime()->Unit(benchmark::kMillisecond);
}

struct suite {
  cpu_context cpu{};
  cpu_context one_thread{1};
  cpu_context scalar{0, kvcache::instruction_set::portable};
  cpu_context avx2{0,
                   is_supported(kvcache::instruction_set::avx2) ? kvcache::instruction_set::avx2 : cpu.instructions()};
  bench::machine_limits limits{cpu};

  void against_roofline(const workload_spec& spec, const std::string& suffix = "") {
    add_case(phase_of(spec) + name_of(spec, suffix), [this, spec](benchmark::State& state) {
      const auto work = make_workload(spec, cpu);
      medians figures;
      // A shared machine's limits drift within seconds, so each round is set against probes taken just
      // before it. They also evict whatever the last round left in the caches.
      for ([[maybe_unused]] const auto round : state) {
        const double flop_rate = limits.flops_per_second();
        const double bandwidth = limits.bytes_per_second();
        const double seconds = work->time_attend(cpu);
        state.SetIterationTime(seconds);
        const bool is_bound_by_memory = spec.new_tokens == 1 && spec.latent_size == 0;
        figures.add("roofline",
                    (is_bound_by_memory ? work->layer_bytes() / bandwidth : spec.flops() / flop_rate) / seconds);
        figures.add("machine_GB/s", bandwidth / 1e9);
        figures.add("machine_GFLOP/s", flop_rate / 1e9);
      }
      figures.report(state);
    });
  }

  /// `time_ratio` is the case's time over its baseline's. `time(work, is_baseline)` gives either.
  void against_itself(const std::string& name, const workload_spec& spec, const auto& time) {
    add_case(name, [=, this](benchmark::State& state) {
      const auto work = make_workload(spec, cpu);
      compare(state, [&](bool is_baseline) { return time(*work, is_baseline); });
    });
  }

  void against(const workload_spec& baseline, const workload_spec& spec, const std::string& suffix) {
    add_case(phase_of(spec) + name_of(spec, suffix), [=, this](benchmark::State& state) {
      const auto base = make_workload(baseline, cpu);
      const auto work = make_workload(spec, cpu);
      compare(state, [&](bool is_baseline) { return (is_baseline ? base : work)->time_attend(cpu); });
    });
  }

  static void compare(benchmark::State& state, const auto& time) {
    medians figures;
    for ([[maybe_unused]] const auto round : state) {
      const double baseline = time(true);
      const double seconds = time(false);
      state.SetIterationTime(seconds);
      figures.add("time_ratio", seconds / baseline);
    }
    figures.report(state);
  }

  void add_formats() {
    for (const std::string& format : bench::formats) {
      against_roofline({.format = format});
      against_roofline({.lengths = {32768}, .format = format});
      against_roofline({.kv_heads = 32, .format = format});
      against_roofline({.query_heads = 9, .kv_heads = 3, .head_size = 64, .format = format});
      against_roofline({.new_tokens = 512, .format = format});
    }
    for (const int heads : {16, 128})
      against_roofline({.query_heads = heads, .kv_heads = 1, .head_size = 576, .latent_size = 512}, "latent-4096");
    for (const std::string& format : bench::formats) {
      const workload_spec spec{.new_tokens = 512, .format = format};
      against_itself(
          "write/" + name_of(spec, "512-tokens-vs-scalar"), spec,
          [this](bench::workload& work, bool is_baseline) { return work.time_write(is_baseline ? scalar : cpu); });
    }
  }

  void add_batches() {
    workload_spec ragged{.lengths = {}};
    int total = 0;
    for (int index = 0; index < 64; ++index)
      total += ragged.lengths.emplace_back(static_cast<int>(std::lround(16 * std::pow(512, index / 63.0))));
    std::shuffle(ragged.lengths.begin(), ragged.lengths.end(), std::mt19937(1));
    against({.lengths = {total}}, ragged, "ragged-vs-one-sequence");
    const auto on_threads = [this](bench::workload& work, bool is_baseline) {
      return work.time_attend(is_baseline ? one_thread : cpu);
    };
    against_itself("decode/" + name_of(ragged, "ragged-vs-one-thread"), ragged, on_threads);
    against_itself("decode/" + name_of({}, "4096-vs-one-thread"), {}, on_threads);

    const std::vector<int> forks(16, 4096 + 16);
    against({.kv_heads = 32, .lengths = forks}, {.kv_heads = 32, .lengths = forks, .shared_tokens = 4096},
            "16-shared-vs-unshared");

    for (const int kv_heads : {8, 32}) {
      using enum bench::layout;
      for (const auto& [tensors, name] : {std::pair(flashinfer_nhd, "flashinfer-nhd"),
                                          std::pair(flashinfer_hnd, "flashinfer-hnd"), std::pair(vllm, "vllm")}) {
        against({.kv_heads = kv_heads}, {.kv_heads = kv_heads, .tensors = tensors}, name + std::string("-vs-own"));
      }
    }
  }

  /// Each baseline also evicts what the last round read.
  void add_selective_reading() {
    for (cpu_context* const context : {&cpu, &avx2}) {
      if (context == &avx2 && avx2.instructions() == cpu.instructions()) continue;
      for (const char* format : {"f16", "int8", "int4"}) {
        for (const auto& [share, name] : {std::pair(0.25F, "quarter"), std::pair(0.125F, "eighth")}) {
          const workload_spec spec{.lengths = {32768}, .format = format, .read_share = share};
          const std::string suffix = name + ("-vs-full/" + std::string(kvcache::name_of(context->instructions())));
          against_itself("selective/" + name_of(spec, "32768-" + suffix), spec,
                         [context](bench::workload& work, bool is_baseline) {
                           work.read_in_full(is_baseline);
                           return work.time_attend(*context);
                         });
        }
      }
    }
  }

  void add_chosen_keys() {
    const auto against_context = [this](workload_spec spec, const std::string& kind) {
      spec.lengths = {2048};
      const workload_spec whole = spec;
      spec.chosen_tokens = 2048;
      for (const int length : {8192, 131072}) {
        spec.lengths = {length};
        against(whole, spec, "chosen-" + kind + "-2048-of-" + std::to_string(length) + "-vs-2048");
      }
    };
    against_context({.query_heads = 128, .kv_heads = 1, .head_size = 576, .latent_size = 512}, "latent-tokens");
    against_context({.chosen_run = 16}, "runs");
    against_context({.blocks = kvcache::block_layout::head_major}, "head-major-tokens");
    against_context({}, "tokens");
  }

  void add_mass() {
    for (const workload_spec& spec : {workload_spec{.block_size = 16}, workload_spec{.block_size = 4},
                                      workload_spec{.query_heads = 9, .kv_heads = 3, .head_size = 64, .block_size = 16},
                                      workload_spec{.query_heads = 9, .kv_heads = 3, .head_size = 64, .block_size = 4},
                                      workload_spec{.new_tokens = 512, .block_size = 16}}) {
      against_itself(phase_of(spec) + name_of(spec, "block-" + std::to_string(spec.block_size) + "-mass-vs-none"), spec,
                     [this](bench::workload& work, bool is_baseline) {
                       work.report_mass(!is_baseline);
                       return work.time_attend(cpu);
                     });
    }
  }
};

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;

  suite cases;
  benchmark::AddCustomContext("instruction_set", std::string(name_of(cases.cpu.instructions())));
  benchmark::AddCustomContext("threads", std::to_string(cases.cpu.threads()));
  cases.add_formats();
  cases.add_batches();
  cases.add_selective_reading();
  cases.add_chosen_keys();
  cases.add_mass();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
