#pragma once

// The Windows implementation of the interface in posix_file.hpp, where the functions are documented.

#if defined(_WIN32)

// Both macros are restored after the include. Without WIN32_LEAN_AND_MEAN, a later <winsock2.h> would not compile.
#pragma push_macro("WIN32_LEAN_AND_MEAN")
#pragma push_macro("NOMINMAX")
#undef WIN32_LEAN_AND_MEAN
#undef NOMINMAX
#define WIN32_LEAN_AND_MEAN
#define NOMINMAX
#include <windows.h>
#pragma pop_macro("NOMINMAX")
#pragma pop_macro("WIN32_LEAN_AND_MEAN")

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "kvcache/tier/detail/file_status.hpp"

#if defined(_MSC_VER)
#pragma comment(lib, "advapi32")
#endif

namespace kvcache::detail {

[[nodiscard]] inline std::error_code last_file_error() noexcept {
  constexpr DWORD quota_exceeded = 1295;  // which MinGW does not name
  const DWORD code = ::GetLastError();
  if (code == ERROR_FILE_NOT_FOUND || code == ERROR_PATH_NOT_FOUND)
    return std::make_error_code(std::errc::no_such_file_or_directory);
  if (code == ERROR_DISK_FULL || code == ERROR_HANDLE_DISK_FULL || code == quota_exceeded)
    return std::make_error_code(std::errc::no_space_on_device);
  return {static_cast<int>(code), std::system_category()};
}

struct handle_closer {
  void operator()(HANDLE handle) const noexcept { ::CloseHandle(handle); }
};
using owned_handle = std::unique_ptr<void, handle_closer>;

/// A FILETIME counts these 100 ns ticks from the year 1601.
using file_ticks = std::chrono::duration<std::int64_t, std::ratio<1, 10'000'000>>;
inline constexpr std::int64_t ticks_before_1970 = 116'444'736'000'000'000;

/// Accepts either of the Win32 structs that hold a file's size and times.
[[nodiscard]] file_status status_from(const auto& found) noexcept {
  const auto joined = [](DWORD high, DWORD low) { return std::uint64_t{high} << 32U | low; };
  const auto time_of = [&](FILETIME time) {
    const auto ticks = static_cast<std::int64_t>(joined(time.dwHighDateTime, time.dwLowDateTime));
    const std::int64_t bounded = std::clamp(ticks, ticks_before_1970, ticks_before_1970 + 90'000'000'000'000'000);
    return file_time(std::chrono::duration_cast<file_time::duration>(file_ticks(bounded - ticks_before_1970)));
  };
  return {joined(found.nFileSizeHigh, found.nFileSizeLow), time_of(found.ftLastAccessTime),
          time_of(found.ftLastWriteTime)};
}

[[nodiscard]] inline std::optional<file_status> status_of(const std::filesystem::path& path) noexcept {
  WIN32_FILE_ATTRIBUTE_DATA found{};
  if (::GetFileAttributesExW(path.c_str(), GetFileExInfoStandard, &found) == 0) return std::nullopt;
  return status_from(found);
}

/// A security descriptor that admits this process's user alone, and inherits nothing.
class private_access {
 public:
  private_access() {
    HANDLE opened = nullptr;
    check(::OpenProcessToken(::GetCurrentProcess(), TOKEN_QUERY, &opened));
    const owned_handle token(opened);
    DWORD size = 0;
    check(::GetTokenInformation(opened, TokenUser, &user_, sizeof user_, &size));
    check(::GetTokenInformation(opened, TokenOwner, &owner_, sizeof owner_, &size));
    check(::InitializeAcl(&list_.head, sizeof list_, ACL_REVISION));
    check(::AddAccessAllowedAce(&list_.head, ACL_REVISION, FILE_ALL_ACCESS, user_.head.User.Sid));
    check(::InitializeSecurityDescriptor(&descriptor_, SECURITY_DESCRIPTOR_REVISION));
    check(::SetSecurityDescriptorDacl(&descriptor_, TRUE, &list_.head, FALSE));
    check(::SetSecurityDescriptorControl(&descriptor_, SE_DACL_PROTECTED, SE_DACL_PROTECTED));
  }
  private_access(const private_access&) = delete;
  private_access& operator=(const private_access&) = delete;

  [[nodiscard]] SECURITY_ATTRIBUTES* attributes() noexcept { return &attributes_; }

  /// What an elevated process creates belongs to its token's owner, the administrators, rather than to its user.
  [[nodiscard]] bool owns(const std::filesystem::path& path) const noexcept {
    with_room<SECURITY_DESCRIPTOR> found{};
    DWORD size = 0;
    PSID owner = nullptr;
    BOOL is_default = FALSE;
    return ::GetFileSecurityW(path.c_str(), OWNER_SECURITY_INFORMATION, &found, sizeof found, &size) != 0 &&
           ::GetSecurityDescriptorOwner(&found, &owner, &is_default) != 0 && owner != nullptr &&
           (::EqualSid(owner, user_.head.User.Sid) != 0 || ::EqualSid(owner, owner_.head.Owner) != 0);
  }

 private:
  /// A struct with spare bytes after it, where Windows writes the data that the struct points to.
  template <class Head>
  struct with_room {
    Head head;
    DWORD room[SECURITY_MAX_SID_SIZE];
  };

  static void check(BOOL result) {
    if (result == 0) fail<store_error>("cannot make files private: ", last_file_error().message());
  }

  with_room<TOKEN_USER> user_{};
  with_room<TOKEN_OWNER> owner_{};
  with_room<ACL> list_{};
  SECURITY_DESCRIPTOR descriptor_{};
  SECURITY_ATTRIBUTES attributes_{sizeof(SECURITY_ATTRIBUTES), &descriptor_, FALSE};
};

inline void make_private_folder(const std::filesystem::path& path) {
  private_access access;
  if (::CreateDirectoryW(path.c_str(), access.attributes()) != 0) return;
  if (::GetLastError() != ERROR_ALREADY_EXISTS) fail_to("create", path, last_file_error());
  std::error_code ignored;
  require<store_error>(std::filesystem::is_directory(path, ignored) && access.owns(path), utf8_of(path),
                       " must be a folder of your own");
  if (::SetFileSecurityW(path.c_str(), DACL_SECURITY_INFORMATION, access.attributes()->lpSecurityDescriptor) == 0 &&
      ::GetLastError() != ERROR_WRITE_PROTECT)
    fail_to("protect", path, last_file_error());
}

class open_file {
 public:
  open_file() = default;

  [[nodiscard]] static open_file to_read(const std::filesystem::path& path) {
    const auto open = [&](DWORD access) {
      return open_file(::CreateFileW(path.c_str(), access, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE,
                                     nullptr, OPEN_EXISTING, FILE_FLAG_SEQUENTIAL_SCAN, nullptr));
    };
    const auto is_missing = [] { return last_file_error() == std::errc::no_such_file_or_directory; };
    if (open_file file = open(GENERIC_READ | FILE_WRITE_ATTRIBUTES); file || is_missing()) return file;
    open_file file = open(GENERIC_READ);  // read access alone, for a read-only folder
    if (!file && !is_missing()) fail_to("open", path, last_file_error());
    return file;
  }

  /// The file is opened without sharing, which serves as its lock. Its suffix identifies this thread, which writes one
  /// file at a time.
  [[nodiscard]] static open_file create_unique(std::filesystem::path& path) {
    path += std::to_string(::GetCurrentProcessId()) + "-" + std::to_string(::GetCurrentThreadId());
    remove_unless_locked(path);
    private_access access;
    open_file file(
        ::CreateFileW(path.c_str(), GENERIC_WRITE, 0, access.attributes(), CREATE_NEW, FILE_ATTRIBUTE_NORMAL, nullptr));
    if (!file) fail_to("create", path, last_file_error());
    return file;
  }

  static void remove_unless_locked(const std::filesystem::path& path) noexcept { ::DeleteFileW(path.c_str()); }

  explicit operator bool() const noexcept { return handle_ != nullptr; }

  [[nodiscard]] file_status status(const std::filesystem::path& path) const {
    BY_HANDLE_FILE_INFORMATION found{};
    if (::GetFileInformationByHandle(handle_.get(), &found) == 0) fail_to("examine", path, last_file_error());
    return status_from(found);
  }

  void set_times(file_time accessed, std::optional<file_time> modified) const noexcept {
    const auto ticks_of = [](file_time time) {
      const auto ticks = static_cast<std::uint64_t>(
          std::chrono::duration_cast<file_ticks>(time.time_since_epoch()).count() + ticks_before_1970);
      return FILETIME{static_cast<DWORD>(ticks), static_cast<DWORD>(ticks >> 32U)};
    };
    const FILETIME times[] = {ticks_of(accessed), ticks_of(modified.value_or(accessed))};
    ::SetFileTime(handle_.get(), nullptr, &times[0], modified ? &times[1] : nullptr);
  }

  /// Does nothing, because Windows has no such call. The flag that the file was opened with already enables read-ahead.
  void read_ahead(std::size_t /*bytes*/) const noexcept {}

  [[nodiscard]] std::span<std::byte> read(std::span<std::byte> bytes, const std::filesystem::path& path) const {
    if (::SetFilePointerEx(handle_.get(), {}, nullptr, FILE_BEGIN) == 0) fail_to("read", path, last_file_error());
    std::size_t done = 0;
    for (DWORD count = 1; done < bytes.size() && count != 0; done += count) {
      if (::ReadFile(handle_.get(), &bytes[done], call_bytes(bytes.size() - done), &count, nullptr) == 0)
        fail_to("read", path, last_file_error());
    }
    return bytes.first(done);
  }

  void write(std::span<const std::byte> bytes, const std::filesystem::path& path) const {
    for (DWORD count = 0; !bytes.empty(); bytes = bytes.subspan(count)) {
      if (::WriteFile(handle_.get(), bytes.data(), call_bytes(bytes.size()), &count, nullptr) == 0)
        fail_to("write", path, last_file_error());
    }
  }

  /// Closes the file before renaming it, since Windows cannot rename a file that is open without sharing.
  [[nodiscard]] std::error_code rename(const std::filesystem::path& from, const std::filesystem::path& to, bool syncs) {
    if (syncs && ::FlushFileBuffers(handle_.get()) == 0) return last_file_error();
    handle_.reset();
    const DWORD flags = syncs ? MOVEFILE_REPLACE_EXISTING | MOVEFILE_WRITE_THROUGH : MOVEFILE_REPLACE_EXISTING;
    return ::MoveFileExW(from.c_str(), to.c_str(), flags) != 0 ? std::error_code() : last_file_error();
  }

 private:
  explicit open_file(HANDLE handle) noexcept : handle_(handle == INVALID_HANDLE_VALUE ? nullptr : handle) {}

  [[nodiscard]] static DWORD call_bytes(std::size_t left) noexcept {
    return static_cast<DWORD>(std::min<std::size_t>(left, std::size_t{1} << 24U));
  }

  owned_handle handle_;
};

}  // namespace kvcache::detail

#endif
