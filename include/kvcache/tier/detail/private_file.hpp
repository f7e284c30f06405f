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

/// A file, for its owner alone, that gets its name only once it is whole. Until then it is `path.part-...`, and
/// locked, so one that is not locked was left by a writer that died.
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

  /// With `syncs`, the file and its name survive a power cut.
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
