#pragma once

// Takes the place of the library's header of the same name, which describes these functions.

#include <cuda_runtime.h>

#include <cmath>
#include <kvcache/core/float16.hpp>
#include <type_traits>

namespace kvcache::detail::cuda {

inline void* shared_memory() noexcept { return emulator::dynamic_shared_memory(); }

inline float fast_exp2(float x) noexcept { return x < -126 ? 0 : std::exp2(x); }

inline void copy_async(void* to, const void* from, int read) noexcept { emulator::start_copy(to, from, read); }

inline void commit_copies() noexcept { emulator::commit_copies(); }

template <int Pending>
void await_copies() noexcept {
  emulator::await_copies(Pending);
}

template <bool Transposed>
void load_matrices(std::uint32_t (&words)[4], const void* row) noexcept {
  emulator::load_matrices(words, row, Transposed);
}

template <class Operand>
void multiply_add(float (&sums)[4], const std::uint32_t (&a)[4], std::uint32_t b_low, std::uint32_t b_high) noexcept {
  emulator::multiply_add(sums, a, b_low, b_high, std::is_same_v<Operand, half>);
}

template <class Operand>
std::uint32_t pack(float low, float high) noexcept {
  return emulator::pack(low, high, std::is_same_v<Operand, half>);
}

inline std::uint32_t multiply_add_halves(std::uint32_t a, std::uint32_t b, std::uint32_t c) noexcept {
  return emulator::multiply_add_halves(a, b, c);
}

}  // namespace kvcache::detail::cuda
