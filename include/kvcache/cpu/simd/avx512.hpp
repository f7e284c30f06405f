#pragma once

#if defined(__x86_64__) && defined(__GNUC__)

#include <immintrin.h>

#include "kvcache/cpu/kernel/prelude.hpp"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx2,fma,f16c")
#endif

/// The operations are described in portable.hpp.
namespace kvcache::detail::cpu::avx512 {

inline constexpr int lanes = 16;
inline constexpr int accumulators = 16;

using vec = __m512;

// The masked intrinsics compile to the same instructions as the plain ones, whose definitions make
// g++ 12 warn of uninitialised values.
inline constexpr __mmask16 all = 0xFFFF;

inline vec splat(float value) noexcept { return _mm512_set1_ps(value); }
inline vec load(const float* codes) noexcept { return _mm512_loadu_ps(codes); }
inline vec load(const half* codes) noexcept {
  return _mm512_maskz_cvtph_ps(all, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes)));
}
inline vec load(const bfloat16* codes) noexcept {
  const __m512i words = _mm512_maskz_cvtepu16_epi32(all, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes)));
  return _mm512_castsi512_ps(_mm512_maskz_slli_epi32(all, words, 16));
}
inline __m128i load_bytes(const void* codes) noexcept { return _mm_loadu_si128(static_cast<const __m128i*>(codes)); }
inline __m512i widened(const void* codes) noexcept { return _mm512_maskz_cvtepi8_epi32(all, load_bytes(codes)); }
inline vec load(const std::int8_t* codes) noexcept { return _mm512_maskz_cvtepi32_ps(all, widened(codes)); }
inline vec load(const nibble<0>* codes) noexcept {
  return _mm512_maskz_permutexvar_ps(all, widened(codes),
                                     _mm512_setr_ps(0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1));
}
inline vec load(const nibble<1>* codes) noexcept {
  return _mm512_maskz_cvtepi32_ps(all, _mm512_maskz_srai_epi32(all, widened(codes), 4));
}
inline vec load(const short_half* codes) noexcept {
  return _mm512_maskz_cvtph_ps(all, _mm256_slli_epi16(_mm256_cvtepu8_epi16(load_bytes(codes)), 7));
}
inline vec load(const short_scale* codes) noexcept {
  return _mm512_mul_ps(load(&codes->units), splat(short_scale::unit));
}
inline vec load(const float8_e5m2* codes) noexcept {
  return _mm512_maskz_cvtph_ps(all, _mm256_slli_epi16(_mm256_cvtepu8_epi16(load_bytes(codes)), 8));
}
/// As in avx2.hpp.
inline vec load(const float8_e4m3* codes) noexcept {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_bytes(codes)), 7);
  const __m256i flip = _mm256_and_si256(_mm256_add_epi16(shifted, _mm256_set1_epi16(0x80)), _mm256_set1_epi16(0x4000));
  return _mm512_mul_ps(_mm512_maskz_cvtph_ps(all, _mm256_xor_si256(shifted, flip)), splat(256));
}
template <class Code>
inline vec load(const Code* codes) noexcept {
  return load(decode<lanes>(codes).data());
}
inline void store(float* to, vec a) noexcept { _mm512_storeu_ps(to, a); }
inline float first_lane(vec a) noexcept { return _mm512_cvtss_f32(a); }

inline vec add(vec a, vec b) noexcept { return _mm512_add_ps(a, b); }
inline vec subtract(vec a, vec b) noexcept { return _mm512_sub_ps(a, b); }
inline vec multiply(vec a, vec b) noexcept { return _mm512_mul_ps(a, b); }
inline vec divide(vec a, vec b) noexcept { return _mm512_div_ps(a, b); }
inline vec multiply_add(vec a, vec b, vec c) noexcept { return _mm512_fmadd_ps(a, b, c); }
inline vec maximum(vec a, vec b) noexcept { return _mm512_maskz_max_ps(all, a, b); }
inline vec minimum(vec a, vec b) noexcept { return _mm512_maskz_min_ps(all, a, b); }
inline vec nearest(vec a) noexcept { return _mm512_maskz_cvtepi32_ps(all, _mm512_maskz_cvtps_epi32(all, a)); }

inline vec times_power_of_two(vec a, vec n) noexcept {
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(n, splat(-127), _CMP_NLE_UQ), a, n);
}

inline vec select(std::uint64_t bits, vec a, vec b) noexcept {
  return _mm512_mask_mov_ps(b, static_cast<__mmask16>(bits), a);
}

template <int Distance>
inline vec swap_lanes(vec a) noexcept {
  const __m512i lane = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  return _mm512_maskz_permutexvar_ps(all, _mm512_xor_si512(lane, _mm512_set1_epi32(Distance)), a);
}

/// Four perfect shuffles.
inline void transpose(vec (&rows)[lanes]) noexcept {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    vec mixed[lanes];
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i)
      mixed[i] = _mm512_permutex2var_ps(rows[i / 2], i % 2 == 0 ? low : high, rows[i / 2 + 8]);
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) rows[i] = mixed[i];
  }
}

#include "kvcache/cpu/kernel/kernel.inl"

}  // namespace kvcache::detail::cpu::avx512

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

#endif
