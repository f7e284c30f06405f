// The linker's --wrap option sends every call of write and fsync in the test program to these functions.

#include "tier/system_calls.hpp"

#include <unistd.h>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker fixes these names
extern "C" {
ssize_t __real_write(int descriptor, const void* bytes, size_t size);
int __real_fsync(int descriptor);

ssize_t __wrap_write(int descriptor, const void* bytes, size_t size) {
  return test::call_watcher::fails("write", descriptor) ? -1 : __real_write(descriptor, bytes, size);
}
int __wrap_fsync(int descriptor) {
  return test::call_watcher::fails("fsync", descriptor) ? -1 : __real_fsync(descriptor);
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
