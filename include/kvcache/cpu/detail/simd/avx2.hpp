#pragma once

#include "kvcache/core/detail/compiler.hpp"

#ifdef KVCACHE_X86_64

#include "kvcache/cpu/detail/kernel/prelude.hpp"
#include "kvcache/cpu/detail/simd/x86_intrinsics.hpp"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

/// The operations are described in portable.hpp.
namespace kvcache::detail::cpu::avx2 {

inline constexpr int lanes = 8;
inline constexpr int accumulators = 12;
inline constexpr int max_rows = 6;
inline constexpr bool reads_in_place = true;
inline constexpr int square_bytes = 32;
inline constexpr int subtile_vectors = subtile_tokens / lanes;

using vec = __m256;

struct subtile {
  vec part[subtile_vectors];
};

template <class Code>
inline constexpr float code_scale = 1;
template <int Field>
inline constexpr float code_scale<nibble<Field>> = 0x1p-28F;
template <>
inline constexpr float code_scale<float8_e4m3> = 256;
template <>
inline constexpr float code_scale<finite_e4m3> = 256;
template <>
inline constexpr float code_scale<short_scale> = short_scale::unit;
template <class Code>
inline constexpr bool loads_by_halves = one_of<Code, float8_e5m2, float8_e4m3, finite_e4m3>;

inline vec splat(float value) noexcept { return _mm256_set1_ps(value); }
inline vec load(const float* from) noexcept { return _mm256_loadu_ps(from); }

inline __m128i load_8(const void* bytes) noexcept { return _mm_loadl_epi64(static_cast<const __m128i*>(bytes)); }
inline __m128i load_16(const void* bytes) noexcept { return _mm_loadu_si128(static_cast<const __m128i*>(bytes)); }

/// Loads 16 bytes, and puts eight of their `Size`-byte elements, from number `First` on, in the top bits of the lanes.
/// That takes one shuffle, where widening and shifting would take two instructions.
template <int Size, int First = 0>
inline __m256i at_top(const void* bytes) noexcept {
  constexpr int first = Size == 1 ? First << 24 | 0x80'8080 : 0x0100'8080;
  constexpr int step = Size == 1 ? 0x0100'0000 : 0x0202'0000;
  return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16(bytes)),
                             _mm256_setr_epi32(first, first + step, first + 2 * step, first + 3 * step,
                                               first + 4 * step, first + 5 * step, first + 6 * step, first + 7 * step));
}
inline subtile from_halves(__m128i low, __m128i high) noexcept {
  return {{_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)}};
}
/// Converts through memory, from which halves convert twice as fast as from a register.
inline subtile from_halves(__m256i all) noexcept {
  alignas(32) __m128i parts[2];
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(parts), all);
  KVCACHE_GNU_ONLY(asm("" : "+m"(parts)));
  return from_halves(parts[0], parts[1]);
}
inline subtile from_integers(__m256i low, __m256i high) noexcept {
  return {{_mm256_cvtepi32_ps(low), _mm256_cvtepi32_ps(high)}};
}

inline subtile load_subtile(const float* codes) noexcept { return {{load(codes), load(codes + lanes)}}; }
/// Optional: part of a subtile, for a product that is short of registers.
inline vec load_vector(const half* codes) noexcept { return _mm256_cvtph_ps(load_16(codes)); }
inline subtile load_subtile(const half* codes) noexcept { return {{load_vector(codes), load_vector(codes + lanes)}}; }
inline subtile load_subtile(const bfloat16* codes) noexcept {
  return {{_mm256_castsi256_ps(at_top<2>(codes)), _mm256_castsi256_ps(at_top<2>(codes + lanes))}};
}
inline subtile load_subtile(const std::int8_t* codes) noexcept {
  return from_integers(_mm256_cvtepi8_epi32(load_8(codes)), _mm256_cvtepi8_epi32(load_8(codes + lanes)));
}
inline subtile load_subtile(const nibble<0>* codes) noexcept {
  return from_integers(_mm256_slli_epi32(at_top<1>(codes), 4), _mm256_slli_epi32(at_top<1, lanes>(codes), 4));
}
inline subtile load_subtile(const nibble<1>* codes) noexcept {
  const __m256i mask = _mm256_set1_epi32(-0x1000'0000);
  return from_integers(_mm256_and_si256(at_top<1>(codes), mask), _mm256_and_si256(at_top<1, lanes>(codes), mask));
}
inline subtile load_subtile(const short_half* codes) noexcept {
  return from_halves(_mm256_slli_epi16(_mm256_cvtepu8_epi16(load_16(codes)), 7));
}
inline subtile load_subtile(const short_scale* codes) noexcept { return load_subtile(&codes->units); }
inline __m256i as_halves(const float8_e5m2* codes) noexcept {
  const __m256i into_high_bytes =
      _mm256_setr_epi64x(0x0380'0280'0180'0080, 0x0780'0680'0580'0480, 0x0B80'0A80'0980'0880, 0x0F80'0E80'0D80'0C80);
  return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16(codes)), into_high_bytes);
}
inline subtile load_subtile(const float8_e5m2* codes) noexcept { return from_halves(as_halves(codes)); }
/// Shifting e4m3 codes left by 7 gives halves that are 256 times too small, with a copy of the sign in the exponent's
/// top bit. That bit must be set only for NaN, whose seven one bits carry into it when 0x80 is added.
inline __m256i as_halves(const float8_e4m3* codes) noexcept {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_16(codes)), 7);
  const __m256i flip = _mm256_and_si256(_mm256_add_epi16(shifted, _mm256_set1_epi16(0x80)), _mm256_set1_epi16(0x4000));
  return _mm256_xor_si256(shifted, flip);
}
inline subtile load_subtile(const float8_e4m3* codes) noexcept { return from_halves(as_halves(codes)); }
inline __m256i as_halves(const finite_e4m3* codes) noexcept {
  return _mm256_and_si256(_mm256_slli_epi16(_mm256_cvtepi8_epi16(load_16(codes)), 7), _mm256_set1_epi16(~0x4000));
}
inline subtile load_subtile(const finite_e4m3* codes) noexcept { return from_halves(as_halves(codes)); }
template <class Code>
inline subtile load_subtile(const Code* codes) noexcept {
  return load_subtile(decode(codes).data());
}

template <class Code>
inline void store_halves(half* to, const Code* codes) noexcept {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), as_halves(codes));
}

inline void store(float* to, vec a) noexcept { _mm256_storeu_ps(to, a); }
inline void copy_line(const void* from, void* to) noexcept {
  const auto* const in = static_cast<const __m256i*>(from);
  _mm256_storeu_si256(static_cast<__m256i*>(to), _mm256_loadu_si256(in));
  _mm256_storeu_si256(static_cast<__m256i*>(to) + 1, _mm256_loadu_si256(in + 1));
}
inline float first_lane(vec a) noexcept { return _mm256_cvtss_f32(a); }

inline vec in_register(vec a) noexcept {
  KVCACHE_GNU_ONLY(asm volatile("" : "+x"(a)));
  return a;
}

inline vec add(vec a, vec b) noexcept { return _mm256_add_ps(a, b); }
inline vec subtract(vec a, vec b) noexcept { return _mm256_sub_ps(a, b); }
inline vec multiply(vec a, vec b) noexcept { return _mm256_mul_ps(a, b); }
inline vec divide(vec a, vec b) noexcept { return _mm256_div_ps(a, b); }
inline vec multiply_add(vec a, vec b, vec c) noexcept { return _mm256_fmadd_ps(a, b, c); }
inline vec maximum(vec a, vec b) noexcept { return _mm256_max_ps(a, b); }
inline vec minimum(vec a, vec b) noexcept { return _mm256_min_ps(a, b); }
inline vec nearest(vec a) noexcept { return _mm256_round_ps(a, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }

inline vec times_power_of_two(vec a, vec n) noexcept {
  // Adding 2^23 leaves a whole number in the lowest bits.
  const __m256i exponents = _mm256_castps_si256(add(n, splat(0x1p23F + 127)));
  return multiply(a, _mm256_castsi256_ps(_mm256_slli_epi32(exponents, 23)));
}

inline vec select(std::uint64_t bits, vec a, vec b) noexcept {
  const __m256i into_sign = _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24);
  return _mm256_blendv_ps(b, a,
                          _mm256_castsi256_ps(_mm256_sllv_epi32(_mm256_set1_epi32(static_cast<int>(bits)), into_sign)));
}

inline std::uint64_t differing_lanes(vec a, vec b) noexcept {
  return static_cast<unsigned>(_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NEQ_UQ)));
}

template <int Distance>
inline vec swap_lanes(vec a) noexcept {
  if constexpr (Distance == 4) return _mm256_permute2f128_ps(a, a, 1);
  return _mm256_permute_ps(a, Distance == 2 ? 0x4E : 0xB1);
}

inline vec add_pairs(vec a, vec b) noexcept {
  const vec sums = add(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xDD));
  return _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(sums), 0xD8));
}

template <std::size_t Size>
inline __m256i interleave(__m256i a, __m256i b, bool is_high) noexcept {
  if constexpr (Size == 1) return is_high ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b);
  if constexpr (Size == 2) return is_high ? _mm256_unpackhi_epi16(a, b) : _mm256_unpacklo_epi16(a, b);
  return is_high ? _mm256_unpackhi_epi32(a, b) : _mm256_unpacklo_epi32(a, b);
}

inline __m256i load_pair(const void* low, const void* high) noexcept {
  return _mm256_inserti128_si256(_mm256_castsi128_si256(load_16(low)), load_16(high), 1);
}

/// Transposes two squares side by side, by perfect shuffles.
template <int Side>
[[KVCACHE_ALWAYS_INLINE]] inline void shuffle_squares(__m256i* square) noexcept {
#pragma GCC unroll 4
  for (int round = 1; round < Side; round *= 2) {
    __m256i mixed[std::size_t{Side}];
#pragma GCC unroll 16
    for (int i = 0; i < Side; ++i) mixed[i] = interleave<16 / Side>(square[i / 2], square[(i + Side) / 2], i % 2 != 0);
#pragma GCC unroll 16
    for (int i = 0; i < Side; ++i) square[i] = mixed[i];
  }
}

/// to[pack × stride + token] = rows[token][first_pack + pack]
template <class Code>
[[KVCACHE_ALWAYS_INLINE]] inline void transpose_square(const Code* const* rows, int first_pack, Code* to,
                                                       std::int64_t stride) noexcept {
  constexpr int side = 16 / sizeof(Code);
  __m256i square[std::size_t{side}];
#pragma GCC unroll 16
  for (int i = 0; i < side; ++i) square[i] = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(rows[i] + first_pack));
  shuffle_squares<side>(square);
#pragma GCC unroll 16
  for (int i = 0; i < side; ++i) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i * stride), _mm256_castsi256_si128(square[i]));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + (i + side) * stride), _mm256_extracti128_si256(square[i], 1));
  }
}

/// Transposes 16 rows of 16-bit codes to [pack][token]. Each vector holds two squares of different tokens, so this
/// takes half the stores of `transpose_square`.
template <class Code>
[[KVCACHE_NOINLINE]] void transpose_subtile(const Code* rows, std::int64_t stride, int packs, Code* to) noexcept {
  constexpr int side = 8;
  const Code* lower = rows + side * stride;
  for (int pack = 0; pack < packs; pack += side, rows += side, lower += side) {
    __m256i square[side];
#pragma GCC unroll 8
    for (int i = 0; i < side; ++i) square[i] = load_pair(rows + i * stride, lower + i * stride);
    shuffle_squares<side>(square);
#pragma GCC unroll 8
    for (int i = 0; i < side; ++i, to += subtile_tokens) _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), square[i]);
  }
}

// `transpose_rows` and `zip_rows` take rows at any addresses, and flip the bits of `Flip` in every byte.

template <std::uint8_t Flip>
inline __m256i flipped(__m256i bytes) noexcept {
  return Flip == 0 ? bytes : _mm256_xor_si256(bytes, _mm256_set1_epi8(static_cast<char>(Flip)));
}

/// Takes 16 bytes at `offset` from each of `square_bytes` ÷ `Size` rows, as elements of that size, and stores them as
/// [element][row], with `stride` from one element to the next.
template <int Size, std::uint8_t Flip, class Code>
[[KVCACHE_ALWAYS_INLINE]] inline void transpose_rows(const Code* const* rows, std::int64_t offset, Code* to,
                                                     std::int64_t stride) noexcept {
  constexpr int side = 16 / Size;
  __m256i square[std::size_t{side}];
#pragma GCC unroll 8
  for (int i = 0; i < side; ++i) square[i] = flipped<Flip>(load_pair(rows[i] + offset, rows[side + i] + offset));
  shuffle_squares<side>(square);
#pragma GCC unroll 8
  for (int i = 0; i < side; ++i) _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + i * stride), square[i]);
}

/// Takes 64 ÷ `Rows` bytes at `offset` from each of 2 or 4 rows, and stores them as [element][row]. With 2 rows, an
/// element's `Size` may be 2 bytes.
template <int Rows, std::uint8_t Flip, std::size_t Size = 1>
[[KVCACHE_ALWAYS_INLINE]] inline void zip_rows(const std::byte* const* rows, std::int64_t offset,
                                               std::byte* to) noexcept {
  __m256i zipped[2];
  if constexpr (Rows == 2) {
    const __m256i a =
        _mm256_permute4x64_epi64(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(rows[0] + offset)), 0xD8);
    const __m256i b =
        _mm256_permute4x64_epi64(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(rows[1] + offset)), 0xD8);
    zipped[0] = interleave<Size>(a, b, false);
    zipped[1] = interleave<Size>(a, b, true);
  } else {
    // The halves of a vector take alternate words of a row.
    const __m256i order = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
    const __m256i a = _mm256_permutevar8x32_epi32(load_pair(rows[0] + offset, rows[2] + offset), order);
    const __m256i b = _mm256_permutevar8x32_epi32(load_pair(rows[1] + offset, rows[3] + offset), order);
    const __m256i front = _mm256_unpacklo_epi8(a, b);
    const __m256i back = _mm256_unpackhi_epi8(a, b);
    zipped[0] = _mm256_unpacklo_epi16(front, back);
    zipped[1] = _mm256_unpackhi_epi16(front, back);
  }
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), flipped<Flip>(zipped[0]));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to) + 1, flipped<Flip>(zipped[1]));
}

// For write.inl. Each rounds a vector of finite values to its code, as the code's own constructor does.

inline __m128i narrowed(__m256i words) noexcept {
  return _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}
inline void store_bytes(void* to, __m256i words) noexcept {
  const __m128i shorts = narrowed(words);
  _mm_storel_epi64(static_cast<__m128i*>(to), _mm_packs_epi16(shorts, shorts));
}
/// Drops the low `Shift` bits, rounding to nearest with ties to even.
template <int Shift>
inline __m256i round_off(__m256i words) noexcept {
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(words, Shift), _mm256_set1_epi32(1));
  return _mm256_srai_epi32(_mm256_add_epi32(_mm256_add_epi32(words, _mm256_set1_epi32((1 << (Shift - 1)) - 1)), odd),
                           Shift);
}

inline void store_codes(float* to, vec a) noexcept { store(to, a); }
inline void store_codes(half* to, vec a) noexcept {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}
inline void store_codes(bfloat16* to, vec a) noexcept {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), narrowed(round_off<16>(_mm256_castps_si256(a))));
}
inline void store_codes(std::int8_t* to, vec a) noexcept { store_bytes(to, _mm256_cvtps_epi32(a)); }
template <unsigned MantissaBits>
inline void store_codes(float8<MantissaBits>* to, vec a) noexcept {
  using code = float8<MantissaBits>;
  const vec magnitude = minimum(_mm256_andnot_ps(splat(-0.0F), a), splat(code::largest));
  const __m256i subnormal =
      _mm256_cvtps_epi32(multiply(magnitude, splat((1U << MantissaBits) / code::smallest_normal)));
  const __m256i normal = round_off<23 - MantissaBits>(
      _mm256_sub_epi32(_mm256_castps_si256(magnitude), _mm256_set1_epi32(code::exponent_gap)));
  const __m256i is_small = _mm256_castps_si256(_mm256_cmp_ps(magnitude, splat(code::smallest_normal), _CMP_LT_OQ));
  const __m256i sign = _mm256_slli_epi32(_mm256_srai_epi32(_mm256_castps_si256(a), 31), 7);
  store_bytes(to, _mm256_or_si256(_mm256_blendv_epi8(normal, subnormal, is_small), sign));
}
inline void store_nibbles(std::int8_t* to, vec low, vec high) noexcept {
  store_bytes(to, _mm256_or_si256(_mm256_and_si256(_mm256_cvtps_epi32(low), _mm256_set1_epi32(0xF)),
                                  _mm256_slli_epi32(_mm256_cvtps_epi32(high), 4)));
}

#include "kvcache/cpu/detail/kernel/kernel.inl"
#include "kvcache/cpu/detail/kernel/write.inl"

}  // namespace kvcache::detail::cpu::avx2

#if defined(__clang__)
#pragma clang attribute pop
#elif defined(__GNUC__)
#pragma GCC pop_options
#endif

#endif
