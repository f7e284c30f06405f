#pragma once

// The intrinsics of avx512.hpp and avx512_dots.hpp, a lane at a time, for a machine without them.
// Each `_mm512_name` is `soft::name`.

#include <immintrin.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <kvcache/core/float16.hpp>

namespace soft {

using floats = __m512;
using words = __m512i;
using ints [[gnu::vector_size(64)]] = std::int32_t;
using mask = std::uint16_t;

template <class Lane, class Source>
std::array<Lane, sizeof(Source) / sizeof(Lane)> lanes_of(const Source& source) {
  return std::bit_cast<std::array<Lane, sizeof(Source) / sizeof(Lane)>>(source);
}

template <class Vector, class Function>
Vector each(mask kept, Function lane) {
  Vector result{};
  for (std::size_t i = 0; i < 16; ++i) result[i] = (kept >> i & 1U) != 0 ? lane(i) : 0;
  return result;
}

inline ints as_ints(words a) { return reinterpret_cast<ints>(a); }
inline words as_words(ints a) { return reinterpret_cast<words>(a); }
inline floats castsi512_ps(words a) { return reinterpret_cast<floats>(a); }

inline floats set1_ps(float a) {
  return each<floats>(0xFFFF, [&](std::size_t) { return a; });
}
inline words set1_epi32(int a) { return as_words(ints{} + a); }
floats setr_ps(auto... values) { return floats{static_cast<float>(values)...}; }
words setr_epi32(auto... values) { return as_words(ints{values...}); }
inline floats loadu_ps(const float* from) {
  return each<floats>(0xFFFF, [&](std::size_t i) { return from[i]; });
}
inline void storeu_ps(float* to, floats a) { std::memcpy(to, &a, sizeof a); }
inline float cvtss_f32(floats a) { return a[0]; }

inline floats add_ps(floats a, floats b) { return a + b; }
inline floats sub_ps(floats a, floats b) { return a - b; }
inline floats mul_ps(floats a, floats b) { return a * b; }
inline floats div_ps(floats a, floats b) { return a / b; }
inline words xor_si512(words a, words b) { return a ^ b; }
inline floats fmadd_ps(floats a, floats b, floats c) {
  return each<floats>(0xFFFF, [&](std::size_t i) { return std::fma(a[i], b[i], c[i]); });
}
inline floats maskz_max_ps(mask k, floats a, floats b) {
  return each<floats>(k, [&](std::size_t i) { return a[i] > b[i] ? a[i] : b[i]; });
}
inline floats maskz_min_ps(mask k, floats a, floats b) {
  return each<floats>(k, [&](std::size_t i) { return a[i] < b[i] ? a[i] : b[i]; });
}
inline floats maskz_scalef_ps(mask k, floats a, floats n) {
  return each<floats>(k, [&](std::size_t i) { return a[i] * std::exp2(std::floor(n[i])); });
}
inline words maskz_slli_epi32(mask k, words a, int by) {
  return as_words(each<ints>(k, [&](std::size_t i) { return as_ints(a)[i] << by; }));
}
inline words maskz_srai_epi32(mask k, words a, int by) {
  return as_words(each<ints>(k, [&](std::size_t i) { return as_ints(a)[i] >> by; }));
}

inline floats maskz_cvtph_ps(mask k, __m256i a) {
  return each<floats>(k, [&](std::size_t i) { return static_cast<float>(lanes_of<kvcache::half>(a)[i]); });
}
inline floats maskz_cvtepi32_ps(mask k, words a) {
  return each<floats>(k, [&](std::size_t i) { return static_cast<float>(as_ints(a)[i]); });
}
inline words maskz_cvtps_epi32(mask k, floats a) {
  const auto whole = [](float x) { return std::abs(x) < 0x1p31F ? static_cast<int>(std::lrint(x)) : INT32_MIN; };
  return as_words(each<ints>(k, [&](std::size_t i) { return whole(a[i]); }));
}
inline words maskz_cvtepi8_epi32(mask k, __m128i a) {
  return as_words(each<ints>(k, [&](std::size_t i) { return lanes_of<std::int8_t>(a)[i]; }));
}
inline words maskz_cvtepu16_epi32(mask k, __m256i a) {
  return as_words(each<ints>(k, [&](std::size_t i) { return lanes_of<std::uint16_t>(a)[i]; }));
}

/// Only "not equal" is used.
inline mask cmp_ps_mask(floats a, floats b, int /*predicate*/) {
  unsigned bits = 0;
  for (unsigned i = 0; i < 16; ++i) bits |= (a[i] == b[i] ? 0U : 1U) << i;
  return static_cast<mask>(bits);
}
inline floats mask_mov_ps(floats b, mask k, floats a) {
  return each<floats>(0xFFFF, [&](std::size_t i) { return (k >> i & 1U) != 0 ? a[i] : b[i]; });
}
inline floats maskz_permutexvar_ps(mask k, words index, floats a) {
  return each<floats>(k, [&](std::size_t i) { return a[as_ints(index)[i] & 15]; });
}
inline floats permutex2var_ps(floats a, words index, floats b) {
  return each<floats>(0xFFFF,
                      [&](std::size_t i) { return ((as_ints(index)[i] & 16) != 0 ? b : a)[as_ints(index)[i] & 15]; });
}

inline words castps_si512(floats a) { return reinterpret_cast<words>(a); }
inline words loadu_si512(const void* from) {
  words a;
  std::memcpy(&a, from, sizeof a);
  return a;
}
inline words mask_broadcast_i32x4(words b, mask k, __m128i a) {
  return as_words(
      each<ints>(0xFFFF, [&](std::size_t i) { return (k >> i & 1U) != 0 ? lanes_of<int>(a)[i % 4] : as_ints(b)[i]; }));
}
inline words maskz_broadcast_i32x4(mask k, __m128i a) { return mask_broadcast_i32x4(words{}, k, a); }
inline words and_si512(words a, words b) { return a & b; }
inline words add_epi32(words a, words b) { return as_words(as_ints(a) + as_ints(b)); }
inline words maskz_max_epi32(mask k, words a, words b) {
  return as_words(each<ints>(k, [&](std::size_t i) { return std::max(as_ints(a)[i], as_ints(b)[i]); }));
}
/// Each bit of the result is the bit of `table` that those of a, b and c number.
inline words ternarylogic_epi32(words a, words b, words c, unsigned table) {
  words result{};
  for (unsigned bit = 0; bit < 8; ++bit) {
    if ((table >> bit & 1U) != 0)
      result |= ((bit & 4U) != 0 ? a : ~a) & ((bit & 2U) != 0 ? b : ~b) & ((bit & 1U) != 0 ? c : ~c);
  }
  return result;
}

template <class Result, class Lane, class From>
Result converted(const From& from) {
  std::array<Lane, sizeof(Result) / sizeof(Lane)> lanes{};
  for (std::size_t i = 0; i < lanes.size(); ++i) lanes[i] = static_cast<Lane>(from[i]);
  return std::bit_cast<Result>(lanes);
}
// These four are used with every lane kept.
inline words cvtepi8_epi16(__m256i a) { return converted<words, std::int16_t>(lanes_of<std::int8_t>(a)); }
inline __m256i maskz_cvtepi32_epi16(mask /*k*/, words a) { return converted<__m256i, std::int16_t>(as_ints(a)); }
inline __m128i maskz_cvtepi32_epi8(mask /*k*/, words a) { return converted<__m128i, std::int8_t>(as_ints(a)); }
inline __m256i maskz_cvtneps_pbh(mask /*k*/, floats a) { return converted<__m256i, kvcache::bfloat16>(a); }

/// Each lane gains the products of its elements, last first.
template <class Sum, class Left, class Right, class Vector, class Operand>
Vector dot(Vector sums, Operand a, Operand b) {
  const auto left = lanes_of<Left>(a);
  const auto right = lanes_of<Right>(b);
  for (std::size_t i = left.size(); i-- > 0;)
    sums[i * sizeof(Left) / 4] += static_cast<Sum>(left[i]) * static_cast<Sum>(right[i]);
  return sums;
}
inline words dpwssd_epi32(words sums, words a, words b) {
  return as_words(dot<int, std::int16_t, std::int16_t>(as_ints(sums), a, b));
}
inline words dpbusd_epi32(words sums, words a, words b) {
  return as_words(dot<int, std::uint8_t, std::int8_t>(as_ints(sums), a, b));
}
inline floats dpbf16_ps(floats sums, __m512bh a, __m512bh b) {
  return dot<float, kvcache::bfloat16, kvcache::bfloat16>(sums, a, b);
}

}  // namespace soft
