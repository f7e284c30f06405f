#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <string>
#include <system_error>

#include "kvcache/core/error.hpp"
#include "kvcache/tier/block_store.hpp"

namespace kvcache::detail {

using file_time = std::chrono::system_clock::time_point;

struct file_status {
  std::uint64_t bytes = 0;
  file_time accessed{};
  file_time modified{};
};

/// `file_missing` and `disk_full` are the two failures that a disk store can recover from.
class file_missing : public store_error {
 public:
  using store_error::store_error;
};
class disk_full : public store_error {
 public:
  using store_error::store_error;
};

/// A path as UTF-8 text, for error messages. On Windows, `path.string()` fails for a name outside the system's code
/// page.
[[nodiscard]] inline std::string utf8_of(const std::filesystem::path& path) {
  const std::u8string text = path.u8string();
  return {text.begin(), text.end()};
}

[[noreturn]] inline void fail_to(const char* verb, const std::filesystem::path& path, std::error_code cause) {
  const std::string message = std::string("cannot ") + verb + " " + utf8_of(path) + ": " + cause.message();
  if (cause == std::errc::no_such_file_or_directory) fail<file_missing>(message);
  if (cause == std::errc::no_space_on_device) fail<disk_full>(message);
  fail<store_error>(message);
}

}  // namespace kvcache::detail
