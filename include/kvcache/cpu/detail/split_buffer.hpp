#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <memory>
#include <string>
#include <system_error>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/error.hpp"
#include "kvcache/cpu/detail/paging.hpp"

#ifdef KVCACHE_MAPS_FILES
#include <fcntl.h>
#endif

namespace kvcache::detail {

/// One range of addresses, which begins in ordinary memory and goes on in a mapped file. The file loses its name at
/// once, so it is private, and goes when the process does.
class split_buffer {
 public:
  split_buffer() = default;

  split_buffer([[maybe_unused]] std::size_t fast_bytes, [[maybe_unused]] std::size_t slow_bytes,
               const std::string& folder) {
    require(!folder.empty() && folder.find('\0') == std::string::npos,
            "slow memory on the CPU needs a folder for its file");
#ifdef KVCACHE_MAPS_FILES
    const auto check = [&](bool succeeded, const char* action) {
      if (succeeded) return;
      const int error = errno;
      throw_or_abort(std::system_error(
          error, std::generic_category(),
          "could not " + (action + (" " + std::to_string(slow_bytes))) + " bytes of slow memory in " + folder));
    };
    const std::size_t boundary = round_up(fast_bytes, static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)));
    void* const range = ::mmap(nullptr, boundary + slow_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    check(range != MAP_FAILED, "find addresses for");
    range_ = {static_cast<std::byte*>(range), unmapper{boundary + slow_bytes}};
    check(::mprotect(range, boundary, PROT_READ | PROT_WRITE) == 0, "allocate the memory to go with");
    data_ = range_.get() + (boundary - fast_bytes);

    std::string path = folder + "/kvcache-XXXXXX";
    int file = ::mkstemp(path.data());
    check(file >= 0, "make a file for");
    const std::unique_ptr<int, void (*)(const int*)> closer(&file, [](const int* open) { ::close(*open); });
    ::unlink(path.c_str());
#ifdef __linux__
    ::madvise(range, boundary, MADV_HUGEPAGE);  // a refusal costs only speed
    // A full disk is then an error here, and not a signal in some later step.
    check((errno = ::posix_fallocate(file, 0, static_cast<off_t>(slow_bytes))) == 0, "reserve");
#else
    check(::ftruncate(file, static_cast<off_t>(slow_bytes)) == 0, "reserve");
#endif
    void* const slow =
        ::mmap(range_.get() + boundary, slow_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
    check(slow != MAP_FAILED, "map");
    // Around a page are other layers' parts of its block, which would be dropped again before their turn.
    ::madvise(slow, slow_bytes, MADV_RANDOM);
#else
    fail("slow memory in a file needs Linux or macOS: give a kv_pool memory that you have mapped yourself");
#endif
  }

  [[nodiscard]] std::byte* data() const noexcept { return data_; }

 private:
  struct unmapper {
    std::size_t bytes;
    void operator()([[maybe_unused]] std::byte* range) const noexcept {
#ifdef KVCACHE_MAPS_FILES
      ::munmap(range, bytes);
#endif
    }
  };

  std::unique_ptr<std::byte, unmapper> range_;
  std::byte* data_ = nullptr;
};

}  // namespace kvcache::detail
