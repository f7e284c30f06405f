#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "kvcache/core/arithmetic.hpp"
#include "kvcache/core/error.hpp"
#include "kvcache/tier/private_file.hpp"
#include "kvcache/tier/threaded_store.hpp"

namespace kvcache {

struct disk_store_config {
  std::filesystem::path folder{};
  std::uint64_t bytes = 0;
};

namespace detail {

/// A value is one file, `blocks/<digest>.kv`, whose modification time is its last use. One with a time to live is
/// `.kvt`: that time is then its deadline, and the access time its last use. The folder is the only index, so
/// processes can share it, and none has anything to repair after a crash.
class disk_medium {
  using clock = std::chrono::system_clock;

 public:
  using config_type = disk_store_config;
  static constexpr bool is_trusted = false;

  explicit disk_medium(const disk_store_config& config) : limit_(config.bytes) {
    require(!config.folder.empty() && limit_ > 0, "a disk store needs a folder, and bytes that are not 0");
    folder_ = (std::filesystem::absolute(config.folder) / "blocks").string();
    std::error_code error;
    std::filesystem::create_directories(config.folder, error);
    require<store_error>(!error, "cannot create ", config.folder.string(), ": ", error.message());
    struct stat status{};
    if ((::mkdir(folder_.c_str(), 0700) != 0 && errno != EEXIST) || ::stat(folder_.c_str(), &status) != 0)
      fail_with_errno("cannot create " + folder_);
    require<store_error>(S_ISDIR(status.st_mode) && status.st_uid == ::geteuid(), folder_,
                         " must be a folder of your own");
    if ((status.st_mode & 077U) != 0 && ::chmod(folder_.c_str(), 0700) != 0)
      fail_with_errno("cannot make " + folder_ + " private");
  }

  [[nodiscard]] static std::string name() { return "disk"; }

  void put(std::span<const store_value> values) {
    for (const auto& [key, bytes] : values) {
      const std::uint64_t size = room_for(bytes->size());
      require<store_error>(size <= limit_, "a block of ", size, " bytes is larger than the store");
      if (size > allowance_) sweep(size);
      allowance_ -= size;
      const bool is_timed = key.time_to_live.count() != 0;
      new_file file(path_of(key, is_timed), *bytes);
      stamp(file.descriptor(), clock::now() + key.time_to_live);
      if (file.finish() && is_timed)
        next_sweep_ = std::min(next_sweep_, clock::now() + std::max(key.time_to_live, least_pause));
    }
  }

  void get(std::span<const store_key> keys, const store_reader& read) {
    // The system reads the next files while this one is checked and copied.
    constexpr std::size_t most_ahead = 32;
    std::deque<found_file> ahead;
    for (std::size_t index = 0; index < keys.size(); ++index, ahead.pop_front()) {
      while (ahead.size() < most_ahead && index + ahead.size() < keys.size()) {
        const found_file& added = ahead.emplace_back(find(keys[index + ahead.size()]));
        if (added.file) ::posix_fadvise(added.file.descriptor(), 0, 0, POSIX_FADV_WILLNEED);
      }
      const found_file& next = ahead.front();
      if (!next.file) continue;
      const std::size_t size = std::min(next.bytes, keys[index].most_bytes);
      if (buffer_.size() < size) buffer_.resize(size);
      if (!read(index, next.file.read(std::span(buffer_).first(size), next.path))) ::unlink(next.path.c_str());
    }
  }

  void contains(std::span<const store_key> keys, const store_found& found) {
    for (std::size_t index = 0; index < keys.size(); ++index) {
      const found_file each = find(keys[index]);
      if (!each.file) continue;
      const auto now = clock::now();
      stamp(each.file.descriptor(), each.deadline ? std::max(*each.deadline, now + keys[index].time_to_live) : now);
      found(index);
    }
  }

  void tidy() noexcept {
    try {
      if (clock::now() >= next_sweep_) sweep(0);
    } catch (const std::exception&) {
      next_sweep_ = clock::now() + least_pause;  // and `put` reports it
    }
  }

 private:
  static constexpr std::chrono::milliseconds least_pause{10'000};
  static constexpr std::chrono::minutes longest_pause{10};  // another process may leave files that expire

  struct found_file {
    open_file file;
    std::string path;
    std::size_t bytes = 0;
    std::optional<clock::time_point> deadline{};
  };

  [[nodiscard]] static std::uint64_t room_for(std::uint64_t bytes) noexcept { return round_up(bytes, 4096); }

  [[nodiscard]] std::string path_of(const store_key& key, bool is_timed) const {
    return folder_ + "/" + hex_of(key.digest) + (is_timed ? ".kvt" : ".kv");
  }

  [[nodiscard]] static clock::time_point time_of(timespec time) noexcept {
    const std::chrono::seconds seconds(std::clamp<std::int64_t>(time.tv_sec, 0, 9'000'000'000));
    return clock::time_point(
        std::chrono::duration_cast<clock::duration>(seconds + std::chrono::nanoseconds(time.tv_nsec)));
  }

  /// A folder that is read-only still serves.
  static void stamp(int descriptor, clock::time_point modified) noexcept {
    const auto spec_of = [](clock::time_point time) {
      const std::int64_t count = std::chrono::nanoseconds(time.time_since_epoch()).count();
      return timespec{count / 1'000'000'000, count % 1'000'000'000};
    };
    const timespec times[] = {spec_of(clock::now()), spec_of(modified)};
    ::futimens(descriptor, times);
  }

  [[nodiscard]] found_file find(const store_key& key) const {
    for (const bool is_timed : {false, true}) {
      found_file found{open_file::to_read(path_of(key, is_timed)), path_of(key, is_timed)};
      if (!found.file) continue;
      const struct stat status = found.file.status();
      if (is_timed) found.deadline = time_of(status.st_mtim);
      if (is_timed && found.deadline <= clock::now()) break;
      found.bytes = static_cast<std::size_t>(status.st_size);
      return found;
    }
    return {};
  }

  /// Deletes what has expired or was left half-written, and then the least recently used, until `wanted` bytes and a
  /// sixteenth of the limit are free. It writes no more than that before it looks again, since others may write too.
  void sweep(std::uint64_t wanted) {
    struct entry {
      clock::time_point used;
      std::uint64_t bytes;
      std::string path;
    };
    std::vector<entry> entries;
    std::uint64_t total = 0;
    const auto now = clock::now();
    next_sweep_ = now + longest_pause;
    for (const auto& file : std::filesystem::directory_iterator(folder_)) {
      const std::string path = file.path().string();
      const std::string_view name = std::string_view(path).substr(folder_.size() + 1);
      const std::string_view kind = name.substr(std::min<std::size_t>(name.size(), 64));
      struct stat status{};
      if (name.find_first_not_of("0123456789abcdef") != 64 || !kind.starts_with(".kv") ||
          ::stat(path.c_str(), &status) != 0)
        continue;
      const bool is_timed = kind == ".kvt";
      if (kind.find(".part-") != std::string_view::npos) {
        const open_file part = open_file::to_read(path);
        if (part && ::flock(part.descriptor(), LOCK_EX | LOCK_NB) == 0) ::unlink(path.c_str());
      } else if (is_timed && time_of(status.st_mtim) <= now) {
        ::unlink(path.c_str());
      } else if (is_timed || kind == ".kv") {
        if (is_timed) next_sweep_ = std::min(next_sweep_, std::max(time_of(status.st_mtim), now + least_pause));
        entries.push_back({time_of(is_timed ? status.st_atim : status.st_mtim),
                           room_for(static_cast<std::uint64_t>(status.st_size)), path});
        total += entries.back().bytes;
      }
    }

    allowance_ = wanted == 0 ? 0 : std::max(wanted, limit_ / 16);
    std::sort(entries.begin(), entries.end(), [](const entry& a, const entry& b) { return a.used < b.used; });
    for (auto oldest = entries.begin(); total > limit_ - allowance_; total -= oldest++->bytes)
      ::unlink(oldest->path.c_str());
  }

  std::string folder_;
  std::uint64_t limit_;
  std::uint64_t allowance_ = 0;  // what may be written before the next sweep
  clock::time_point next_sweep_ = clock::now() + least_pause;
  std::vector<std::byte> buffer_;
};

}  // namespace detail

/// Keeps blocks as files in a folder, within a number of bytes. Processes of one user may share the folder.
struct disk_store : detail::threaded_store<detail::disk_medium> {
  using threaded_store::threaded_store;
};
static_assert(block_store<disk_store>);

}  // namespace kvcache
