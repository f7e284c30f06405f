#pragma once

#include "kvcache/core/detail/compiler.hpp"

#ifdef KVCACHE_X86_64

#include "kvcache/cpu/detail/simd/avx2_dots.hpp"
#include "kvcache/cpu/detail/simd/avx512.hpp"
#include "kvcache/cpu/detail/simd/x86_intrinsics.hpp"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vnni,avx2,fma,f16c"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC push_options
#pragma GCC target("avx512f,avx512bw,avx512vnni,avx2,fma,f16c")
#endif

/// The operations are described in avx2_dots.hpp.
namespace kvcache::detail::cpu::avx512 {

using words = __m512i;

inline vec to_floats(words a) noexcept { return _mm512_maskz_cvtepi32_ps(all, a); }
inline vec magnitude(vec a) noexcept {
  return _mm512_castsi512_ps(_mm512_and_si512(_mm512_castps_si512(a), _mm512_set1_epi32(INT32_MAX)));
}
inline vec larger(vec a, vec b) noexcept {
  return _mm512_castsi512_ps(_mm512_maskz_max_epi32(all, _mm512_castps_si512(a), _mm512_castps_si512(b)));
}

#if defined(__GNUC__) || defined(__clang__)
using int_sums [[gnu::vector_size(64)]] = std::int32_t;
#else
using int_sums = words;
#endif

inline int_sums sums_in_register(words sums) noexcept {
  auto typed = __builtin_bit_cast(int_sums, sums);
  KVCACHE_GNU_ONLY(asm volatile("" : "+v"(typed)));
  return typed;
}

/// What the VNNI and BF16 codecs share. Their instructions add straight to 32-bit sums, so they need no partial sum.
struct wide_sums {
  using operand = words;

  static constexpr int max_sums(bool /*are_unpacked*/) noexcept { return 24; }
  static words load_factor(const std::byte* factors, int step) noexcept {
    return _mm512_set1_epi32(avx2::word_at(factors, step));
  }
  static auto open(auto total) noexcept { return total; }
  static auto close(auto /*total*/, auto last) noexcept { return last; }
};

namespace vnni {

template <class Code>
struct codec;

template <>
struct codec<std::int8_t> : wide_sums {
  using part = int_sums;
  using sum = int_sums;

  static constexpr int step_rows = 2;
  static constexpr float largest_factor = avx2::codec<std::int8_t>::largest_factor;
  static constexpr float code_offset = 0;

  static operand load_codes(const std::int8_t* codes, std::int64_t /*row_stride*/, int /*half*/) noexcept {
    return _mm512_cvtepi8_epi16(load_32(codes));
  }
  static void store_factors(std::byte* to, const subtile& factors, words& /*total*/) noexcept {
    _mm256_store_si256(reinterpret_cast<__m256i*>(to),
                       _mm512_maskz_cvtepi32_epi16(all, _mm512_maskz_cvtps_epi32(all, factors.part[0])));
  }
  static part dot(part before, operand codes, words factor) noexcept {
    return sums_in_register(_mm512_dpwssd_epi32(__builtin_bit_cast(words, before), codes, factor));
  }
  static vec value_of(sum total) noexcept { return to_floats(__builtin_bit_cast(words, total)); }
};

template <>
struct codec<nibble_pair> : wide_sums {
  using part = int_sums;
  using sum = int_sums;

  static constexpr int step_rows = 4;
  static constexpr float largest_factor = 127;
  static constexpr float code_offset = 8;

  static operand load_codes(const nibble_pair* codes, std::int64_t /*row_stride*/, int half) noexcept {
    const words bytes = _mm512_loadu_si512(codes);
    const words low = half == 0 ? bytes : _mm512_maskz_srai_epi32(all, bytes, 4);
    constexpr int and_then_xor = 0x6A;
    return _mm512_ternarylogic_epi32(low, _mm512_set1_epi32(0x0F0F'0F0F), _mm512_set1_epi32(0x0808'0808), and_then_xor);
  }
  static void store_factors(std::byte* to, const subtile& factors, words& total) noexcept {
    const words whole = _mm512_maskz_cvtps_epi32(all, factors.part[0]);
    total = _mm512_add_epi32(total, whole);
    _mm_store_si128(reinterpret_cast<__m128i*>(to), _mm512_maskz_cvtepi32_epi8(all, whole));
  }
  static part dot(part before, operand codes, words factor) noexcept {
    return sums_in_register(_mm512_dpbusd_epi32(__builtin_bit_cast(words, before), codes, factor));
  }
  static vec value_of(sum total) noexcept { return to_floats(__builtin_bit_cast(words, total)); }
};

/// As `float_centroid_product`, with each query rounded to 8 bits, as the centroids are. A vector has 16 channels of
/// each of four runs, which leaves few lanes to add.
struct byte_centroid_product {
  static constexpr int runs = 4;

  static void prepare(scoring_query& query, float* channels, int width) noexcept {
    query.scale = largest_magnitude(channels, width) / 127;
    words total{};
    for (int i = 0; i < width; i += lanes) {
      const subtile scaled{{avx512::multiply(load(channels + i), splat(1 / query.scale))}};
      codec<nibble_pair>::store_factors(reinterpret_cast<std::byte*>(channels) + i, scaled, total);
    }
    query.bias = -128 * query.scale * first_lane(sum_of_lanes(to_floats(total)));
  }

  [[KVCACHE_ALWAYS_INLINE]] static void multiply(const std::int8_t* const* codes, std::int64_t width,
                                                 const float* const* queries, vec* parts) noexcept {
    int_sums sums[2 * scoring_rows]{};
    for (std::int64_t channel = 0; channel < width; channel += subtile_tokens) {
      const words centroids[2]{load_unsigned(codes, channel), load_unsigned(codes, width + channel)};
#pragma GCC unroll 8
      for (int i = 0; i < 2 * scoring_rows; ++i) {
        const words query = _mm512_maskz_broadcast_i32x4(all, avx2::load_16(moved(queries[i / 2], channel)));
        sums[i] = codec<nibble_pair>::dot(sums[i], centroids[i % 2], query);
      }
    }
#pragma GCC unroll 8
    for (std::int64_t i = 0; i < std::int64_t{2} * scoring_rows; ++i)
      parts[i * (lanes / runs)] = codec<nibble_pair>::value_of(sums[i]);
  }

 private:
  /// The instruction takes unsigned codes, so this adds 128 to each.
  [[KVCACHE_ALWAYS_INLINE]] static words load_unsigned(const std::int8_t* const* codes, std::int64_t first) noexcept {
    words joined = _mm512_maskz_broadcast_i32x4(all, avx2::load_16(codes[0] + first));
    joined = _mm512_mask_broadcast_i32x4(joined, 0x00F0, avx2::load_16(codes[1] + first));
    joined = _mm512_mask_broadcast_i32x4(joined, 0x0F00, avx2::load_16(codes[2] + first));
    joined = _mm512_mask_broadcast_i32x4(joined, 0xF000, avx2::load_16(codes[3] + first));
    return _mm512_xor_si512(joined, _mm512_set1_epi32(-0x7F7F'7F80));
  }
};

#include "kvcache/cpu/detail/kernel/centroid_scorer.inl"
#include "kvcache/cpu/detail/kernel/dots.inl"

}  // namespace vnni
}  // namespace kvcache::detail::cpu::avx512

#if defined(__clang__)
#pragma clang attribute pop
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vnni,avx512bf16,avx2,fma,f16c"))), \
                             apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx512f,avx512bw,avx512vnni,avx512bf16,avx2,fma,f16c")
#endif

namespace kvcache::detail::cpu::avx512::bfloats {

template <class Code>
struct codec;

/// Subnormal codes count as 0.
template <>
struct codec<bfloat16> : wide_sums {
  using part = vec;
  using sum = vec;

  static constexpr int step_rows = 2;

  static operand load_codes(const bfloat16* codes, std::int64_t /*row_stride*/, int /*half*/) noexcept {
    return _mm512_loadu_si512(codes);
  }
  static void store_factors(std::byte* to, const subtile& factors, words& /*total*/) noexcept {
    _mm256_store_si256(reinterpret_cast<__m256i*>(to),
                       __builtin_bit_cast(__m256i, _mm512_maskz_cvtneps_pbh(all, factors.part[0])));
  }
  static part dot(part before, operand codes, words factor) noexcept {
    return in_register(
        _mm512_dpbf16_ps(before, __builtin_bit_cast(__m512bh, codes), __builtin_bit_cast(__m512bh, factor)));
  }
  static vec value_of(sum total) noexcept { return total; }
};

#include "kvcache/cpu/detail/kernel/dots.inl"  // NOLINT(readability-duplicate-include): for other instructions

}  // namespace kvcache::detail::cpu::avx512::bfloats

#if defined(__clang__)
#pragma clang attribute pop
#elif defined(__GNUC__)
#pragma GCC pop_options
#endif

#endif
