#pragma once

// Tells AddressSanitizer, if it is linked in, of fibers and of memory that the host may not touch.

#include <cstddef>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** saved, const void* bottom, std::size_t size);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* saved, const void** old_bottom, std::size_t* old_size);
[[gnu::weak]] void __asan_poison_memory_region(const volatile void* memory, std::size_t size);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* memory, std::size_t size);
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace emulator {

inline bool is_sanitized() { return __sanitizer_start_switch_fiber != nullptr; }

inline void set_accessible(const void* memory, std::size_t bytes, bool is_accessible) {
  if (is_sanitized()) (is_accessible ? __asan_unpoison_memory_region : __asan_poison_memory_region)(memory, bytes);
}

struct stack_bounds {
  const void* bottom = nullptr;
  std::size_t size = 0;
};

/// Spans a visit to another stack.
class stack_switch {
 public:
  explicit stack_switch(stack_bounds to) {
    if (is_sanitized()) __sanitizer_start_switch_fiber(&saved_, to.bottom, to.size);
  }
  stack_switch(const stack_switch&) = delete;
  stack_switch& operator=(const stack_switch&) = delete;
  ~stack_switch() {
    if (is_sanitized()) __sanitizer_finish_switch_fiber(saved_, nullptr, nullptr);
  }

 private:
  void* saved_ = nullptr;
};

/// Returns the stack that was left.
inline stack_bounds enter_new_stack() {
  stack_bounds from;
  if (is_sanitized()) __sanitizer_finish_switch_fiber(nullptr, &from.bottom, &from.size);
  return from;
}

inline void leave_stack_for_good(stack_bounds to) {
  if (is_sanitized()) __sanitizer_start_switch_fiber(nullptr, to.bottom, to.size);
}

}  // namespace emulator
