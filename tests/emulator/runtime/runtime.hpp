#pragma once

// What the runtime's calls share.

#include <cuda_runtime_api.h>

#include <mutex>

#include "emulator/emulator.hpp"
#include "emulator/machine/fault.hpp"

namespace emulator {

inline constexpr int devices = 2;

/// What CUDA keeps for each host thread.
struct host_thread {
  int device = 0;
  cudaError_t last_error = cudaSuccess;
  cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
};

inline thread_local host_thread caller;
inline counts asked;
inline work finished;
inline std::recursive_mutex runtime_lock;

/// Leaves the call that is under way, which then returns `error`.
inline void require(bool holds, cudaError_t error = cudaErrorInvalidValue) {
  if (!holds) throw error;  // NOLINT(misc-throw-by-value-catch-by-reference)
}

/// Runs the body of one of the runtime's calls. Only one runs at a time, and kernels run within them.
template <class Body>
cudaError_t call(Body body) {
  const std::scoped_lock hold(runtime_lock);
  try {
    body();
    return cudaSuccess;
  } catch (const cudaError_t error) {
    if (error != cudaErrorNotReady) caller.last_error = error;
    return error;
  } catch (const fault& found) {
    die(found);
  }
}

}  // namespace emulator
