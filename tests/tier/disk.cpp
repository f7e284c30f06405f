#include <sys/resource.h>

#include <random>

#include "tier/system_calls.hpp"

namespace test::disk_cases {
namespace {

using namespace kvcache;

tokens prompt_of(int number) { return run_of(100, number % 40 * 100); }

std::uintmax_t bytes_in(const scratch_folder& folder) {
  std::uintmax_t bytes = 0;
  for (const fs::path& file : folder.files()) bytes += fs::file_size(file);
  return bytes;
}

/// A process that stores into the folder until it is killed.
child_process start_writer(const scratch_folder& folder, int number) {
  ::setenv("KVCACHE_WRITER", (folder.path / std::to_string(number)).c_str(), 1);
  return child_process({fs::read_symlink("/proc/self/exe").string(), "writer", "--out", "/dev/null"});
}

TEST_CASE("writer", "[.]") {
  const char* const chosen = std::getenv("KVCACHE_WRITER");
  if (chosen == nullptr) SKIP("other tests run this");
  const fs::path sign = chosen;
  tiered subject(disk_store({.folder = sign.parent_path(), .bytes = 500'000}));
  const int first = std::stoi(sign.filename());
  for (int number = first; number < first + 3; ++number) subject.remember(prompt_of(number));
  std::ofstream(sign) << "started";
  for (int number = first; number < first + 100'000; ++number) subject.keep(prompt_of(number));
}

TEST_CASE("a folder is a store, and private") {
  const scratch_folder folder;
  check_store(folder.store());
  CHECK(fs::status(folder.path / "blocks").permissions() == fs::perms::owner_all);
  for (const fs::path& file : folder.files())
    CHECK(fs::status(file).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
  CHECK_THROWS_WITH(disk_store({.folder = folder.files().at(0), .bytes = 1}), ContainsSubstring("cannot create"));
}

TEST_CASE("a folder stays within its limit, keeps what was used last, and leaves other files alone") {
  const scratch_folder folder;
  tiered subject(folder.store(200'000));
  std::ofstream(folder.path / "blocks/notes.kv") << "mine";
  for (int number = 1; number < 20; ++number) {
    subject.keep(prompt_of(0));
    subject.keep(prompt_of(number));
    CHECK(bytes_in(folder) <= 200'000);
  }
  subject.flush();
  CHECK(subject.fetch(prompt_of(0)) == 96);
  CHECK(subject.fetch(prompt_of(1)) == 0);
  CHECK(fs::exists(folder.path / "blocks/notes.kv"));
}

TEST_CASE("a hit renews the time to live on disk") {
  const scratch_folder folder;
  tiered(folder.store()).keep(run_of(20), {.time_to_live = 1h});
  const fs::path file = folder.files().at(0);
  fs::last_write_time(file, fs::file_time_type::clock::now() + 1min);
  tiered other(folder.store());
  CHECK(other.fetch(run_of(20)) == 16);
  other.keep(run_of(20));
  CHECK(fs::last_write_time(file) > fs::file_time_type::clock::now() + 59min);
}

TEST_CASE("a flipped or truncated file is a miss and an error, and is then replaced") {
  const scratch_folder folder;
  tiered subject(folder.store());
  subject.keep(run_of(20));
  const fs::path file = folder.files().at(0);
  const std::string whole = read_file(file);
  std::uint64_t errors = 0;
  for (std::size_t at = 0; at < whole.size(); at += at < 70 || at + 110 > whole.size() ? 1U : 97U) {
    std::string flipped = whole;
    flipped[at] = static_cast<char>(flipped[at] ^ 1);
    for (const std::string& damaged : {flipped, whole.substr(0, at)}) {
      subject.flush();
      std::ofstream(file, std::ios::binary) << damaged;
      REQUIRE(subject.fetch(run_of(20)) == 0);
      REQUIRE(subject.totals().errors == ++errors);
    }
  }
  subject.keep(run_of(20));
  CHECK(read_file(file) == whole);
}

TEST_CASE("a newer format is refused by its number, and kept if it is sound") {
  const scratch_folder folder;
  tiered(folder.store()).keep(run_of(20));
  std::string record = read_file(folder.files().at(0));
  record[8] = 3;
  const bool is_sound = GENERATE(true, false);
  const std::uint64_t checksum = XXH3_64bits(record.data(), record.size() - 8);
  if (is_sound) std::memcpy(&record[record.size() - 8], &checksum, 8);
  std::ofstream(folder.files().at(0), std::ios::binary) << record;
  tiered subject(folder.store());
  CHECK(subject.fetch(run_of(20)) == 0);
  CHECK_THAT(subject.totals().last_error,
             ContainsSubstring("format version 3, but this kvcache reads versions up to 2"));
  CHECK(folder.files().size() == (is_sound ? 1 : 0));
}

TEST_CASE("a file that has grown is not read to its end") {
  const scratch_folder folder;
  tiered(folder.store()).keep(run_of(20));
  fs::resize_file(folder.files().at(0), std::uint64_t{1} << 40U);
  CHECK(tiered(folder.store()).fetch(run_of(20)) == 16);
}

TEST_CASE("a disk that takes no more is an error, leaves no part of a file, and still serves") {
  const scratch_folder folder;
  tiered subject(folder.store());
  subject.keep(run_of(40));
  rlimit usual{};
  ::getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit full{1000, usual.rlim_max};
  ::setrlimit(RLIMIT_FSIZE, &full);
  subject.keep(run_of(80));
  ::setrlimit(RLIMIT_FSIZE, &usual);

  CHECK_THAT(subject.totals().last_error, ContainsSubstring("cannot write"));
  CHECK(folder.files().size() == 2);
  subject.flush();
  CHECK(subject.fetch(run_of(80)) == 32);
  CHECK(subject.is_right(run_of(80)));
}

TEST_CASE("a disk that fills before the limit evicts, but not without end") {
  const scratch_folder folder;
  for (int number = 0; number < 5; ++number) tiered(folder.store()).keep(prompt_of(number));
  std::atomic<std::size_t> room = 30;
  const int error = GENERATE(ENOSPC, EDQUOT);
  const call_watcher full(
      [&](std::string_view /*call*/, const fs::path& /*file*/) { return folder.files().size() > room ? error : 0; });
  tiered subject(folder.store());
  subject.keep(prompt_of(5));
  subject.flush();
  CHECK(subject.totals().last_error.empty());
  CHECK(subject.fetch(prompt_of(0)) == 0);
  for (int number = 1; number <= 5; ++number) CHECK(subject.fetch(prompt_of(number)) == 96);

  room = 0;
  subject.keep(prompt_of(6));
  CHECK_THAT(subject.totals().last_error, ContainsSubstring("No space left"));
  CHECK(folder.files().size() == 14);
}

TEST_CASE("a folder that is deleted under a store is made again, as private") {
  const scratch_folder folder;
  tiered subject(folder.store(6 * 8192));
  subject.keep(prompt_of(0));
  fs::remove_all(GENERATE(true, false) ? folder.path : folder.path / "blocks");
  subject.keep(prompt_of(1));
  subject.flush();
  CHECK(subject.fetch(prompt_of(0)) == 0);
  CHECK(subject.fetch(prompt_of(1)) == 96);
  CHECK(subject.totals().last_error.empty());
  CHECK(fs::status(folder.path / "blocks").permissions() == fs::perms::owner_all);
}

/// Each takes 4 KiB of a limit.
void add_old_files(const scratch_folder& folder, int count, const char* ending) {
  for (int number = 0; number < count; ++number) {
    const fs::path file = folder.path / "blocks" / (std::string(58, 'a') + std::to_string(100'000 + number) + ending);
    std::ofstream(file) << "old";
    fs::last_write_time(file, fs::file_time_type::clock::now() - 1h);
  }
}

TEST_CASE("a large folder is trimmed in the background, oldest and expired first, while it serves") {
  const scratch_folder folder;
  tiered(folder.store()).keep(prompt_of(0));
  add_old_files(folder, 3000, ".kv");
  add_old_files(folder, 2000, ".kvt");
  tiered subject(folder.store(2000 * 4096));
  subject.keep(prompt_of(1));
  CHECK(comes_true([&] {
    subject.flush();
    REQUIRE(subject.fetch(prompt_of(0)) + subject.fetch(prompt_of(1)) == 192);
    return folder.files().size() <= 2000 - 12;  // a block takes the room of two
  }));
  CHECK(folder.files().size() == 2000 - 12);
  for (const fs::path& file : folder.files()) REQUIRE(file.extension() == ".kv");
  CHECK(subject.totals().last_error.empty());
}

TEST_CASE("a batch of writes examines only so many files that were used since they were listed") {
  const scratch_folder folder;
  fs::create_directory(folder.path / "blocks");
  detail::disk_upkeep upkeep(folder.path / "blocks", 1U << 30U);
  for (int number = 0; number < 2500; ++number) {
    block_digest digest{};
    std::memcpy(digest.data(), &number, sizeof number);
    std::ofstream(folder.path / "blocks" / detail::block_file::name_of(digest, false)) << "renewed";
    upkeep.add({digest, 4096, detail::file_time::clock::now() - 1h});
  }
  using enum detail::disk_upkeep::outcome;
  for (const auto expected : {none_found, none_found, done}) {
    upkeep.start_batch();
    for (int write = 0; write < 10; ++write) CHECK(upkeep.evict(1) == expected);
  }
  CHECK(folder.files().size() == 2490);
}

TEST_CASE("processes that exit at once still keep a large folder near its limit") {
  const scratch_folder folder;
  tiered(folder.store()).keep(prompt_of(0));
  add_old_files(folder, 5000, ".kv");
  for (int number = 1; number < 10; ++number) tiered(folder.store(100 * 4096)).keep(prompt_of(number));
  CHECK(folder.files().size() <= 100);
}

TEST_CASE("an open store deletes its expired files") {
  const scratch_folder folder;
  tiered subject(folder.store());
  subject.keep(run_of(20), {.time_to_live = 1h});
  subject.keep(run_of(100, 100), {.time_to_live = 20ms});
  CHECK(comes_true([&] { return folder.files().size() == 1; }));
}

TEST_CASE("200 writers are killed at random moments, while another process shares their folder") {
  const scratch_folder folder;
  tiered reader(folder.store(500'000));
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    child_process writer = start_writer(folder, round);
    REQUIRE(comes_true([&] { return fs::exists(folder.path / std::to_string(round)); }));
    const prefix_load meanwhile = reader.tiers.fetch(prompt_of(round));
    if (round % 4 == 0) reader.keep(prompt_of(round + 1));
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 12'000));
    writer.kill();
    reader.fetch(prompt_of(round));
    REQUIRE(reader.is_right(prompt_of(round)));
    reader.flush();
  }
  CHECK(reader.totals().last_error.empty());
  CHECK(reader.totals().loaded_blocks > 200);

  std::ofstream(folder.path / "blocks" / (std::string(64, 'a') + ".kv.part-orphan")) << "half";
  tiered(folder.store(500'000)).keep(run_of(20, 9999));
  for (const fs::path& file : folder.files()) CHECK(file.extension() == ".kv");
  CHECK(bytes_in(folder) <= 500'000);
}

}  // namespace
}  // namespace test::disk_cases
