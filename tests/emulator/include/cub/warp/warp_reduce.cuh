#pragma once

#include <cuda_runtime.h>

// NOLINTBEGIN(readability-identifier-naming)
namespace cub {

template <class T>
struct WarpReduce {
  struct TempStorage {};
  explicit WarpReduce(TempStorage& /*storage*/) {}

  /// Only lane 0 gets the result.
  template <class Operation>
  T Reduce(T value, Operation /*operation*/) {
    emulator::meet_warp(&value, [](void* const* all) {
      T& result = *static_cast<T*>(all[0]);
      for (int lane = 1; lane < emulator::lanes; ++lane) result = Operation()(result, *static_cast<T*>(all[lane]));
    });
    return value;
  }
};

}  // namespace cub
// NOLINTEND(readability-identifier-naming)
