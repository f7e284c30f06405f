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

/// Keeps a folder of blocks within its limit, and free of expired files, one file at a time. The folder is the truth
/// and the catalog only a hint, so a file is examined again before it is deleted. A thread of its own *scans* the
/// folder to learn of other processes' files. No lock is held during a call to the system.
class disk_upkeep {
  using clock = std::chrono::steady_clock;

 public:
  enum class outcome : std::uint8_t { done, refused, none_found };

  disk_upkeep(std::filesystem::path folder, std::uint64_t limit) : folder_(std::move(folder)), limit_(limit) {}

  /// Before each batch of writes.
  void start_batch() noexcept { renewals_left_ = max_renewals; }

  /// Before a value is written. False if it may not displace what it would have to.
  [[nodiscard]] bool make_room(const store_value& value) {
    const std::uint64_t room = block_file::room_for(value.bytes->size());
    const std::uint64_t period = greater(room, limit_ / 16);
    if (std::hash<std::string>()(hex_of(value.key.digest)) % period < room) must_finish_scan_ = true;
    if (room > allowance_) {
      request_scan();
      allowance_ = period;
    }
    allowance_ -= room;
    // Any excess beyond this value's own room, or that it finds no file for, is left to the thread.
    return evict(lesser(room, excess(room)), value.key.may_displace) != outcome::refused;
  }

  /// After a value is written.
  void add(const block_file& file) {
    const std::scoped_lock lock(mutex_);
    catalog_.add(file);
    if (is_scanning_) written_[file.digest] = file;
  }

  /// Frees that much room, from expired files and then from the least recently used. It gives up once the batch has met
  /// too many files that were used since they were listed, because loads queue behind it.
  outcome evict(std::uint64_t room, const store_veto& may_displace = {}) {
    return evict(room, may_displace, renewals_left_);
  }

  /// Waits only for a small folder, so that it stays within its limit, and not for so long that the store seems silent.
  void request_scan() {
    std::unique_lock lock(mutex_);
    if (!is_scanning_) thread_.push([this] { scan(); });
    is_scanning_ = true;
    scanned_.wait_for(lock, std::chrono::seconds(1),
                      [this] { return !is_scanning_ || catalog_.size() >= small_folder; });
  }

 private:
  static constexpr std::size_t small_folder = 1024;  // files
  static constexpr std::size_t max_renewals = small_folder;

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

  /// Deletes a file that was taken from the catalog, if it has expired or `may_go`, and else lists it as it is now.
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

  outcome evict(std::uint64_t room, const store_veto& may_displace, std::size_t& renewals_left) {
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
      if (renewals_left == 0) return outcome::none_found;
      --renewals_left;
    }
    return outcome::done;
  }

  void trim() {
    while (!thread_.is_stopping()) {
      const std::optional<block_file> due = take(&file_catalog::take_expired);
      if (!due) break;
      remove_if(*due, [](const block_file& /*renewed*/) { return false; });
    }
    for (std::size_t no_renewals = 0; !is_closing() && excess() > 0;) evict(1, {}, no_renewals);
  }

  /// Empty for any file but a block's. One that was left half-written is deleted.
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
      // Until a first scan ends, a part of the folder is better than nothing to evict from.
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
  std::uint64_t allowance_ = 0;  // what may be written before the next scan, since other processes may write too
  std::size_t renewals_left_ = max_renewals;  // in this batch
  clock::time_point next_scan_ = clock::now() + std::chrono::seconds(10);
  /// Processes that all exit before their first scan ends would never evict. So about one value in each sixteenth of
  /// the limit, chosen by its digest, makes the destructor wait for that scan.
  std::atomic<bool> must_finish_scan_ = false;
  bool has_scanned_ = false;

  std::mutex mutex_;  // guards the next four
  std::condition_variable scanned_;
  file_catalog catalog_;
  std::map<block_digest, block_file> written_;  // during this scan, which may miss them
  bool is_scanning_ = false;
  work_queue thread_{[this] { tidy(); }};  // last, so that it stops first
};

}  // namespace kvcache::detail
