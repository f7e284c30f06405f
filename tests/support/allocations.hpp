#pragma once

#include <atomic>
#include <cstddef>

#include "support/checks.hpp"

// Part of the sanitizers' public interface, whose header g++ does not ship.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::weak]] int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void*, std::size_t),
                                                                       void (*)(const volatile void*));
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::weak]] std::size_t __sanitizer_get_current_allocated_bytes();

namespace test {

/// The bytes that are allocated on the heap now, touched or not. Skips the test without a sanitizer.
inline std::size_t allocated_bytes() {
  if (__sanitizer_get_current_allocated_bytes == nullptr) SKIP("counting allocations needs AddressSanitizer");
  return __sanitizer_get_current_allocated_bytes();
}

/// Counts heap allocations of every kind, from its first call. Skips the test without a sanitizer.
inline std::size_t allocations() {
  if (__sanitizer_install_malloc_and_free_hooks == nullptr) SKIP("counting allocations needs AddressSanitizer");
  static std::atomic<std::size_t> count = 0;
  [[maybe_unused]] static const int installed = __sanitizer_install_malloc_and_free_hooks(
      [](const volatile void*, std::size_t) { ++count; }, [](const volatile void*) {});
  return count;
}

}  // namespace test
