#pragma once

#if defined(__x86_64__) && defined(__GNUC__)

#include <immintrin.h>

#include "kvcache/cpu/kernel/prelude.hpp"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

/// The operations are described in portable.hpp.
namespace kvcache::detail::cpu::avx2 {

inline constexpr int lanes = 8;
inline constexpr int accumulators = 8;

using vec = __m256;

inline vec splat(float value) noexcept { return _mm256_set1_ps(value); }
inline vec load(const float* codes) noexcept { return _mm256_loadu_ps(codes); }
inline vec load(const half* codes) noexcept {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes)));
}
inline vec load(const bfloat16* codes) noexcept {
  return _mm256_castsi256_ps(
      _mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes))), 16));
}
inline __m128i load_bytes(const void* codes) noexcept { return _mm_loadl_epi64(static_cast<const __m128i*>(codes)); }
inline vec load(const std::int8_t* codes) noexcept {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load_bytes(codes)));
}
inline vec load(const nibble<0>* codes) noexcept {
  return _mm256_cvtepi32_ps(_mm256_srai_epi32(_mm256_slli_epi32(_mm256_cvtepi8_epi32(load_bytes(codes)), 28), 28));
}
inline vec load(const nibble<1>* codes) noexcept {
  return _mm256_cvtepi32_ps(_mm256_srai_epi32(_mm256_cvtepi8_epi32(load_bytes(codes)), 4));
}
inline vec load(const short_half* codes) noexcept {
  return _mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepu8_epi16(load_bytes(codes)), 7));
}
inline vec load(const short_scale* codes) noexcept {
  return _mm256_mul_ps(load(&codes->units), splat(short_scale::unit));
}
inline vec load(const float8_e5m2* codes) noexcept {
  return _mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepu8_epi16(load_bytes(codes)), 8));
}
/// Shifted, these are halves 256 times too small, with the sign's copy in the top bit of the exponent. That
/// bit must be set for NaN alone, whose seven ones carry into it.
inline vec load(const float8_e4m3* codes) noexcept {
  const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(load_bytes(codes)), 7);
  const __m128i flip = _mm_and_si128(_mm_add_epi16(shifted, _mm_set1_epi16(0x80)), _mm_set1_epi16(0x4000));
  return _mm256_mul_ps(_mm256_cvtph_ps(_mm_xor_si128(shifted, flip)), splat(256));
}
template <class Code>
inline vec load(const Code* codes) noexcept {
  return load(decode<lanes>(codes).data());
}
inline void store(float* to, vec a) noexcept { _mm256_storeu_ps(to, a); }
inline float first_lane(vec a) noexcept { return _mm256_cvtss_f32(a); }

inline vec add(vec a, vec b) noexcept { return _mm256_add_ps(a, b); }
inline vec subtract(vec a, vec b) noexcept { return _mm256_sub_ps(a, b); }
inline vec multiply(vec a, vec b) noexcept { return _mm256_mul_ps(a, b); }
inline vec divide(vec a, vec b) noexcept { return _mm256_div_ps(a, b); }
inline vec multiply_add(vec a, vec b, vec c) noexcept { return _mm256_fmadd_ps(a, b, c); }
inline vec maximum(vec a, vec b) noexcept { return _mm256_max_ps(a, b); }
inline vec minimum(vec a, vec b) noexcept { return _mm256_min_ps(a, b); }
inline vec nearest(vec a) noexcept { return _mm256_round_ps(a, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }

inline vec times_power_of_two(vec a, vec n) noexcept {
  const __m256i exponents = _mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127));
  return multiply(a, _mm256_castsi256_ps(_mm256_slli_epi32(exponents, 23)));
}

inline vec select(std::uint64_t bits, vec a, vec b) noexcept {
  const __m256i into_sign = _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24);
  return _mm256_blendv_ps(b, a,
                          _mm256_castsi256_ps(_mm256_sllv_epi32(_mm256_set1_epi32(static_cast<int>(bits)), into_sign)));
}

template <int Distance>
inline vec swap_lanes(vec a) noexcept {
  if constexpr (Distance == 4) return _mm256_permute2f128_ps(a, a, 1);
  return _mm256_permute_ps(a, Distance == 2 ? 0x4E : 0xB1);
}

inline void transpose(vec (&rows)[lanes]) noexcept {
  vec quads[lanes];
#pragma GCC unroll 2
  for (int i = 0; i < lanes; i += 4) {
    const vec low_front = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    const vec high_front = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    const vec low_back = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]);
    const vec high_back = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
    quads[i] = _mm256_shuffle_ps(low_front, low_back, 0x44);
    quads[i + 1] = _mm256_shuffle_ps(low_front, low_back, 0xEE);
    quads[i + 2] = _mm256_shuffle_ps(high_front, high_back, 0x44);
    quads[i + 3] = _mm256_shuffle_ps(high_front, high_back, 0xEE);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

#include "kvcache/cpu/kernel/kernel.inl"

}  // namespace kvcache::detail::cpu::avx2

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

#endif
