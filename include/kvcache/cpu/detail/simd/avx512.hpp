#pragma once

#include "kvcache/core/detail/compiler.hpp"

#ifdef KVCACHE_X86_64

#include "kvcache/cpu/detail/simd/avx2.hpp"
#include "kvcache/cpu/detail/simd/x86_intrinsics.hpp"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx2,fma,f16c"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC push_options
#pragma GCC target("avx512f,avx2,fma,f16c")
#endif

/// The operations are described in portable.hpp.
namespace kvcache::detail::cpu::avx512 {

inline constexpr int lanes = 16;
inline constexpr int accumulators = 24;
inline constexpr int max_rows = 6;
inline constexpr bool reads_in_place = true;
inline constexpr int subtile_vectors = 1;

// Shuffles of bytes and halves are not in the foundation set.
using avx2::square_bytes;
using avx2::transpose_rows;
using avx2::transpose_square;
using avx2::transpose_subtile;
using avx2::zip_rows;

using vec = __m512;

struct subtile {
  vec part[subtile_vectors];
};

template <class Code>
inline constexpr float code_scale = 1;
template <>
inline constexpr float code_scale<float8_e4m3> = 256;
template <>
inline constexpr float code_scale<finite_e4m3> = 256;
template <>
inline constexpr float code_scale<short_scale> = short_scale::unit;
template <class Code>
inline constexpr bool loads_by_halves = false;

// The masked intrinsics compile to the same instructions as the plain ones, whose definitions make
// g++ 12 warn of uninitialised values.
inline constexpr __mmask16 all = 0xFFFF;

inline vec splat(float value) noexcept { return _mm512_set1_ps(value); }
inline vec load(const float* from) noexcept { return _mm512_loadu_ps(from); }

inline __m256i load_32(const void* bytes) noexcept { return _mm256_loadu_si256(static_cast<const __m256i*>(bytes)); }
inline __m512i widened(const void* codes) noexcept { return _mm512_maskz_cvtepi8_epi32(all, avx2::load_16(codes)); }
inline subtile from_halves(__m256i halves) noexcept { return {{_mm512_maskz_cvtph_ps(all, halves)}}; }

inline subtile load_subtile(const float* codes) noexcept { return {{load(codes)}}; }
inline subtile load_subtile(const half* codes) noexcept { return from_halves(load_32(codes)); }
inline subtile load_subtile(const bfloat16* codes) noexcept {
  return {{_mm512_castsi512_ps(_mm512_maskz_slli_epi32(all, _mm512_maskz_cvtepu16_epi32(all, load_32(codes)), 16))}};
}
inline subtile load_subtile(const std::int8_t* codes) noexcept {
  return {{_mm512_maskz_cvtepi32_ps(all, widened(codes))}};
}
inline subtile load_subtile(const nibble<0>* codes) noexcept {
  const vec values = _mm512_setr_ps(0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1);
  return {{_mm512_maskz_permutexvar_ps(all, widened(codes), values)}};
}
inline subtile load_subtile(const nibble<1>* codes) noexcept {
  return {{_mm512_maskz_cvtepi32_ps(all, _mm512_maskz_srai_epi32(all, widened(codes), 4))}};
}
inline subtile load_subtile(const short_half* codes) noexcept {
  return from_halves(_mm256_slli_epi16(_mm256_cvtepu8_epi16(avx2::load_16(codes)), 7));
}
inline subtile load_subtile(const short_scale* codes) noexcept { return load_subtile(&codes->units); }
inline subtile load_subtile(const float8_e5m2* codes) noexcept { return from_halves(avx2::as_halves(codes)); }
inline subtile load_subtile(const float8_e4m3* codes) noexcept { return from_halves(avx2::as_halves(codes)); }
inline subtile load_subtile(const finite_e4m3* codes) noexcept { return from_halves(avx2::as_halves(codes)); }
template <class Code>
inline subtile load_subtile(const Code* codes) noexcept {
  return load_subtile(decode(codes).data());
}

inline void store(float* to, vec a) noexcept { _mm512_storeu_ps(to, a); }
using avx2::copy_line;
inline float first_lane(vec a) noexcept { return _mm512_cvtss_f32(a); }

inline vec in_register(vec a) noexcept {
  KVCACHE_GNU_ONLY(asm volatile("" : "+v"(a)));
  return a;
}

inline vec add(vec a, vec b) noexcept { return _mm512_add_ps(a, b); }
inline vec subtract(vec a, vec b) noexcept { return _mm512_sub_ps(a, b); }
inline vec multiply(vec a, vec b) noexcept { return _mm512_mul_ps(a, b); }
inline vec divide(vec a, vec b) noexcept { return _mm512_div_ps(a, b); }
inline vec multiply_add(vec a, vec b, vec c) noexcept { return _mm512_fmadd_ps(a, b, c); }
inline vec maximum(vec a, vec b) noexcept { return _mm512_maskz_max_ps(all, a, b); }
inline vec minimum(vec a, vec b) noexcept { return _mm512_maskz_min_ps(all, a, b); }
inline vec nearest(vec a) noexcept { return _mm512_maskz_cvtepi32_ps(all, _mm512_maskz_cvtps_epi32(all, a)); }

/// Only −127 itself gives 0. `nearest` turns NaN into a lower number, and the result must then stay NaN.
inline vec times_power_of_two(vec a, vec n) noexcept {
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(n, splat(-127), _CMP_NEQ_UQ), a, n);
}

inline vec select(std::uint64_t bits, vec a, vec b) noexcept {
  return _mm512_mask_mov_ps(b, static_cast<__mmask16>(bits), a);
}

inline std::uint64_t differing_lanes(vec a, vec b) noexcept { return _mm512_cmp_ps_mask(a, b, _CMP_NEQ_UQ); }

template <int Distance>
inline vec swap_lanes(vec a) noexcept {
  const __m512i lane = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  return _mm512_maskz_permutexvar_ps(all, _mm512_xor_si512(lane, _mm512_set1_epi32(Distance)), a);
}

inline vec add_pairs(vec a, vec b) noexcept {
  const __m512i even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
  return add(_mm512_permutex2var_ps(a, even, b),
             _mm512_permutex2var_ps(a, _mm512_xor_si512(even, _mm512_set1_epi32(1)), b));
}

#include "kvcache/cpu/detail/kernel/kernel.inl"

}  // namespace kvcache::detail::cpu::avx512

#if defined(__clang__)
#pragma clang attribute pop
#elif defined(__GNUC__)
#pragma GCC pop_options
#endif

#endif
