#pragma once

#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <string>
#include <thread>

#include "support/checks.hpp"
#include "tier/rig.hpp"

namespace test {

using namespace std::chrono_literals;
namespace fs = std::filesystem;

struct scratch_folder {
  fs::path path;

  scratch_folder() {
    std::string name = (fs::temp_directory_path() / "kvcache-XXXXXX").string();
    REQUIRE(::mkdtemp(name.data()) != nullptr);
    path = name;
  }
  scratch_folder(const scratch_folder&) = delete;
  ~scratch_folder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  [[nodiscard]] kvcache::disk_store store(std::uint64_t bytes = 1 << 24) const {
    return kvcache::disk_store({.folder = path, .bytes = bytes});
  }
  [[nodiscard]] std::vector<fs::path> files() const { return {fs::directory_iterator(path / "blocks"), {}}; }
};

/// Killed when it goes out of scope.
class child_process {
 public:
  explicit child_process(std::vector<std::string> words) {
    std::vector<char*> arguments(words.size() + 1);
    std::transform(words.begin(), words.end(), arguments.begin(), [](std::string& word) { return word.data(); });
    if (::posix_spawnp(&id_, arguments[0], nullptr, nullptr, arguments.data(), environ) != 0)
      SKIP(words[0] << " is not installed");
  }
  child_process(const child_process&) = delete;
  ~child_process() { kill(); }

  void kill() {
    if (id_ != 0) ::kill(id_, SIGKILL);
    wait();
  }
  int wait() {
    int status = 0;
    if (id_ != 0) ::waitpid(std::exchange(id_, 0), &status, 0);
    return status;
  }

 private:
  pid_t id_ = 0;
};

inline std::string read_file(const fs::path& path) {
  std::string bytes(fs::file_size(path), '\0');
  std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  return bytes;
}

bool comes_true(const auto& holds) {
  for (int tries = 0; tries < 20'000; ++tries, std::this_thread::sleep_for(1ms)) {
    if (holds()) return true;
  }
  return false;
}

/// A cache with a chain of stores, as one process has.
template <class Storage = kvcache::kv<kvcache::f16>>
struct tiered : rig<Storage> {
  kvcache::tiers tiers;

  template <class... Stores>
  explicit tiered(const kvcache::cache_config& config, const kvcache::tiers_config& chosen, Stores... stores)
      : rig<Storage>(config), tiers(this->cache, chosen) {
    (tiers.add(std::move(stores)), ...);
  }
  template <kvcache::block_store... Stores>
  explicit tiered(Stores... stores)
      : tiered(small_config(), {.identity = identity, .timeout = 60s, .rest = 0s}, std::move(stores)...) {}

  void keep(const tokens& prompt, const kvcache::request_options& options = {}) {
    this->remember(prompt, options);
    tiers.store(prompt, options);
    tiers.wait();
  }

  std::size_t fetch(const tokens& prompt, const kvcache::request_options& options = {}) {
    const kvcache::prefix_load load = tiers.fetch(prompt, options);
    tiers.wait();
    REQUIRE(this->cache.statistics().used_blocks == 0);
    return load.loaded_tokens();
  }

  /// Reclaims all that is idle.
  void flush() {
    const kvcache::sequence_id id = this->cache.admit({}).value().id;
    while (this->cache.reserve(id, 16)) {
    }
    this->cache.release(id);
  }

  [[nodiscard]] kvcache::tier_statistics totals(std::size_t store = 0) const { return tiers.statistics().at(store); }
  [[nodiscard]] bool is_right(const tokens& prompt) { return this->answer(prompt) == rig<Storage>().answer(prompt); }
};

/// What every store must do.
void check_store(auto store) {
  tiered subject(std::move(store));
  const std::vector<kvcache::media_range> cat{{20, 24, "cat"}};
  const std::vector<kvcache::media_range> dog{{20, 24, "dog"}};
  subject.keep(run_of(70), {.salt = "ab", .adapter = "c", .media = cat});
  subject.keep(run_of(70), {.adapter = "x"});
  subject.keep(run_of(70, 100), {.do_not_cache = true});
  subject.keep(run_of(70, 200), {.time_to_live = 1h});
  subject.keep(run_of(70, 300), {.time_to_live = 20ms});
  std::this_thread::sleep_for(50ms);
  subject.flush();

  CHECK(subject.fetch(run_of(70), {.salt = "a", .adapter = "bc", .media = cat}) == 0);
  CHECK(subject.fetch(run_of(70), {.salt = "x"}) == 0);
  CHECK(subject.fetch(run_of(70), {.salt = "ab", .adapter = "c", .media = dog}) == 16);
  CHECK(subject.fetch(run_of(70), {.salt = "ab", .adapter = "c", .media = cat}) == 48);
  CHECK(subject.fetch(run_of(70, 100)) == 0);
  CHECK(subject.fetch(run_of(70, 300)) == 0);
  CHECK(subject.fetch(run_of(70, 200)) == 64);
  CHECK(subject.cache.probe(run_of(70, 200)) == 64);
  CHECK(subject.is_right(run_of(70, 200)));
  CHECK(subject.totals().last_error.empty());
}

}  // namespace test
