#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <span>
#include <string>
#include <system_error>
#include <utility>

#include "kvcache/tier/block_store.hpp"

namespace kvcache::detail {

[[noreturn]] inline void fail_with_errno(const std::string& what) {
  const int cause = errno;
  throw store_error(what + ": " + std::generic_category().message(cause));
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

  /// Not open if there is no such file.
  [[nodiscard]] static open_file to_read(const std::string& path) {
    open_file file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (!file && errno != ENOENT) fail_with_errno("cannot open " + path);
    return file;
  }

  explicit operator bool() const noexcept { return descriptor_ >= 0; }
  [[nodiscard]] int descriptor() const noexcept { return descriptor_; }

  [[nodiscard]] struct stat status() const {
    struct stat found{};
    if (::fstat(descriptor_, &found) != 0) fail_with_errno("cannot examine a file");
    return found;
  }

  /// Returns the part of `bytes` that the file filled, from its start.
  [[nodiscard]] std::span<std::byte> read(std::span<std::byte> bytes, const std::string& path) const {
    std::size_t done = 0;
    while (done < bytes.size()) {
      const ssize_t count = ::pread(descriptor_, &bytes[done], bytes.size() - done, static_cast<off_t>(done));
      if (count == 0) break;
      if (count < 0 && errno != EINTR) fail_with_errno("cannot read " + path);
      done += count < 0 ? 0 : static_cast<std::size_t>(count);
    }
    return bytes.first(done);
  }

 private:
  int descriptor_ = -1;
};

/// A file, for its owner alone, that gets its name only once it is whole. Until then it is `path.part-XXXXXX`, and
/// locked, so one that is not locked was left by a writer that died.
class new_file {
 public:
  new_file(std::string path, std::span<const std::byte> bytes)
      : path_(std::move(path)), part_{path_ + ".part-XXXXXX"}, file_(::mkostemp(part_.name.data(), O_CLOEXEC)) {
    if (!file_) fail_with_errno("cannot create " + path_);
    part_.exists = true;
    ::flock(file_.descriptor(), LOCK_EX);
    while (!bytes.empty()) {
      const ssize_t count = ::write(file_.descriptor(), bytes.data(), bytes.size());
      if (count < 0 && errno != EINTR) fail_with_errno("cannot write " + path_);
      bytes = bytes.subspan(count < 0 ? 0 : static_cast<std::size_t>(count));
    }
  }

  [[nodiscard]] int descriptor() const noexcept { return file_.descriptor(); }

  /// False if it was tidied away in the moment before it was locked.
  [[nodiscard]] bool finish() {
    part_.exists = ::rename(part_.name.c_str(), path_.c_str()) != 0;
    if (part_.exists && errno != ENOENT) fail_with_errno("cannot replace " + path_);
    return !part_.exists;
  }

 private:
  struct part_name {
    std::string name;
    bool exists = false;
    ~part_name() {
      if (exists) ::unlink(name.c_str());
    }
  };

  std::string path_;
  part_name part_;
  open_file file_;
};

}  // namespace kvcache::detail
