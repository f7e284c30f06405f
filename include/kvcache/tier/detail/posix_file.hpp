#pragma once

// The file operations that the tiers need and the standard library lacks, for POSIX. windows_file.hpp has the same
// interface.

#if !defined(_WIN32)

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <optional>
#include <span>
#include <utility>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/tier/detail/file_status.hpp"

namespace kvcache::detail {

/// A full quota counts as a full disk.
[[nodiscard]] inline std::error_code last_file_error() noexcept {
  return {errno == EDQUOT ? ENOSPC : errno, std::generic_category()};
}

[[nodiscard]] inline file_status status_from(const struct stat& found) noexcept {
  const auto time_of = [](timespec time) {
    const std::chrono::seconds seconds(std::clamp<std::int64_t>(time.tv_sec, 0, 9'000'000'000));
    return file_time(std::chrono::duration_cast<file_time::duration>(seconds + std::chrono::nanoseconds(time.tv_nsec)));
  };
#if defined(__APPLE__)
  return {static_cast<std::uint64_t>(found.st_size), time_of(found.st_atimespec), time_of(found.st_mtimespec)};
#else
  return {static_cast<std::uint64_t>(found.st_size), time_of(found.st_atim), time_of(found.st_mtim)};
#endif
}

/// Empty if the file cannot be examined.
[[nodiscard]] inline std::optional<file_status> status_of(const std::filesystem::path& path) noexcept {
  struct stat found{};
  return ::stat(path.c_str(), &found) == 0 ? std::optional(status_from(found)) : std::nullopt;
}

/// Makes the folder if it is missing, and closes it to other users.
inline void make_private_folder(const std::filesystem::path& path) {
  struct stat found{};
  if ((::mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) || ::stat(path.c_str(), &found) != 0)
    fail_to("create", path, last_file_error());
  require<store_error>(S_ISDIR(found.st_mode) && found.st_uid == ::geteuid(), utf8_of(path),
                       " must be a folder of your own");
  if ((found.st_mode & 077U) != 0 && ::chmod(path.c_str(), 0700) != 0) fail_to("protect", path, last_file_error());
}

class open_file {
 public:
  open_file() = default;
  explicit open_file(int descriptor) noexcept : descriptor_(descriptor) {}
  open_file(open_file&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  open_file& operator=(open_file&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~open_file() {
    if (descriptor_ >= 0) ::close(descriptor_);
  }

  /// Opens a file for reading. The result converts to false if the file does not exist.
  [[nodiscard]] static open_file to_read(const std::filesystem::path& path) {
    open_file file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (!file && errno != ENOENT) fail_to("open", path, last_file_error());
    return file;
  }

  /// Creates and locks a new file that only its owner can access. A unique suffix is appended to `path` to form the
  /// file's name.
  [[nodiscard]] static open_file create_unique(std::filesystem::path& path) {
    std::string name = path.native() + "XXXXXX";
    open_file file(::mkostemp(name.data(), O_CLOEXEC));
    if (!file) fail_to("create", path, last_file_error());
    path = std::move(name);
    ::flock(file.descriptor_, LOCK_EX);
    return file;
  }

  static void remove_unless_locked(const std::filesystem::path& path) noexcept {
    const open_file file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (file && ::flock(file.descriptor_, LOCK_EX | LOCK_NB) == 0) ::unlink(path.c_str());
  }

  explicit operator bool() const noexcept { return descriptor_ >= 0; }
  [[nodiscard]] int descriptor() const noexcept { return descriptor_; }

  [[nodiscard]] file_status status(const std::filesystem::path& path) const {
    struct stat found{};
    if (::fstat(descriptor_, &found) != 0) fail_to("examine", path, last_file_error());
    return status_from(found);
  }

  /// Sets the file's times. A failure is ignored, so that blocks can still be read from a read-only folder.
  void set_times(file_time accessed, std::optional<file_time> modified) const noexcept {
    const auto spec_of = [](file_time time) {
      const std::int64_t count = std::chrono::nanoseconds(time.time_since_epoch()).count();
      return timespec{count / 1'000'000'000, count % 1'000'000'000};
    };
    const timespec times[] = {spec_of(accessed), modified ? spec_of(*modified) : timespec{0, UTIME_OMIT}};
    ::futimens(descriptor_, times);
  }

  /// Asks the system to start reading the first `bytes`.
  void read_ahead(std::size_t bytes) const noexcept {
#if defined(__APPLE__)
    const radvisory range{.ra_offset = 0, .ra_count = static_cast<int>(lesser(bytes, max_call_bytes))};
    ::fcntl(descriptor_, F_RDADVISE, &range);
#else
    ::posix_fadvise(descriptor_, 0, static_cast<off_t>(bytes), POSIX_FADV_WILLNEED);
#endif
  }

  /// Reads from the start of the file, and returns the part of `bytes` that was filled.
  [[nodiscard]] std::span<std::byte> read(std::span<std::byte> bytes, const std::filesystem::path& path) const {
    std::size_t done = 0;
    while (done < bytes.size()) {
      const ssize_t count =
          ::pread(descriptor_, &bytes[done], lesser(bytes.size() - done, max_call_bytes), static_cast<off_t>(done));
      if (count == 0) break;
      if (count < 0 && errno != EINTR) fail_to("read", path, last_file_error());
      done += count < 0 ? 0 : static_cast<std::size_t>(count);
    }
    return bytes.first(done);
  }

  void write(std::span<const std::byte> bytes, const std::filesystem::path& path) const {
    while (!bytes.empty()) {
      const ssize_t count = ::write(descriptor_, bytes.data(), lesser(bytes.size(), max_call_bytes));
      if (count < 0 && errno != EINTR) fail_to("write", path, last_file_error());
      bytes = bytes.subspan(count < 0 ? 0 : static_cast<std::size_t>(count));
    }
  }

  /// Renames this file atomically, replacing any file at `to`. With `syncs`, the contents and then the new name are
  /// flushed to the device.
  [[nodiscard]] std::error_code rename(const std::filesystem::path& from, const std::filesystem::path& to,
                                       bool syncs) const {
    if ((syncs && !sync()) || ::rename(from.c_str(), to.c_str()) != 0) return last_file_error();
    if (!syncs) return {};
    const open_file folder(::open(to.has_parent_path() ? to.parent_path().c_str() : ".", O_RDONLY | O_CLOEXEC));
    // A write-only folder cannot be synced, and some file systems cannot sync any folder. Neither case is an error.
    return (folder && folder.sync()) || errno == EACCES || errno == EINVAL ? std::error_code() : last_file_error();
  }

 private:
  static constexpr std::size_t max_call_bytes = std::size_t{1} << 30U;  // macOS refuses 2 GiB

  [[nodiscard]] bool sync() const noexcept {
#if defined(__APPLE__)
    if (::fcntl(descriptor_, F_FULLFSYNC) == 0) return true;  // on macOS, fsync does not flush the drive's cache
#endif
    return ::fsync(descriptor_) == 0;
  }

  int descriptor_ = -1;
};

}  // namespace kvcache::detail

#endif
