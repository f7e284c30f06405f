// Times the manager's calls in full pools of 10 thousand to a million blocks. docs/performance.md gives the method.

#include <benchmark/benchmark.h>
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <kvcache/eviction/adaptive.hpp>
#include <kvcache/manager/manager.hpp>
#include <optional>
#include <random>

#include "machine_limits.hpp"

namespace {
std::size_t allocations = 0;
}  // namespace

void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }

namespace {

using kvcache::sequence_id;

constexpr std::array<std::size_t, 3> pools{10'000, 100'000, 1'000'000};
constexpr std::array calls{"admit", "step", "fork", "release", "reclaim"};
constexpr int prompt_tokens = 1024;
constexpr int batch = 32;
constexpr int rounds = 41;

double resident_bytes() {
  ::malloc_trim(0);
  double pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * static_cast<double>(::sysconf(_SC_PAGESIZE));
}

/// A pool that has been filled twice over with different prompts.
template <class Order>
class full_pool {
 public:
  explicit full_pool(std::size_t blocks)
      : manager_({.model = {.layers = 32},
                  .blocks = blocks,
                  .limits = {.sequences = 2 * batch, .tokens = 2 * prompt_tokens}}) {
    while (manager_.statistics().reclaimed_blocks < blocks) {
      const sequence_id id = manager_.admit(prompt_of(prompts_++)).value().id;
      manager_.prepare();
      manager_.commit(id, std::span(prompt_).subspan(manager_.length(id)));
      manager_.release(id);
    }
  }

  /// Seconds for each of `calls`.
  std::array<double, calls.size()> time_round() {
    std::array<double, calls.size()> seconds{};
    std::array<sequence_id, batch> ids{};
    // Prompts from anywhere in the pool, so that their bookkeeping is as cold as a server's.
    for (sequence_id& id : ids) {
      while (!is_cached(static_cast<int>(random_() % static_cast<unsigned>(prompts_)))) {
      }
      seconds[0] += bench::seconds_of([&] { id = manager_.admit(prompt_).value().id; });
    }
    manager_.prepare();
    for (const sequence_id id : ids) manager_.commit(id, std::span(prompt_).last(prompt_tokens - manager_.length(id)));

    constexpr int steps = 32;
    const std::size_t allocated = allocations;
    seconds[1] = bench::seconds_of([&] {
      for (int step = 0; step < steps; ++step) decode(ids);
    });
    seconds[1] /= steps;
    step_allocations = allocations - allocated;

    std::array<sequence_id, batch> forks{};
    seconds[2] = bench::seconds_of([&] {
      std::transform(ids.begin(), ids.end(), forks.begin(), [&](sequence_id id) { return manager_.fork(id).value(); });
    });
    for (const sequence_id id : forks) manager_.release(id);
    seconds[3] = bench::seconds_of([&] {
      for (const sequence_id id : ids) manager_.release(id);
    });

    for (int count = 0; count < batch; ++count) {
      const sequence_id id = manager_.admit({}).value().id;
      prompt_of(prompts_++);
      seconds[4] += bench::seconds_of([&] { benchmark::DoNotOptimize(manager_.reserve(id, prompt_tokens)); });
      manager_.prepare();
      manager_.commit(id, prompt_);
      manager_.release(id);
    }
    for (double& each : seconds) each /= batch;
    return seconds;
  }

  std::size_t step_allocations = 0;  ///< In the last round.

 private:
  const std::vector<kvcache::token_id>& prompt_of(int number) {
    std::minstd_rand tokens(static_cast<unsigned>(number) * 2'654'435'761U + 1);
    std::generate(prompt_.begin(), prompt_.end(), [&] { return static_cast<kvcache::token_id>(tokens() % 128'000); });
    return prompt_;
  }

  /// Looks at the first block alone, to leave the others cold.
  bool is_cached(int number) { return manager_.probe(std::span(prompt_of(number)).first(17)) == 16; }

  void decode(std::span<const sequence_id> ids) {
    for (const sequence_id id : ids) benchmark::DoNotOptimize(manager_.reserve(id, 1));
    manager_.prepare();
    for (const sequence_id id : ids) manager_.commit(id, {&++token_, 1});
  }

  kvcache::manager<Order> manager_;
  std::vector<kvcache::token_id> prompt_ = std::vector<kvcache::token_id>(prompt_tokens);
  std::mt19937 random_;
  int prompts_ = 0;
  kvcache::token_id token_ = 0;
};

struct figures {
  std::array<std::array<double, calls.size()>, pools.size()> seconds{};  // medians
  std::array<double, pools.size()> bytes_a_block{};
  std::array<double, pools.size()> step_allocations{};
};

/// The pools take turns, so that a drifting machine treats them alike.
template <class Order>
figures measure() {
  figures found;
  std::array<std::optional<full_pool<Order>>, pools.size()> subjects;
  for (std::size_t pool = 0; pool < pools.size(); ++pool) {
    const double before = resident_bytes();
    subjects[pool].emplace(pools[pool]);
    found.bytes_a_block[pool] = (resident_bytes() - before) / static_cast<double>(pools[pool]);
  }
  std::array<std::array<std::vector<double>, calls.size()>, pools.size()> samples;
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t pool = 0; pool < pools.size(); ++pool) {
      subjects[pool].value().time_round();  // brings back what the other pools pushed out of the CPU's caches
      const auto seconds = subjects[pool].value().time_round();
      for (std::size_t call = 0; call < calls.size(); ++call) samples[pool][call].push_back(seconds[call]);
      found.step_allocations[pool] = static_cast<double>(subjects[pool].value().step_allocations);
    }
  }
  for (std::size_t pool = 0; pool < pools.size(); ++pool) {
    for (std::size_t call = 0; call < calls.size(); ++call) {
      std::sort(samples[pool][call].begin(), samples[pool][call].end());
      found.seconds[pool][call] = samples[pool][call][rounds / 2];
    }
  }
  return found;
}

template <class Order>
void add_cases(const std::string& order) {
  for (std::size_t call = 0; call < calls.size(); ++call) {
    for (std::size_t pool = 0; pool < pools.size(); ++pool) {
      const std::string name = calls[call] + ("/" + order + "/") + std::to_string(pools[pool]);
      benchmark::RegisterBenchmark(name.c_str(),
                                   [=](benchmark::State& state) {
                                     static const figures found = measure<Order>();
                                     for ([[maybe_unused]] const auto once : state)
                                       state.SetIterationTime(found.seconds[pool][call]);
                                     state.counters["growth"] = found.seconds[pool][call] / found.seconds[0][call];
                                     state.counters["bytes_a_block"] = found.bytes_a_block[pool];
                                     state.counters["step_allocations"] = found.step_allocations[pool];
                                   })
          ->Iterations(1)
          ->UseManualTime();
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  ::mallopt(M_MMAP_THRESHOLD, 1 << 16);  // or a later pool would be given, and charged for, used pages
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  add_cases<kvcache::lru>("lru");
  add_cases<kvcache::lfu>("lfu");
  add_cases<kvcache::fifo>("fifo");
  add_cases<kvcache::adaptive>("adaptive");
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
