#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/tier/detail/file_catalog.hpp"
#include "kvcache/tier/detail/private_file.hpp"
#include "kvcache/tier/detail/work_queue.hpp"

namespace kvcache::detail {

/// Keeps a folder of block files within its size limit, and deletes expired files. Other processes may change the
/// folder, so the in-memory catalog is only a hint, and each file is examined again just before it is deleted. A
/// background thread scans the folder to find other processes' files. No lock is held during a file operation.
class disk_upkeep {
  using clock = std::chrono::steady_clock;

 public:
  enum class outcome : std::uint8_t { done, refused, none_found };

  disk_upkeep(std::filesystem::path folder, std::uint64_t limit) : folder_(std::move(folder)), limit_(limit) {}

  /// Call this before each batch of writes.
  void start_batch() noexcept { skips_left_ = max_skips; }

  /// Evicts files to make room for `value`, before it is written. Returns false if the value's `may_displace` forbids
  /// an eviction.
  [[nodiscard]] bool make_room(const store_value& value) {
    const std::uint64_t room = block_file::room_for(value.bytes->size());
    const std::uint64_t period = greater(room, limit_ / 16);
    if (std::hash<std::string>()(hex_of(value.key.digest)) % period < room) must_finish_scan_ = true;
    if (room > bytes_until_scan_) {
      request_scan();
      bytes_until_scan_ = period;
    }
    bytes_until_scan_ -= room;
    // Evict at most this value's own size here. The background thread removes whatever is still over the limit.
    return evict(lesser(room, excess(room)), value.key.may_displace) != outcome::refused;
  }

  /// Adds a file that was just written to the catalog.
  void add(const block_file& file) {
    const std::scoped_lock lock(mutex_);
    catalog_.add(file);
    if (is_scanning_) written_[file.digest] = file;
  }

  /// Frees `room` bytes by deleting expired files, and then the least recently used. A file that was used since the
  /// last scan is skipped. After `max_skips` skips in one batch of writes this gives up, because loads are waiting for
  /// the same thread.
  outcome evict(std::uint64_t room, const store_veto& may_displace = {}) {
    return evict(room, may_displace, skips_left_);
  }

  /// Starts a scan of the folder in the background. While the catalog is small, this waits for the scan, so that a
  /// small folder stays within its limit. It waits for a second at most, so that the store's callers do not time out.
  void request_scan() {
    std::unique_lock lock(mutex_);
    if (!is_scanning_) thread_.push([this] { scan(); });
    is_scanning_ = true;
    scanned_.wait_for(lock, std::chrono::seconds(1),
                      [this] { return !is_scanning_ || catalog_.size() >= small_folder; });
  }

 private:
  static constexpr std::size_t small_folder = 1024;  // files
  static constexpr std::size_t max_skips = small_folder;

  [[nodiscard]] bool is_closing() const noexcept {
    return thread_.is_stopping() && (has_scanned_ || !must_finish_scan_);
  }

  [[nodiscard]] std::uint64_t excess(std::uint64_t added = 0) {
    const std::scoped_lock lock(mutex_);
    return greater(catalog_.room() + added, limit_) - limit_;
  }

  [[nodiscard]] std::optional<block_file> take(std::optional<block_file> (file_catalog::*which)()) {
    const std::scoped_lock lock(mutex_);
    return (catalog_.*which)();
  }

  /// `listed` has been taken out of the catalog. Deletes its file if that has expired or `may_go` allows it, and
  /// otherwise puts it back with its current times. Returns whether the file is gone.
  bool remove_if(const block_file& listed, const std::function<bool(const block_file&)>& may_go) {
    const std::filesystem::path path = folder_ / block_file::name_of(listed.digest, listed.deadline.has_value());
    const std::optional<file_status> status = status_of(path);
    if (!status) return true;
    const block_file file = block_file::from(listed.digest, listed.deadline.has_value(), *status);
    if (file.has_expired() || may_go(file)) {
      remove_file(path);
      return true;
    }
    const std::scoped_lock lock(mutex_);
    catalog_.add(file);
    return false;
  }

  outcome evict(std::uint64_t room, const store_veto& may_displace, std::size_t& skips_left) {
    for (std::uint64_t freed = 0; freed < room;) {
      std::optional<block_file> listed = take(&file_catalog::take_expired);
      const bool is_due = listed.has_value();
      if (!is_due) listed = take(&file_catalog::take_oldest);
      if (!listed) return outcome::none_found;
      bool is_refused = false;
      const auto may_go = [&](const block_file& file) {
        if (is_due || file.used > listed->used) return false;
        is_refused = may_displace && !may_displace(file.digest);
        return !is_refused;
      };
      if (remove_if(*listed, may_go)) {
        freed += listed->room;
        continue;
      }
      if (is_refused) return outcome::refused;
      if (skips_left == 0) return outcome::none_found;
      --skips_left;
    }
    return outcome::done;
  }

  void trim() {
    while (!thread_.is_stopping()) {
      const std::optional<block_file> due = take(&file_catalog::take_expired);
      if (!due) break;
      remove_if(*due, [](const block_file& /*renewed*/) { return false; });
    }
    for (std::size_t no_skips = 0; !is_closing() && excess() > 0;) evict(1, {}, no_skips);
  }

  /// Describes the block file at `path`, or returns nothing for any other file. A temporary file whose writer died is
  /// deleted.
  [[nodiscard]] static std::optional<block_file> examine(const std::filesystem::path& path) {
    const std::string name = utf8_of(path.filename());
    if (name.find_first_not_of("0123456789abcdef") != 64) return std::nullopt;
    const std::string_view kind = std::string_view(name).substr(64);
    if (kind.starts_with(".kv") && kind.find(new_file::part_mark) != std::string_view::npos)
      open_file::remove_unless_locked(path);
    const std::optional<file_status> status = kind == ".kv" || kind == ".kvt" ? status_of(path) : std::nullopt;
    if (!status) return std::nullopt;
    block_digest digest{};
    for (std::size_t index = 0; index < digest.size(); ++index) {
      unsigned byte = 0;
      std::from_chars(&name[2 * index], &name[2 * index + 2], byte, 16);
      digest[index] = static_cast<std::byte>(byte);
    }
    return block_file::from(digest, kind == ".kvt", *status);
  }

  /// A folder that cannot be listed counts as empty, and the next write reports the cause.
  void list_folder() {
    file_catalog found;
    std::error_code error;
    for (std::filesystem::directory_iterator next(folder_, error), end; !error && next != end; next.increment(error)) {
      if (is_closing()) return;
      const std::optional<block_file> file = examine(next->path());
      std::unique_lock lock(mutex_);
      if (!file || written_.contains(file->digest)) continue;
      const std::size_t known = catalog_.size();
      lock.unlock();
      found.add(*file);
      // Publish partial results of a long scan, so that there are files to evict before it ends.
      if (found.size() >= small_folder && found.size() > known && std::has_single_bit(found.size())) adopt(found);
    }
    adopt(std::move(found));
  }

  void adopt(file_catalog found) {
    const std::scoped_lock lock(mutex_);
    for (const auto& [digest, file] : written_) found.add(file);
    std::swap(catalog_, found);
    scanned_.notify_all();
  }

  void scan() noexcept {
    try {
      list_folder();
      trim();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): memory ran out, so the next scan does it
    }
    has_scanned_ = true;
    next_scan_ = clock::now() + std::chrono::minutes(10);
    const std::scoped_lock lock(mutex_);
    written_.clear();
    is_scanning_ = false;
    scanned_.notify_all();
  }

  void tidy() noexcept {
    try {
      trim();
      const std::scoped_lock lock(mutex_);
      if (clock::now() < next_scan_ || is_scanning_ || thread_.is_stopping()) return;
      thread_.push([this] { scan(); });
      is_scanning_ = true;
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): as in `scan`
    }
  }

  std::filesystem::path folder_;
  std::uint64_t limit_;
  std::uint64_t bytes_until_scan_ = 0;  // other processes may write too, so scans are repeated
  std::size_t skips_left_ = max_skips;  // in this batch of writes
  clock::time_point next_scan_ = clock::now() + std::chrono::seconds(10);
  /// Makes the destructor wait for the first scan. Without it, short-lived processes that all exit before their scan
  /// ends would never evict. It is set about once for each sixteenth of the limit that is written, by values chosen by
  /// their digest.
  std::atomic<bool> must_finish_scan_ = false;
  bool has_scanned_ = false;

  std::mutex mutex_;  // guards the next four
  std::condition_variable scanned_;
  file_catalog catalog_;
  std::map<block_digest, block_file> written_;  // files written during the current scan, which may miss them
  bool is_scanning_ = false;
  work_queue thread_{[this] { tidy(); }};  // last, so that it stops first
};

}  // namespace kvcache::detail
