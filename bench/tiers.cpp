// Times the load of a prefix into the pool, beside the raw medium. docs/tiers.md gives the method. Its files go in
// the current folder, and it starts its own server.

#include <arpa/inet.h>
#include <benchmark/benchmark.h>
#include <spawn.h>
#include <sys/wait.h>

#include <fstream>
#include <future>
#include <kvcache/kvcache.hpp>
#include <kvcache/tier/remote_store.hpp>
#include <kvcache/tiers.hpp>
#include <random>

#include "machine_limits.hpp"

namespace {

using namespace kvcache;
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

  int port = free_port();
  std::unique_ptr<redisContext, detail::freed_by<redisFree>> client;

 private:
  static int free_port() {
    const detail::open_file socket(::socket(AF_INET, SOCK_STREAM, 0));
    sockaddr_in address{.sin_family = AF_INET, .sin_port = 0, .sin_addr = {htonl(INADDR_LOOPBACK)}, .sin_zero = {}};
    socklen_t size = sizeof address;
    auto* const general = reinterpret_cast<sockaddr*>(&address);
    if (::bind(socket.descriptor(), general, size) != 0 || ::getsockname(socket.descriptor(), general, &size) != 0)
      throw std::runtime_error("no port is free");
    return ntohs(address.sin_port);
  }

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

double bytes_read_so_far() {
  std::string name;
  double bytes = 0;
  std::ifstream("/proc/self/io") >> name >> bytes;
  return bytes;
}

/// Opens a folder of 100,000 files, and stores a first block, which makes it count them.
void open_large(benchmark::State& state) {
  fs::remove_all(folder);
  fs::create_directories(folder / "blocks");
  for (int number = 0; number < 100'000; ++number)
    std::ofstream(folder / "blocks" / (std::string(58, 'a') + std::to_string(100'000 + number) + ".kv"))
        << std::string(1000, 'x');
  for ([[maybe_unused]] const auto round : state) {
    const double before = bytes_read_so_far();
    std::optional<disk_store> store;
    state.SetIterationTime(bench::seconds_of(
        [&] { store.emplace(disk_store_config{.folder = folder, .bytes = std::uint64_t{1} << 40U}); }));
    std::promise<void> stored;
    state.counters["first_put_ms"] = 1e3 * bench::seconds_of([&] {
                                       store.value().put({{{}, std::make_shared<std::vector<std::byte>>(1000)}},
                                                         [&](const std::string& /*error*/) { stored.set_value(); });
                                       stored.get_future().wait();
                                     });
    state.counters["bytes_read"] = bytes_read_so_far() - before;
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
  benchmark::RegisterBenchmark("disk/open-100000", open_large)
      ->Iterations(1)
      ->UseManualTime()
      ->Unit(benchmark::kMillisecond);
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
