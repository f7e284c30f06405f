#pragma once

#include "kvcache/core/detail/compiler.hpp"

#ifdef KVCACHE_X86_64

#include "kvcache/cpu/detail/simd/avx2.hpp"
#include "kvcache/cpu/detail/simd/x86_intrinsics.hpp"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

/// The operations that dots.inl is written in. Each instruction set supplies the same names; the comments here hold
/// for all of them.
namespace kvcache::detail::cpu::avx2 {

/// A 32-bit word for each lane.
using words = __m256i;

inline vec to_floats(words a) noexcept { return _mm256_cvtepi32_ps(a); }
inline vec magnitude(vec a) noexcept { return _mm256_andnot_ps(splat(-0.0F), a); }
/// The larger of two magnitudes, where NaN counts as the largest.
inline vec larger(vec a, vec b) noexcept {
  return _mm256_castsi256_ps(_mm256_max_epi32(_mm256_castps_si256(a), _mm256_castps_si256(b)));
}

// Sums have a vector type that matches their lanes. If they were `words`, g++ would copy each to another register after
// every addition.
#if defined(__GNUC__) || defined(__clang__)
using int_sums [[gnu::vector_size(32)]] = std::uint32_t;
using short_sums [[gnu::vector_size(32)]] = std::uint16_t;
#else
struct int_sums {
  words lanes;
};
struct short_sums {
  words lanes;
};
#endif

/// Adds `more` to the sums, and keeps the result in a register as `in_register` does.
inline int_sums added(int_sums before, words more) noexcept {
  before = __builtin_bit_cast(int_sums, _mm256_add_epi32(__builtin_bit_cast(words, before), more));
  KVCACHE_GNU_ONLY(asm volatile("" : "+x"(before)));
  return before;
}
inline short_sums added(short_sums before, words more) noexcept {
  before = __builtin_bit_cast(short_sums, _mm256_add_epi16(__builtin_bit_cast(words, before), more));
  KVCACHE_GNU_ONLY(asm volatile("" : "+x"(before)));
  return before;
}

inline words load_32(const void* bytes) noexcept { return _mm256_loadu_si256(static_cast<const words*>(bytes)); }
inline int word_at(const std::byte* bytes, std::int64_t index) noexcept {
  int word = 0;
  std::memcpy(&word, bytes + 4 * index, sizeof word);
  return word;
}

/// How one kind of code is multiplied.
template <class Code>
struct codec;

/// Bytes are widened to 16 bits, and multiplied by 16-bit factors. 8-bit factors would add more error than the format
/// has.
template <>
struct codec<std::int8_t> {
  using operand = words;
  using part = int_sums;
  using sum = int_sums;

  /// The rows that one `dot` takes, which are a *step*.
  static constexpr int step_rows = 2;
  static constexpr float largest_factor = 127 * 256;
  /// What `load_codes` adds to each code.
  static constexpr float code_offset = 0;

  /// How many sums fit in registers, depending on whether the codes are already unpacked.
  static constexpr int max_sums(bool are_unpacked) noexcept { return are_unpacked ? 12 : 8; }

  /// Loads one step's codes for a vector of columns. If a byte holds two codes, `half` picks the low (0) or high (1).
  static operand load_codes(const std::int8_t* codes, std::int64_t /*row_stride*/, int /*half*/) noexcept {
    return _mm256_cvtepi8_epi16(load_16(codes));
  }

  /// Rounds 16 factors into at most 32 bytes, in the order that `load_factor` expects. With a `code_offset`, it also
  /// adds them to `total`.
  static void store_factors(std::byte* to, const subtile& factors, words& /*total*/) noexcept {
    _mm256_store_si256(reinterpret_cast<words*>(to),
                       _mm256_packs_epi32(_mm256_cvtps_epi32(factors.part[0]), _mm256_cvtps_epi32(factors.part[1])));
  }
  /// Broadcasts one step's factors to every lane.
  static words load_factor(const std::byte* factors, int step) noexcept {
    return _mm256_set1_epi32(word_at(factors, step % 2 + step / 2 % 2 * 4 + step / 4 * 2));
  }

  /// `open` starts a partial sum, up to 8 calls of `dot` add to it, and `close` adds it to the total.
  static part open(sum total) noexcept { return total; }
  static part dot(part before, operand codes, words factor) noexcept {
    return added(before, _mm256_madd_epi16(codes, factor));
  }
  static sum close(sum /*total*/, part last) noexcept { return last; }
  static vec value_of(sum total) noexcept { return to_floats(__builtin_bit_cast(words, total)); }
};

/// Nibbles become unsigned bytes, and are multiplied by 8-bit factors. A partial sum fits 16 bits: 8 × 2 × 15 × 127.
template <>
struct codec<nibble_pair> {
  using operand = words;
  using part = short_sums;
  using sum = int_sums;

  static constexpr int step_rows = 4;
  static constexpr float largest_factor = 127;
  static constexpr float code_offset = 8;

  static constexpr int max_sums(bool are_unpacked) noexcept { return are_unpacked ? 12 : 8; }

  static operand load_codes(const nibble_pair* codes, std::int64_t /*row_stride*/, int half) noexcept {
    const words raised = _mm256_xor_si256(load_32(codes), _mm256_set1_epi8(-0x78));
    return _mm256_and_si256(half == 0 ? raised : _mm256_srli_epi16(raised, 4), _mm256_set1_epi8(0xF));
  }

  static void store_factors(std::byte* to, const subtile& factors, words& total) noexcept {
    const words front = _mm256_cvtps_epi32(factors.part[0]);
    const words back = _mm256_cvtps_epi32(factors.part[1]);
    total = _mm256_add_epi32(total, _mm256_add_epi32(front, back));
    const words shorts = _mm256_packs_epi32(front, back);
    _mm256_store_si256(reinterpret_cast<words*>(to), _mm256_packs_epi16(shorts, shorts));
  }
  static words load_factor(const std::byte* factors, int step) noexcept {
    return _mm256_set1_epi32(word_at(factors, step % 2 * 4 + step / 2));
  }

  static part open(sum /*total*/) noexcept { return part{}; }
  static part dot(part before, operand codes, words factor) noexcept {
    return added(before, _mm256_maddubs_epi16(codes, factor));
  }
  static sum close(sum total, part last) noexcept {
    const words pairs = _mm256_madd_epi16(__builtin_bit_cast(words, last), _mm256_set1_epi16(1));
    return __builtin_bit_cast(sum, _mm256_add_epi32(__builtin_bit_cast(words, total), pairs));
  }
  static vec value_of(sum total) noexcept { return to_floats(__builtin_bit_cast(words, total)); }
};

/// As `float_centroid_product`, with each query rounded to integers. They have 13 bits, so that no sum overflows.
struct short_centroid_product {
  static constexpr int runs = 1;

  static void prepare(scoring_query& query, float* channels, int width) noexcept {
    query.scale = largest_magnitude(channels, width) / 4095;
    for (std::int64_t i = 0; i < width; i += subtile_tokens) {
      const vec factor = splat(1 / query.scale);
      const words shorts = _mm256_packs_epi32(_mm256_cvtps_epi32(avx2::multiply(load(channels + i), factor)),
                                              _mm256_cvtps_epi32(avx2::multiply(load(channels + i + lanes), factor)));
      _mm256_storeu_si256(reinterpret_cast<words*>(channels + i / 2), _mm256_permute4x64_epi64(shorts, 0xD8));
    }
  }

  [[KVCACHE_ALWAYS_INLINE]] static void multiply(const std::int8_t* const* codes, std::int64_t width,
                                                 const float* const* queries, vec* parts) noexcept {
    using ops = codec<std::int8_t>;
    int_sums sums[2 * scoring_rows]{};
    for (std::int64_t channel = 0; channel < width; channel += subtile_tokens) {
      const words centroids[2]{ops::load_codes(codes[0] + channel, 0, 0),
                               ops::load_codes(codes[0] + width + channel, 0, 0)};
#pragma GCC unroll 8
      for (int i = 0; i < 2 * scoring_rows; ++i)
        sums[i] = ops::dot(sums[i], centroids[i % 2], load_32(moved(queries[i / 2], 2 * channel)));
    }
#pragma GCC unroll 8
    for (std::int64_t i = 0; i < std::int64_t{2} * scoring_rows; ++i) parts[i * lanes] = ops::value_of(sums[i]);
  }
};

#include "kvcache/cpu/detail/kernel/dots.inl"

}  // namespace kvcache::detail::cpu::avx2

#if defined(__clang__)
#pragma clang attribute pop
#elif defined(__GNUC__)
#pragma GCC pop_options
#endif

#endif
