#pragma once

#include <cuda_runtime.h>

// NOLINTBEGIN(readability-identifier-naming)
namespace cub {

template <class T>
struct Uninitialized {
  T storage;
  T& Alias() { return storage; }
};

}  // namespace cub
// NOLINTEND(readability-identifier-naming)
