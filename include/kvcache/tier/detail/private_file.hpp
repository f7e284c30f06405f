#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string_view>
#include <system_error>
#include <utility>

#include "kvcache/tier/detail/posix_file.hpp"
#include "kvcache/tier/detail/windows_file.hpp"

namespace kvcache::detail {

inline void remove_file(const std::filesystem::path& path) noexcept {
  std::error_code ignored;
  std::filesystem::remove(path, ignored);
}

/// Writes a file atomically, readable only by its owner. The bytes go to a temporary file, `<path>.part-...`, which
/// `finish` renames to `path`. The temporary file is locked meanwhile, so an unlocked one was left by a writer that
/// died.
class new_file {
 public:
  static constexpr std::string_view part_mark = ".part-";

  new_file(std::filesystem::path path, std::span<const std::byte> bytes)
      : path_(std::move(path)),
        part_{std::filesystem::path(path_) += part_mark},
        file_(open_file::create_unique(part_.name)) {
    part_.exists = true;
    file_.write(bytes, path_);
  }

  void set_times(file_time accessed, file_time modified) const noexcept { file_.set_times(accessed, modified); }

  /// Renames the temporary file to its final path. With `syncs`, the contents and the name are flushed to survive a
  /// power cut.
  [[nodiscard]] std::error_code finish(bool syncs) {
    const std::error_code error = file_.rename(part_.name, path_, syncs);
    part_.exists = static_cast<bool>(error);
    return error;
  }

 private:
  struct part_name {
    std::filesystem::path name;
    bool exists = false;
    ~part_name() {
      if (exists) remove_file(name);
    }
  };

  std::filesystem::path path_;
  part_name part_;
  open_file file_;  // last, so that it is closed before it is removed
};

}  // namespace kvcache::detail
