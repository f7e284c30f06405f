#pragma once

#if defined(__aarch64__)

#include <arm_neon.h>

#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/cpu/detail/simd/neon.hpp"

/// The operations are described in avx2_dots.hpp.
namespace kvcache::detail::cpu::neon {

using words = int32x4_t;

inline vec to_floats(words a) noexcept { return vcvtq_f32_s32(a); }
inline vec magnitude(vec a) noexcept { return vabsq_f32(a); }
inline vec larger(vec a, vec b) noexcept { return vmaxq_f32(a, b); }

template <class Vector>
struct vector_pair {
  Vector first;
  Vector second;
};

/// Half a subtile of factors, rounded.
inline int16x8_t shorts_of(const subtile& factors, std::int64_t half) noexcept {
  return vcombine_s16(vmovn_s32(vcvtnq_s32_f32(factors.part[2 * half])),
                      vmovn_s32(vcvtnq_s32_f32(factors.part[2 * half + 1])));
}
inline int8x16_t repeated_word(const std::byte* bytes, std::int64_t index) noexcept {
  std::int32_t word = 0;
  std::memcpy(&word, bytes + 4 * index, sizeof word);
  return vreinterpretq_s8_s32(vdupq_n_s32(word));
}

/// What both 4-bit codecs share. NEON multiplies signed by signed bytes, so the codes need no offset.
struct signed_nibbles {
  using operand = int8x16_t;
  using sum = words;

  static constexpr int step_rows = 4;
  static constexpr float largest_factor = 127;
  static constexpr float code_offset = 0;

  static operand load_codes(const nibble_pair* codes, std::int64_t /*row_stride*/, int half) noexcept {
    return vshrq_n_s8(half == 0 ? vshlq_n_s8(load_signed(codes), 4) : load_signed(codes), 4);
  }
  static void store_factors(std::byte* to, const subtile& factors, words& /*total*/) noexcept {
    const int8x16_t bytes = vmovn_high_s16(vmovn_s16(shorts_of(factors, 0)), shorts_of(factors, 1));
    std::memcpy(to, &bytes, sizeof bytes);
  }
  static int8x16_t load_factor(const std::byte* factors, int step) noexcept { return repeated_word(factors, step); }
  static vec value_of(sum total) noexcept { return to_floats(total); }
};

/// With the dot-product extension.
namespace dotted {

[[KVCACHE_ALWAYS_INLINE]] inline words add_dots(words before, int8x16_t a, int8x16_t b) noexcept {
#ifdef __ARM_FEATURE_DOTPROD
  return vdotq_s32(before, a, b);
#else
  // Assemblers take `sdot` only in a build that requires it, so this encodes it from the registers' numbers.
  asm(".ifndef .Lkvcache_v0\n"
      ".irp number,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
      ".set .Lkvcache_v\\number, \\number\n"
      ".endr\n"
      ".endif\n"
      ".inst 0x4E809400 + .Lkvcache_%0 + 32 * .Lkvcache_%1 + 65536 * .Lkvcache_%2"
      : "+w"(before)
      : "w"(a), "w"(b));
  return before;
#endif
}

template <class Code>
struct codec;

/// A factor is two signed bytes, 256 × high + low, and each has its own sum.
template <>
struct codec<std::int8_t> {
  using operand = int8x16_t;
  using part = vector_pair<words>;
  using sum = part;

  static constexpr int step_rows = 4;
  static constexpr float largest_factor = 127 * 256;
  static constexpr float code_offset = 0;

  static constexpr int max_sums(bool /*are_unpacked*/) noexcept { return 12; }

  static operand load_codes(const std::int8_t* codes, std::int64_t row_stride, int /*half*/) noexcept {
    const auto pairs = [](const std::int8_t* bytes) {
      return vreinterpretq_s16_s8(vcombine_s8(vld1_s8(bytes), vdup_n_s8(0)));
    };
    return vreinterpretq_s8_s16(vzip1q_s16(pairs(codes), pairs(codes + 2 * row_stride)));
  }
  static void store_factors(std::byte* to, const subtile& factors, words& /*total*/) noexcept {
    const int16x8_t front = shorts_of(factors, 0);
    const int16x8_t back = shorts_of(factors, 1);
    const int8x16_t bytes[2] = {vrshrn_high_n_s16(vrshrn_n_s16(front, 8), back, 8),
                                vmovn_high_s16(vmovn_s16(front), back)};
    std::memcpy(to, bytes, sizeof bytes);
  }
  static vector_pair<int8x16_t> load_factor(const std::byte* factors, int step) noexcept {
    return {repeated_word(factors, step), repeated_word(factors, step + 4)};
  }

  static part open(sum total) noexcept { return total; }
  static part dot(part before, operand codes, vector_pair<int8x16_t> factor) noexcept {
    return {add_dots(before.first, codes, factor.first), add_dots(before.second, codes, factor.second)};
  }
  static sum close(sum /*total*/, part last) noexcept { return last; }
  static vec value_of(sum total) noexcept { return to_floats(vaddq_s32(vshlq_n_s32(total.first, 8), total.second)); }
};

template <>
struct codec<nibble_pair> : signed_nibbles {
  using part = words;

  static constexpr int max_sums(bool /*are_unpacked*/) noexcept { return 16; }
  static part open(sum total) noexcept { return total; }
  static part dot(part before, operand codes, int8x16_t factor) noexcept { return add_dots(before, codes, factor); }
  static sum close(sum /*total*/, part last) noexcept { return last; }
};

#include "kvcache/cpu/detail/kernel/dots.inl"

}  // namespace dotted

/// For CPUs without the dot-product extension. Products are widened, and each row of a step has its own lane until the
/// end.
namespace widening {

template <class Code>
struct codec;

template <>
struct codec<std::int8_t> {
  using operand = int16x8_t;
  using part = vector_pair<words>;
  using sum = part;

  static constexpr int step_rows = 2;
  static constexpr float largest_factor = dotted::codec<std::int8_t>::largest_factor;
  static constexpr float code_offset = 0;

  static constexpr int max_sums(bool /*are_unpacked*/) noexcept { return 12; }

  static operand load_codes(const std::int8_t* codes, std::int64_t /*row_stride*/, int /*half*/) noexcept {
    return vmovl_s8(vld1_s8(codes));
  }
  static void store_factors(std::byte* to, const subtile& factors, words& /*total*/) noexcept {
    const int16x8_t shorts[2] = {shorts_of(factors, 0), shorts_of(factors, 1)};
    std::memcpy(to, shorts, sizeof shorts);
  }
  static int16x8_t load_factor(const std::byte* factors, int step) noexcept {
    return vreinterpretq_s16_s8(repeated_word(factors, step));
  }

  static part open(sum total) noexcept { return total; }
  static part dot(part before, operand codes, int16x8_t factor) noexcept {
    return {vmlal_s16(before.first, vget_low_s16(codes), vget_low_s16(factor)),
            vmlal_high_s16(before.second, codes, factor)};
  }
  static sum close(sum /*total*/, part last) noexcept { return last; }
  static vec value_of(sum total) noexcept { return to_floats(vpaddq_s32(total.first, total.second)); }
};

template <>
struct codec<nibble_pair> : signed_nibbles {
  using part = vector_pair<int16x8_t>;

  static constexpr int max_sums(bool /*are_unpacked*/) noexcept { return 8; }
  static part open(sum /*total*/) noexcept { return {vdupq_n_s16(0), vdupq_n_s16(0)}; }
  static part dot(part before, operand codes, int8x16_t factor) noexcept {
    return {vmlal_s8(before.first, vget_low_s8(codes), vget_low_s8(factor)),
            vmlal_high_s8(before.second, codes, factor)};
  }
  static sum close(sum total, part last) noexcept { return vpadalq_s16(total, vpaddq_s16(last.first, last.second)); }
};

#include "kvcache/cpu/detail/kernel/dots.inl"  // NOLINT(readability-duplicate-include): for other instructions

}  // namespace widening
}  // namespace kvcache::detail::cpu::neon

#endif
