#pragma once

// Runs CUDA kernels on the CPU, from their own source. The headers in include/ take the place of the
// toolkit's, and of the library's one header of PTX. It finds overruns, missing barriers and waits, and
// reads of stale memory. It cannot show speed, races between thread blocks, or a mistake in an asm string.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x_size = 1, unsigned y_size = 1, unsigned z_size = 1) : x(x_size), y(y_size), z(z_size) {}
};

// NOLINTBEGIN(readability-identifier-naming)
extern dim3 threadIdx, blockIdx, blockDim, gridDim;
// NOLINTEND(readability-identifier-naming)

namespace emulator {

inline constexpr int lanes = 32;

/// Reports a fault of the kernel, and ends the program.
[[noreturn]] void fail(const std::string& what);

// Threads. Each is a fiber. Blocks, warps and lanes run in shuffled order, each as far as it can go.

void run_grid(dim3 blocks, dim3 threads, std::size_t shared_bytes, const std::function<void()>& kernel);
/// NaN at first, in every format.
void* dynamic_shared_memory();
void meet_block(int site);
/// Waits for the whole warp. Then `combine` runs once, on every lane's `operands`.
void meet_warp(void* operands, void (*combine)(void* const* all));

/// The target is NaN until the thread waits for the copy.
void start_copy(void* to, const void* from, int read);
void commit_copies();
void await_copies(std::size_t pending);

// Instructions.

std::uint32_t pack(float low, float high, bool is_half);
std::uint32_t multiply_add_halves(std::uint32_t a, std::uint32_t b, std::uint32_t c);
std::uint64_t shuffle(std::uint64_t bits, int from_lane);
void load_matrices(std::uint32_t (&words)[4], const void* row, bool transposed);
void multiply_add(float (&sums)[4], const std::uint32_t (&a)[4], std::uint32_t b_low, std::uint32_t b_high,
                  bool is_half);

// The runtime. Work on a stream is put off until something waits for it.

struct stream;
void enqueue(stream* target, std::function<void()> work);

struct counts {
  int allocations = 0;
  int waits = 0;  ///< By the host, for unfinished work or a whole stream.

  friend bool operator==(const counts&, const counts&) = default;
};
counts counted();

/// A kernel's limit of dynamic shared memory.
std::size_t& shared_limit(const void* kernel);

/// What the runtime says that the kernels were compiled for.
extern int ptx_version;

}  // namespace emulator
