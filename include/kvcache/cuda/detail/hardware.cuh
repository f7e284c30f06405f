#pragma once

// The instructions that C++ cannot express. Those from `copy_async` on need sm_80.

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "kvcache/core/float16.hpp"

namespace kvcache::detail::cuda {

/// The launch's dynamic shared memory.
[[nodiscard]] __device__ inline void* shared_memory() noexcept {
  extern __shared__ __align__(128) uint4 kvcache_shared_memory[];
  return kvcache_shared_memory;
}

/// 2^x, to 2 units in the last place.
[[nodiscard]] __device__ inline float fast_exp2(float x) noexcept {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// A compiler barrier: values read from memory before this point are read again after it, and not kept in registers.
__device__ inline void reread_memory() noexcept { asm volatile("" ::: "memory"); }

/// Programmatic dependent launch, from sm_90 on: a kernel may start while the previous kernel still runs. This waits
/// until the previous kernel's results can be read, and lets the next kernel start.
__device__ inline void await_earlier_kernels() noexcept {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Counts one of `expected` arrivals. The last to arrive gets true, resets the counter to 0, and sees everything that
/// the others wrote before arriving.
[[nodiscard]] __device__ inline bool arrives_last(unsigned* counter, unsigned expected) noexcept {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(expected - 1) : "memory");
  return before == expected - 1;
}

[[nodiscard]] __device__ inline std::uint32_t shared_address(const void* pointer) noexcept {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Starts to copy 8 or 16 aligned bytes from global to shared memory. Unless `is_wanted`, nothing is read and the
/// target becomes zeros.
template <int Bytes = 16>
__device__ void copy_async(void* to, const void* from, bool is_wanted) noexcept {
  if constexpr (Bytes == 16) {
    asm volatile(
        "{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip; }" ::"r"(
            shared_address(to)),
        "l"(from), "r"(is_wanted ? 1 : 0)
        : "memory");
  } else {
    static_assert(Bytes == 8);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(is_wanted ? 8 : 0)
                 : "memory");
  }
}

/// Closes a group of this thread's copies.
__device__ inline void commit_copies() noexcept { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all but the newest `Pending` groups of this thread's copies.
template <int Pending>
__device__ void await_copies() noexcept {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Loads four 8 × 8 matrices of 16-bit elements. Lanes 8i to 8i + 7 give the rows of matrix i. Word i of
/// lane 4g + t gets row g, columns 2t and 2t + 1; or, transposed, column g of rows 2t and 2t + 1.
template <bool Transposed>
__device__ void load_matrices(std::uint32_t (&words)[4], const void* row) noexcept {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

/// Transposes an 8 × 8 matrix that lies in the lanes as `load_matrices` leaves it.
[[nodiscard]] __device__ inline std::uint32_t transpose(std::uint32_t word) noexcept {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

/// sums (16 × 8) += a (16 × 16) · b (16 × 8), on a tensor core. Lane 4g + t holds columns 2t and 2t + 1:
/// of rows g and g + 8 in `sums` and in a[0] and a[1], and the same 8 columns on in a[2] and a[3]. It holds
/// rows 2t and 2t + 1 of column g in `b_low`, and the same 8 rows on in `b_high`.
template <class Operand>
__device__ void multiply_add(float (&sums)[4], const std::uint32_t (&a)[4], std::uint32_t b_low,
                             std::uint32_t b_high) noexcept {
  if constexpr (std::is_same_v<Operand, half>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
  }
}

/// Rounds two floats into the halves of a word.
template <class Operand>
[[nodiscard]] __device__ std::uint32_t pack(float low, float high) noexcept {
  std::uint32_t word;
  if constexpr (std::is_same_v<Operand, half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

/// a × b + c, for words of two `half`s each.
[[nodiscard]] __device__ inline std::uint32_t multiply_add_halves(std::uint32_t a, std::uint32_t b,
                                                                  std::uint32_t c) noexcept {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

/// Bytes `low` and `high` of a word, as two signed 16-bit integers.
[[nodiscard]] __device__ inline std::uint32_t extend_signs(std::uint32_t word, unsigned low, unsigned high) noexcept {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(0x8080U | high * 0x1100U | low * 0x11U));
  return word;
}

/// (word & mask) ^ flip in one instruction, where the compiler would take two.
[[nodiscard]] __device__ inline std::uint32_t mask_and_flip(std::uint32_t word, std::uint32_t mask,
                                                            std::uint32_t flip) noexcept {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(mask), "r"(flip));
  return word;
}

}  // namespace kvcache::detail::cuda
