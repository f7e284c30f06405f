#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "kvcache/cpu/detail/kernel/prelude.hpp"

/// The vector operations that the kernel is written in, as plain C++. Each instruction set supplies
/// the same names; the comments here hold for all of them.
namespace kvcache::detail::cpu::portable {

inline constexpr int lanes = 4;
/// How many vectors a matrix product can keep summing in registers.
inline constexpr int accumulators = 4;
/// The queries that a product takes at once from a converted tile.
inline constexpr int max_rows = 2;
/// Whether converting a subtile is cheap enough to repeat for each group of queries.
inline constexpr bool reads_in_place = false;
/// The bytes that `transpose_square` takes from each of its 16 ÷ code size rows, or 0 if the instruction set lacks that
/// function. An instruction set with 32 also has `transpose_subtile`.
inline constexpr int square_bytes = 0;

struct vec {
  std::array<float, lanes> lane;
};

inline constexpr int subtile_vectors = subtile_tokens / lanes;

/// 16 adjacent codes, as floats.
struct subtile {
  vec part[subtile_vectors];
};

/// A code's value is what `load_subtile` returns times this power of two. The products fold it into their scales.
template <class Code>
inline constexpr float code_scale = 1;

/// Whether `load_subtile` converts a code by storing it as f16 and loading it again. If so, the instruction set has
/// `store_halves`, which does only the store.
template <class Code>
inline constexpr bool loads_by_halves = false;

template <class Function>
inline vec each(Function function) noexcept {
  return {{function(0U), function(1U), function(2U), function(3U)}};
}

inline vec splat(float value) noexcept { return {{value, value, value, value}}; }
inline vec load(const float* from) noexcept { return {{from[0], from[1], from[2], from[3]}}; }
inline subtile load_subtile(const float* codes) noexcept {
  return {{load(codes), load(codes + 4), load(codes + 8), load(codes + 12)}};
}
template <class Code>
inline subtile load_subtile(const Code* codes) noexcept {
  return load_subtile(decode(codes).data());
}
inline void store(float* to, vec a) noexcept { std::copy_n(a.lane.data(), lanes, to); }
inline void copy_line(const void* from, void* to) noexcept { std::memcpy(to, from, line_bytes); }
inline float first_lane(vec a) noexcept { return a.lane[0]; }

/// Returns `a`, but makes the compiler compute it at this point. Without that, g++ reorders an unrolled product until
/// its sums no longer stay in their registers.
inline vec in_register(vec a) noexcept { return a; }

inline vec add(vec a, vec b) noexcept {
  return each([&](std::size_t i) { return a.lane[i] + b.lane[i]; });
}
inline vec subtract(vec a, vec b) noexcept {
  return each([&](std::size_t i) { return a.lane[i] - b.lane[i]; });
}
inline vec multiply(vec a, vec b) noexcept {
  return each([&](std::size_t i) { return a.lane[i] * b.lane[i]; });
}
inline vec divide(vec a, vec b) noexcept {
  return each([&](std::size_t i) { return a.lane[i] / b.lane[i]; });
}
inline vec multiply_add(vec a, vec b, vec c) noexcept {
  return each([&](std::size_t i) { return a.lane[i] * b.lane[i] + c.lane[i]; });
}

/// Both give `b` if either is NaN.
inline vec maximum(vec a, vec b) noexcept {
  return each([&](std::size_t i) { return a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]; });
}
inline vec minimum(vec a, vec b) noexcept {
  return each([&](std::size_t i) { return a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]; });
}

/// To a nearest whole number, for values from −127 to 127. NaN may give any number.
inline vec nearest(vec a) noexcept {
  const vec shifted = maximum(add(a, splat(128.5F)), splat(0));
  return each([&](std::size_t i) { return static_cast<float>(static_cast<int>(shifted.lane[i]) - 128); });
}

/// a × 2^n for whole n from −126 to 127, and 0 for −127.
inline vec times_power_of_two(vec a, vec n) noexcept {
  return each([&](std::size_t i) {
    return a.lane[i] * std::bit_cast<float>(static_cast<std::uint32_t>(static_cast<int>(n.lane[i]) + 127) << 23U);
  });
}

/// Lane i comes from `a` if bit i is set, and else from `b`.
inline vec select(std::uint64_t bits, vec a, vec b) noexcept {
  return each([&](std::size_t i) { return ((bits >> i) & 1U) != 0 ? a.lane[i] : b.lane[i]; });
}

/// Bit i is set if lane i differs, or is NaN.
inline std::uint64_t differing_lanes(vec a, vec b) noexcept {
  std::uint64_t bits = 0;
  for (std::size_t i = 0; i < lanes; ++i) bits |= std::uint64_t{a.lane[i] != b.lane[i]} << i;
  return bits;
}

/// Swaps each lane i with lane i ^ Distance.
template <int Distance>
inline vec swap_lanes(vec a) noexcept {
  return each([&](std::size_t i) { return a.lane[i ^ std::size_t{Distance}]; });
}

/// The sums of adjacent lanes: those of `a`, and then those of `b`.
inline vec add_pairs(vec a, vec b) noexcept {
  return {{a.lane[0] + a.lane[1], a.lane[2] + a.lane[3], b.lane[0] + b.lane[1], b.lane[2] + b.lane[3]}};
}

#include "kvcache/cpu/detail/kernel/kernel.inl"

}  // namespace kvcache::detail::cpu::portable
