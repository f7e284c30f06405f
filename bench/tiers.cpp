// Times the load of a prefix into the pool beside the raw medium, and then the tiers under load. docs/tiers.md gives
// the method. Its files go in the current folder, and it starts its own server.

#include <benchmark/benchmark.h>
#include <spawn.h>
#include <sys/wait.h>

#include <fstream>
#include <kvcache/kvcache.hpp>
#include <kvcache/tier/remote_store.hpp>
#include <kvcache/tiers.hpp>
#include <numeric>
#include <random>

#include "machine_limits.hpp"
#include "tier/loopback.hpp"

namespace {

using namespace kvcache;
using namespace std::chrono_literals;
namespace fs = std::filesystem;

constexpr int tokens = 4096;
constexpr int rounds = 7;
constexpr std::size_t prefix_bytes = std::size_t{512} << 20U;
const fs::path folder = "bench_tiers.files";

/// Llama 3 8B's cache, in blocks of 2 MiB, with a prompt that fills it.
struct subject {
  detail::page_buffer pool;
  cache<kv<f16>> held;
  tiers chain{held, {.identity = {"bench"}, .timeout = std::chrono::minutes(1)}};
  std::vector<token_id> prompt = std::vector<token_id>(tokens);

  subject(block_layout layout, auto store)
      : pool(prefix_bytes),
        held({.model = {.layers = 32, .query_heads = 32, .kv_heads = 8, .head_size = 128},
              .memory = {pool.data(), pool.size()},
              .layout = layout}) {
    std::generate_n(reinterpret_cast<std::uint64_t*>(pool.data()), pool.size() / 8, std::mt19937_64());
    chain.add(std::move(store));
    const sequence_id id = held.admit(prompt).value().id;
    held.prepare();
    held.commit(id, prompt);
    held.release(id);
    chain.store(prompt);
    chain.wait();
  }

  /// `prepare` runs before either side of each round.
  void compare(benchmark::State& state, const auto& read_raw, const auto& prepare) {
    std::vector<double> shares;
    for ([[maybe_unused]] const auto round : state) {
      prepare();
      const double raw = bench::seconds_of(read_raw);
      const sequence_id filler = held.admit(std::vector<token_id>(tokens, 1)).value().id;
      held.release(filler);
      prepare();
      const double seconds = bench::seconds_of([&] {
        const prefix_load load = chain.fetch(prompt);
        chain.wait();
        if (load.loaded_tokens() != tokens)
          throw std::runtime_error("the load failed: " + chain.statistics()[0].last_error);
      });
      state.SetIterationTime(seconds);
      shares.push_back(raw / seconds);
    }
    std::sort(shares.begin(), shares.end());
    state.counters["share_of_raw"] = shares[shares.size() / 2];
    state.SetBytesProcessed(state.iterations() * static_cast<std::int64_t>(prefix_bytes));
  }
};

void host(benchmark::State& state, block_layout layout) {
  subject loader(layout, host_store({.bytes = prefix_bytes + (1 << 20)}));
  const detail::page_buffer source(prefix_bytes);
  std::memset(source.data(), 1, source.size());
  const std::size_t block = loader.held.block_bytes();
  loader.compare(
      state,
      [&] {
        for (std::size_t at = 0; at < prefix_bytes; at += block)
          std::memcpy(loader.pool.data() + at, source.data() + at, block);
      },
      [] {});
}

void disk(benchmark::State& state, block_layout layout) {
  fs::remove_all(folder);
  subject loader(layout, disk_store({.folder = folder, .bytes = 2 * prefix_bytes}));
  const std::vector<fs::path> files(fs::directory_iterator(folder / "blocks"), {});
  std::vector<std::byte> buffer(fs::file_size(files.at(0)));
  loader.compare(
      state,
      [&] {
        for (const fs::path& file : files)
          benchmark::DoNotOptimize(detail::open_file::to_read(file).read(buffer, file).size());
      },
      [&] {
        for (const fs::path& path : files) {
          const auto file = detail::open_file::to_read(path);
          ::fdatasync(file.descriptor());
          ::posix_fadvise(file.descriptor(), 0, 0, POSIX_FADV_DONTNEED);
        }
      });
  fs::remove_all(folder);
}

class local_server {
 public:
  local_server() {
    std::vector<std::string> words{"valkey-server", "--bind", "127.0.0.1", "--port",   std::to_string(port),
                                   "--save",        "",       "--logfile", "/dev/null"};
    std::vector<char*> arguments(words.size() + 1);
    std::transform(words.begin(), words.end(), arguments.begin(), [](std::string& word) { return word.data(); });
    if (::posix_spawnp(&id_, arguments[0], nullptr, nullptr, arguments.data(), environ) != 0) return;
    for (int tries = 0; tries < 500 && (!client || client->err != 0); ++tries, ::usleep(10'000))
      client.reset(redisConnect("127.0.0.1", port));
  }
  local_server(const local_server&) = delete;
  ~local_server() {
    if (id_ != 0 && ::kill(id_, SIGKILL) == 0) ::waitpid(id_, nullptr, 0);
  }

  int port = test::listener().port;
  std::unique_ptr<redisContext, detail::freed_by<redisFree>> client;

 private:
  pid_t id_ = 0;
};

void remote(benchmark::State& state, block_layout layout) {
  const local_server server;
  redisContext* const client = server.client.get();
  if (client == nullptr || client->err != 0) return state.SkipWithError("valkey-server is not installed");
  subject loader(layout, remote_store({.url = "valkey://127.0.0.1:" + std::to_string(server.port),
                                       .timeout = std::chrono::minutes(1)}));
  const detail::remote_reply keys(static_cast<redisReply*>(redisCommand(client, "KEYS *")));
  client->reader->maxbuf = 0;
  loader.compare(
      state,
      [&] {
        for (const redisReply* key : std::span(keys->element, keys->elements))
          redisAppendCommand(client, "GET %s", key->str);
        for (std::size_t left = keys->elements; left > 0; --left) {
          void* reply = nullptr;
          redisGetReply(client, &reply);
          freeReplyObject(reply);
        }
      },
      [] {});
}

/// A pool of 4,096 blocks of 8 KiB.
struct busy_subject {
  cache<kv<f16>> held{{.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = 128},
                       .pool_bytes = std::size_t{4096} * 8192,
                       .block_size = 16}};
  tiers chain{held, {.identity = {"bench"}}};

  static std::vector<token_id> prompt_of(int number, std::size_t blocks) {
    std::vector<token_id> prompt(blocks * 16);
    std::iota(prompt.begin(), prompt.end(), number);
    return prompt;
  }

  /// False if it is refused.
  bool serve(const std::vector<token_id>& prompt, const request_options& options = {}) {
    const std::optional<admission> admitted = held.admit(prompt, options);
    if (!admitted) return false;
    held.prepare();
    held.commit(admitted->id, std::span(prompt).subspan(admitted->cached_tokens));
    held.release(admitted->id);
    chain.store(prompt, options);
    return true;
  }

  void empty_pool() { held.release(held.admit(prompt_of(-100'000, 4096)).value().id); }

  std::size_t load(const std::vector<token_id>& prompt) {
    const prefix_load started = chain.fetch(prompt);
    while (!started.is_done()) {
      std::this_thread::sleep_for(100us);
      chain.poll();
    }
    return started.loaded_tokens() / 16;
  }
};

/// 300 prompts of 32 blocks, one every 10 ms, for a host store and a server whose answers are late.
void distant_writes(benchmark::State& state) {
  const local_server server;
  const std::atomic<int> port = server.port;
  const test::mock_server relay = test::relay_to(port, std::chrono::milliseconds(state.range(0)));
  for ([[maybe_unused]] const auto round : state) {
    busy_subject busy;
    busy.chain.add(host_store({.bytes = 128 << 20}));
    busy.chain.add(remote_store({.url = relay.url()}));
    int refused = 0;
    for (int number = 0; number < 300; ++number, std::this_thread::sleep_for(10ms)) {
      busy.chain.poll();
      refused += busy.serve(busy_subject::prompt_of(number, 32)) ? 0 : 1;
    }
    busy.chain.wait();
    state.counters["refused"] = refused;
    for (const tier_statistics& each : busy.chain.statistics())
      state.counters[each.name + "_stored"] = static_cast<double>(each.stored_blocks);
  }
}

/// 2,048 blocks from a server whose answers take 20 ms.
void distant_load(benchmark::State& state) {
  const local_server server;
  const std::atomic<int> port = server.port;
  const test::mock_server relay = test::relay_to(port, 20ms);
  busy_subject busy;
  busy.chain.add(remote_store({.url = relay.url()}));
  const std::vector<token_id> prompt = busy_subject::prompt_of(0, 2048);
  busy.serve(prompt);
  busy.chain.wait();
  for ([[maybe_unused]] const auto round : state) {
    busy.empty_pool();
    state.SetIterationTime(bench::seconds_of([&] {
      if (busy.load(prompt) != 2048) state.SkipWithError("the load failed");
    }));
  }
}

/// A new store on a full folder of 600,000 blocks, a tenth of which expire over the next 20 s. For that long it stores
/// a prompt and loads it back, in turn. The same on an empty folder is the measure.
void large_folder(benchmark::State& state) {
  const auto files = static_cast<int>(state.range(0));
  fs::remove_all(folder);
  fs::create_directories(folder / "blocks");
  const auto path_of = [](int number) {
    return folder / "blocks" /
           (std::string(57, 'a') + std::to_string(1'000'000 + number) + (number % 10 == 0 ? ".kvt" : ".kv"));
  };
  for (int number = 0; number < files; ++number) std::ofstream{path_of(number)};
  for (int number = 0; number < files; number += 10)
    fs::last_write_time(path_of(number), fs::file_time_type::clock::now() + 1ms * (number % 20'000));
  for ([[maybe_unused]] const auto round : state) {
    std::optional<busy_subject> busy(std::in_place);
    state.counters["open_ms"] =
        1e3 * bench::seconds_of(
                  [&] { busy->chain.add(disk_store({.folder = folder, .bytes = std::uint64_t{600'000} * 4096})); });
    std::vector<double> loads;
    double missed = 0;
    for (const auto end = std::chrono::steady_clock::now() + 20s; std::chrono::steady_clock::now() < end;) {
      const std::vector<token_id> prompt = busy_subject::prompt_of(static_cast<int>(loads.size()), 32);
      busy->serve(prompt, {.time_to_live = 1h});
      busy->chain.wait();
      busy->empty_pool();
      loads.push_back(1e3 * bench::seconds_of([&] { missed += 32 - static_cast<double>(busy->load(prompt)); }));
      std::this_thread::sleep_for(10ms);
    }
    std::sort(loads.begin(), loads.end());
    state.counters["loads"] = static_cast<double>(loads.size());
    state.counters["median_load_ms"] = loads[loads.size() / 2];
    state.counters["slowest_load_ms"] = loads.back();
    state.counters["missed_blocks"] = missed;
    state.counters["errors"] = static_cast<double>(busy->chain.statistics()[0].errors);
  }
  fs::remove_all(folder);
}

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  for (const auto& [medium, run] : {std::pair("host", &host), std::pair("disk", &disk), std::pair("remote", &remote)}) {
    for (const auto& [name, layout] : {std::pair("/head_major", block_layout::head_major),
                                       std::pair("/transposed_keys", block_layout::transposed_keys)})
      benchmark::RegisterBenchmark((medium + std::string(name)).c_str(), run, layout)
          ->Iterations(rounds)
          ->UseManualTime()
          ->Unit(benchmark::kMillisecond);
  }
  benchmark::RegisterBenchmark("distant/writes", distant_writes)->Arg(20)->Arg(200)->Iterations(1);
  benchmark::RegisterBenchmark("distant/load", distant_load)
      ->Iterations(rounds)
      ->UseManualTime()
      ->Unit(benchmark::kMillisecond);
  benchmark::RegisterBenchmark("folder", large_folder)->Arg(0)->Arg(600'000)->Iterations(1);
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
