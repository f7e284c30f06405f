#pragma once

// The emulator takes the place of the CUDA runtime at link time, and interprets the PTX that nvcc embedded for
// compute_80. It ends the program at an overrun, a misaligned access, a divergent barrier, a race within a thread
// block, or an instruction that it does not know. It cannot show speed, or a race between thread blocks.
//
//   runtime/        the CUDA runtime's calls: two devices, lazy streams, captures and launches
//   ptx/            finds a kernel in the program, and decodes it
//   instructions/   what each opcode does to a warp
//   machine/        runs thread blocks, and checks their use of memory
//   checks/         tests of the emulator itself
//
// This header is all that other programs include. Its functions are weak, so the same object file links for a GPU.

#include <cstdint>

namespace emulator {

/// What the host has asked of the runtime.
struct counts {
  int allocations = 0;  ///< Of memory and of events.
  int waits = 0;        ///< For an unfinished event, a stream or a device.

  friend bool operator==(const counts&, const counts&) = default;
};

/// What kernels have done. Streams are lazy, so wait for them first.
struct work {
  std::int64_t launches = 0;
  /// Once for each warp, or part of a diverged warp, that reaches one, even if its predicate is false.
  std::int64_t instructions = 0;
  /// Those instructions that machine code mostly does without: `mov`, `cvta`, `ld.param` and `st.param`.
  std::int64_t moves = 0;
  std::int64_t bytes_read = 0;  ///< From global memory, summed over threads.
};

/// What both devices say of themselves. A test that changes a field puts it back.
struct device_settings {
  int ptx_version = 80;  ///< Reported for every kernel. It does not change the PTX that runs.
  int multiprocessors = 3;
  int shared_bytes_per_block = 163 << 10;  ///< The most that a kernel may opt in to.
};

[[gnu::weak]] counts counted();
[[gnu::weak]] work executed();
[[gnu::weak]] device_settings& settings();
/// The reservations, handles and mappings that the driver's calls for virtual memory have left.
[[gnu::weak]] int mapped_objects();
/// Whether those calls put pinned host memory behind an address, and gave the CPU access to it.
[[gnu::weak]] bool is_mapped_to_host(const void* address);

/// The functions above may be called only if this is true.
[[nodiscard]] inline bool is_present() { return &counted != nullptr; }

}  // namespace emulator
