#pragma once

// Intercepts the library's calls of write and fsync, so that a test can fill the disk and see what is synced.

#include <cerrno>
#include <functional>
#include <mutex>

#include "tier/support.hpp"

namespace test {

/// While it lives, it sees each call by the path of its file. If it returns an error's number, the call fails.
class call_watcher {
 public:
  using callback = std::function<int(std::string_view call, const fs::path& file)>;

  explicit call_watcher(callback watch) { set(std::move(watch)); }
  call_watcher(const call_watcher&) = delete;
  ~call_watcher() { set({}); }

  static bool fails(std::string_view call, int descriptor) {
    const std::scoped_lock lock(mutex);
    const int error = current ? current(call, fs::read_symlink("/proc/self/fd/" + std::to_string(descriptor))) : 0;
    if (error != 0) errno = error;
    return error != 0;
  }

 private:
  static void set(callback watch) {
    const std::scoped_lock lock(mutex);
    current = std::move(watch);
  }

  static inline std::mutex mutex;
  static inline callback current;
};

}  // namespace test
