// The host and disk tiers, and saved sequences. The arguments are the folder of format 1's fixtures, and one to work
// in.

// clang-format off
#include "platforms/windows_first.hpp"
// clang-format on

#include <chrono>
#include <filesystem>

#include "platforms/expect.hpp"
#include "tier/rig.hpp"

namespace {

using namespace kvcache;
using test::counting;
using test::expect;
using test::rig;
namespace fs = std::filesystem;

/// A cache with one store, as one process has.
struct process : rig<> {
  kvcache::tiers chain{cache, {.identity = test::identity, .timeout = std::chrono::seconds(60)}};

  explicit process(block_store auto store) { chain.add(std::move(store)); }

  void keep(const ids& prompt) {
    remember(prompt);
    chain.store(prompt);
    chain.wait();
    expect(chain.statistics()[0].last_error.empty(), chain.statistics()[0].last_error.c_str());
  }

  /// Empties the pool, and returns how many tokens the store then brings back.
  std::size_t load(const ids& prompt, const request_options& options = {}) {
    const sequence_id filler = cache.admit({}).value().id;
    while (cache.reserve(filler, 16)) {
    }
    cache.release(filler);
    const prefix_load loading = chain.fetch(prompt, options);
    chain.wait();
    expect(answer(prompt, options) == rig<>().answer(prompt), "what was loaded is what would be computed");
    return loading.loaded_tokens();
  }
};

disk_store on_disk(const fs::path& folder, std::uint64_t bytes = 1 << 24) {
  return disk_store({.folder = folder, .bytes = bytes});
}

std::vector<fs::path> files_in(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file() && entry.path().extension() == ".kv") files.push_back(entry.path());
  }
  return files;
}

void check_host() {
  process subject(host_store({.bytes = 1 << 20}));
  subject.keep(counting(70));
  expect(subject.load(counting(70)) == 64, "host memory returns a prefix");
}

void check_disk(const fs::path& folder) {
  process(on_disk(folder)).keep(counting(70));
  process second(on_disk(folder));
  expect(second.load(counting(70)) == 64, "a folder outlives its process");
  process(on_disk(folder)).keep(counting(100));
  expect(second.load(counting(100)) == 96, "two stores share a folder");

  for (const fs::path& file : files_in(folder)) fs::resize_file(file, 1000);
  expect(process(on_disk(folder)).load(counting(70)) == 0, "a damaged file is a miss");
}

void check_limit(const fs::path& folder) {
  process subject(on_disk(folder, 100'000));
  for (int first = 0; first < 1000; first += 100) subject.keep(counting(70, first));
  std::uintmax_t bytes = 0;
  for (const fs::path& file : files_in(folder)) bytes += fs::file_size(file);
  expect(bytes <= 100'000, "a folder stays within its limit");
  expect(subject.load(counting(70, 900)) == 64 && subject.load(counting(70)) == 0, "the oldest files go first");
}

void check_saved(const fs::path& file) {
  const sequence_owner owner{.identity = test::identity};
  rig<> first;
  save_sequence(first.cache, first.start(counting(5)), owner, file);
  const sequence_id id = first.start(counting(37, 100));
  save_sequence(first.cache, id, owner, file);
  rig<> second;
  const sequence_id copy = restore_sequence(second.cache, file, owner).value();
  expect(second.contents(copy) == first.contents(id), "a saved sequence replaces the file, and is restored");
}

void check_fixtures(const fs::path& fixtures, const fs::path& folder) {
  fs::copy(fixtures, folder, fs::copy_options::recursive);
  const std::vector<media_range> media{{3, 7, "image"}};
  expect(process(on_disk(folder)).load(counting(20), {.salt = "a", .adapter = "b", .media = media}) == 16,
         "files that were written on Linux open");
}

}  // namespace

int main(int count, char** arguments) {
  expect(count == 3, "there are two arguments");
  // No code page of Windows but UTF-8 has all of these letters.
  const fs::path scratch = fs::path(arguments[2]) / u8"caf\u00e9 \u7f13\u5b58 \u05d0";
  fs::remove_all(scratch);
  fs::create_directories(scratch);
  check_host();
  check_disk(scratch / "shared");
  check_limit(scratch / "small");
  check_saved(scratch / "chat.kv");
  check_fixtures(arguments[1], scratch / "fixtures");
  fs::remove_all(scratch);
}
