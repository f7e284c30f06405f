#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__linux__) || defined(__APPLE__)
#define KVCACHE_MAPS_FILES
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>
#endif

namespace kvcache::detail {

/// Starts to read these bytes of a mapped file, and does not wait for them.
inline void page_in([[maybe_unused]] const std::byte* first, [[maybe_unused]] std::size_t bytes) noexcept {
#ifdef KVCACHE_MAPS_FILES
  const std::size_t offset =
      reinterpret_cast<std::uintptr_t>(first) % static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  ::madvise(const_cast<std::byte*>(first - offset), bytes + offset, MADV_WILLNEED);  // a refusal costs only speed
#endif
}

/// A number that grows whenever the process reads from a disk.
[[nodiscard]] inline std::int64_t disk_reads() noexcept {
#ifdef KVCACHE_MAPS_FILES
  ::rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return std::int64_t{usage.ru_majflt} + usage.ru_inblock;
#else
  return 0;
#endif
}

}  // namespace kvcache::detail
