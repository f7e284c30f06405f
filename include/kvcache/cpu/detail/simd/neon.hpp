#pragma once

#if defined(__aarch64__)

#include <arm_neon.h>

#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/cpu/detail/kernel/prelude.hpp"

/// The operations are described in portable.hpp, and those for writing in avx2.hpp.
namespace kvcache::detail::cpu::neon {

inline constexpr int lanes = 4;
inline constexpr int accumulators = 24;
inline constexpr int max_rows = 6;
inline constexpr bool reads_in_place = true;
inline constexpr int square_bytes = 16;
inline constexpr int subtile_vectors = subtile_tokens / lanes;

using vec = float32x4_t;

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

inline vec splat(float value) noexcept { return vdupq_n_f32(value); }
inline vec load(const float* from) noexcept { return vld1q_f32(from); }

inline uint8x16_t load_bytes(const void* bytes) noexcept { return vld1q_u8(static_cast<const std::uint8_t*>(bytes)); }
inline int8x16_t load_signed(const void* bytes) noexcept { return vreinterpretq_s8_u8(load_bytes(bytes)); }
inline uint16x8_t load_shorts(const void* bytes) noexcept { return vreinterpretq_u16_u8(load_bytes(bytes)); }

inline subtile from_halves(uint16x8_t low, uint16x8_t high) noexcept {
  const float16x8_t front = vreinterpretq_f16_u16(low);
  const float16x8_t back = vreinterpretq_f16_u16(high);
  return {{vcvt_f32_f16(vget_low_f16(front)), vcvt_high_f32_f16(front), vcvt_f32_f16(vget_low_f16(back)),
           vcvt_high_f32_f16(back)}};
}
inline subtile from_integers(int8x16_t bytes) noexcept {
  const int16x8_t front = vmovl_s8(vget_low_s8(bytes));
  const int16x8_t back = vmovl_high_s8(bytes);
  return {{vcvtq_f32_s32(vmovl_s16(vget_low_s16(front))), vcvtq_f32_s32(vmovl_high_s16(front)),
           vcvtq_f32_s32(vmovl_s16(vget_low_s16(back))), vcvtq_f32_s32(vmovl_high_s16(back))}};
}
/// See `as_halves` in avx2.hpp.
inline uint16x8_t e4m3_as_halves(int16x8_t shifted) noexcept {
  const uint16x8_t bits = vreinterpretq_u16_s16(shifted);
  return veorq_u16(bits, vandq_u16(vaddq_u16(bits, vdupq_n_u16(0x80)), vdupq_n_u16(0x4000)));
}

inline subtile load_subtile(const float* codes) noexcept {
  return {{load(codes), load(codes + 4), load(codes + 8), load(codes + 12)}};
}
inline subtile load_subtile(const half* codes) noexcept {
  return from_halves(load_shorts(codes), load_shorts(codes + 8));
}
inline subtile load_subtile(const bfloat16* codes) noexcept {
  const uint16x8_t zero = vdupq_n_u16(0);
  const uint16x8_t front = load_shorts(codes);
  const uint16x8_t back = load_shorts(codes + 8);
  return {{vreinterpretq_f32_u16(vzip1q_u16(zero, front)), vreinterpretq_f32_u16(vzip2q_u16(zero, front)),
           vreinterpretq_f32_u16(vzip1q_u16(zero, back)), vreinterpretq_f32_u16(vzip2q_u16(zero, back))}};
}
inline subtile load_subtile(const std::int8_t* codes) noexcept { return from_integers(load_signed(codes)); }
inline subtile load_subtile(const nibble<0>* codes) noexcept {
  return from_integers(vshrq_n_s8(vshlq_n_s8(load_signed(codes), 4), 4));
}
inline subtile load_subtile(const nibble<1>* codes) noexcept {
  return from_integers(vshrq_n_s8(load_signed(codes), 4));
}
inline subtile load_subtile(const short_half* codes) noexcept {
  const uint8x16_t bytes = load_bytes(codes);
  return from_halves(vshll_n_u8(vget_low_u8(bytes), 7), vshll_high_n_u8(bytes, 7));
}
inline subtile load_subtile(const short_scale* codes) noexcept { return load_subtile(&codes->units); }
inline subtile load_subtile(const float8_e5m2* codes) noexcept {
  const uint8x16_t bytes = load_bytes(codes);
  return from_halves(vshll_n_u8(vget_low_u8(bytes), 8), vshll_high_n_u8(bytes, 8));
}
inline subtile load_subtile(const float8_e4m3* codes) noexcept {
  const int8x16_t bytes = load_signed(codes);
  return from_halves(e4m3_as_halves(vshll_n_s8(vget_low_s8(bytes), 7)), e4m3_as_halves(vshll_high_n_s8(bytes, 7)));
}
inline subtile load_subtile(const finite_e4m3* codes) noexcept { return load_subtile(&codes->code); }
template <class Code>
inline subtile load_subtile(const Code* codes) noexcept {
  return load_subtile(decode(codes).data());
}

inline void store(float* to, vec a) noexcept { vst1q_f32(to, a); }
inline void copy_line(const void* from, void* to) noexcept { std::memcpy(to, from, line_bytes); }
inline float first_lane(vec a) noexcept { return vgetq_lane_f32(a, 0); }

inline vec in_register(vec a) noexcept {
  KVCACHE_GNU_ONLY(asm volatile("" : "+w"(a)));
  return a;
}

inline vec add(vec a, vec b) noexcept { return vaddq_f32(a, b); }
inline vec subtract(vec a, vec b) noexcept { return vsubq_f32(a, b); }
inline vec multiply(vec a, vec b) noexcept { return vmulq_f32(a, b); }
inline vec divide(vec a, vec b) noexcept { return vdivq_f32(a, b); }
inline vec multiply_add(vec a, vec b, vec c) noexcept { return vfmaq_f32(c, a, b); }
inline vec maximum(vec a, vec b) noexcept { return vbslq_f32(vcgtq_f32(a, b), a, b); }
inline vec minimum(vec a, vec b) noexcept { return vbslq_f32(vcltq_f32(a, b), a, b); }
inline vec nearest(vec a) noexcept { return vrndnq_f32(a); }

inline vec times_power_of_two(vec a, vec n) noexcept {
  return multiply(a, vreinterpretq_f32_s32(vshlq_n_s32(vaddq_s32(vcvtq_s32_f32(n), vdupq_n_s32(127)), 23)));
}

inline vec select(std::uint64_t bits, vec a, vec b) noexcept {
  constexpr std::uint32_t lane_bits[lanes] = {1, 2, 4, 8};
  return vbslq_f32(vtstq_u32(vdupq_n_u32(static_cast<std::uint32_t>(bits)), vld1q_u32(lane_bits)), a, b);
}

inline std::uint64_t differing_lanes(vec a, vec b) noexcept {
  constexpr std::uint32_t lane_bits[lanes] = {1, 2, 4, 8};
  return vaddvq_u32(vbicq_u32(vld1q_u32(lane_bits), vceqq_f32(a, b)));
}

template <int Distance>
inline vec swap_lanes(vec a) noexcept {
  return Distance == 2 ? vextq_f32(a, a, 2) : vrev64q_f32(a);
}

inline vec add_pairs(vec a, vec b) noexcept { return vpaddq_f32(a, b); }

template <std::size_t Size>
inline uint8x16_t interleave(uint8x16_t a, uint8x16_t b, bool is_high) noexcept {
  if constexpr (Size == 1) return vzipq_u8(a, b).val[is_high ? 1 : 0];
  if constexpr (Size == 2)
    return vreinterpretq_u8_u16(vzipq_u16(vreinterpretq_u16_u8(a), vreinterpretq_u16_u8(b)).val[is_high ? 1 : 0]);
  return vreinterpretq_u8_u32(vzipq_u32(vreinterpretq_u32_u8(a), vreinterpretq_u32_u8(b)).val[is_high ? 1 : 0]);
}

template <int Side>
[[KVCACHE_ALWAYS_INLINE]] inline void shuffle_square(uint8x16_t* square) noexcept {
#pragma GCC unroll 4
  for (int round = 1; round < Side; round *= 2) {
    uint8x16_t mixed[std::size_t{Side}];
#pragma GCC unroll 16
    for (int i = 0; i < Side; ++i) mixed[i] = interleave<16 / Side>(square[i / 2], square[(i + Side) / 2], i % 2 != 0);
#pragma GCC unroll 16
    for (int i = 0; i < Side; ++i) square[i] = mixed[i];
  }
}

template <class Code>
[[KVCACHE_ALWAYS_INLINE]] inline void transpose_square(const Code* const* rows, int first_pack, Code* to,
                                                       std::int64_t stride) noexcept {
  constexpr int side = 16 / sizeof(Code);
  uint8x16_t square[std::size_t{side}];
#pragma GCC unroll 16
  for (int i = 0; i < side; ++i) square[i] = load_bytes(rows[i] + first_pack);
  shuffle_square<side>(square);
#pragma GCC unroll 16
  for (int i = 0; i < side; ++i) vst1q_u8(reinterpret_cast<std::uint8_t*>(to + i * stride), square[i]);
}

template <int Size, std::uint8_t Flip, class Code>
[[KVCACHE_ALWAYS_INLINE]] inline void transpose_rows(const Code* const* rows, std::int64_t offset, Code* to,
                                                     std::int64_t stride) noexcept {
  constexpr int side = 16 / Size;
  uint8x16_t square[std::size_t{side}];
#pragma GCC unroll 8
  for (int i = 0; i < side; ++i) square[i] = veorq_u8(load_bytes(rows[i] + offset), vdupq_n_u8(Flip));
  shuffle_square<side>(square);
#pragma GCC unroll 8
  for (int i = 0; i < side; ++i) vst1q_u8(reinterpret_cast<std::uint8_t*>(to + i * stride), square[i]);
}

template <int Rows, std::uint8_t Flip>
[[KVCACHE_ALWAYS_INLINE]] inline void zip_rows(const std::byte* const* rows, std::int64_t offset,
                                               std::byte* to) noexcept {
  auto* const bytes = reinterpret_cast<std::uint8_t*>(to);
  const auto row = [&](int index, std::int64_t first) {
    return veorq_u8(load_bytes(rows[index] + offset + first), vdupq_n_u8(Flip));
  };
  if constexpr (Rows == 2) {
    const uint8x16x2_t front{{row(0, 0), row(1, 0)}};
    const uint8x16x2_t back{{row(0, 16), row(1, 16)}};
    vst2q_u8(bytes, front);
    vst2q_u8(bytes + 32, back);
  } else {
    const uint8x16x4_t all{{row(0, 0), row(1, 0), row(2, 0), row(3, 0)}};
    vst4q_u8(bytes, all);
  }
}

inline void store_shorts(void* to, uint16x4_t shorts) noexcept {
  vst1_u8(static_cast<std::uint8_t*>(to), vreinterpret_u8_u16(shorts));
}
inline void store_bytes(void* to, int32x4_t words) noexcept {
  const int16x4_t shorts = vmovn_s32(words);
  const std::int32_t bytes = vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0);
  std::memcpy(to, &bytes, sizeof bytes);
}
template <int Shift>
inline uint32x4_t round_off(uint32x4_t words) noexcept {
  const uint32x4_t odd = vandq_u32(vshrq_n_u32(words, Shift), vdupq_n_u32(1));
  return vshrq_n_u32(vaddq_u32(vaddq_u32(words, vdupq_n_u32((1U << (Shift - 1)) - 1)), odd), Shift);
}

inline void store_codes(float* to, vec a) noexcept { store(to, a); }
inline void store_codes(half* to, vec a) noexcept { store_shorts(to, vreinterpret_u16_f16(vcvt_f16_f32(a))); }
inline void store_codes(bfloat16* to, vec a) noexcept {
  store_shorts(to, vmovn_u32(round_off<16>(vreinterpretq_u32_f32(a))));
}
inline void store_codes(std::int8_t* to, vec a) noexcept { store_bytes(to, vcvtnq_s32_f32(a)); }
template <unsigned MantissaBits>
inline void store_codes(float8<MantissaBits>* to, vec a) noexcept {
  using code = float8<MantissaBits>;
  const vec magnitude = minimum(vabsq_f32(a), splat(code::largest));
  const uint32x4_t subnormal = vcvtnq_u32_f32(multiply(magnitude, splat((1U << MantissaBits) / code::smallest_normal)));
  const uint32x4_t normal =
      round_off<23 - MantissaBits>(vsubq_u32(vreinterpretq_u32_f32(magnitude), vdupq_n_u32(code::exponent_gap)));
  const uint32x4_t bits = vbslq_u32(vcltq_f32(magnitude, splat(code::smallest_normal)), subnormal, normal);
  store_bytes(to, vreinterpretq_s32_u32(vsliq_n_u32(bits, vshrq_n_u32(vreinterpretq_u32_f32(a), 31), 7)));
}
inline void store_nibbles(std::int8_t* to, vec low, vec high) noexcept {
  store_bytes(to, vsliq_n_s32(vcvtnq_s32_f32(low), vcvtnq_s32_f32(high), 4));
}

#include "kvcache/cpu/detail/kernel/kernel.inl"
#include "kvcache/cpu/detail/kernel/write.inl"

}  // namespace kvcache::detail::cpu::neon

#endif
