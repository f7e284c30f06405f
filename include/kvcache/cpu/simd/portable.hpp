#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "kvcache/cpu/kernel/prelude.hpp"

/// The vector operations that the kernel is written in, as plain C++. Each instruction set supplies
/// the same names; the comments here hold for all of them.
namespace kvcache::detail::cpu::portable {

inline constexpr int lanes = 4;
/// How many vectors a matrix product can keep summing in registers.
inline constexpr int accumulators = 8;

struct vec {
  std::array<float, lanes> lane;
};

template <class Function>
inline vec each(Function function) noexcept {
  return {{function(0U), function(1U), function(2U), function(3U)}};
}

inline vec splat(float value) noexcept { return {{value, value, value, value}}; }
template <class Code>
inline vec load(const Code* codes) noexcept {
  return each([&](std::size_t i) { return static_cast<float>(codes[i]); });
}
inline void store(float* to, vec a) noexcept { std::copy_n(a.lane.data(), lanes, to); }
inline float first_lane(vec a) noexcept { return a.lane[0]; }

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

/// Swaps each lane i with lane i ^ Distance.
template <int Distance>
inline vec swap_lanes(vec a) noexcept {
  return each([&](std::size_t i) { return a.lane[i ^ std::size_t{Distance}]; });
}

inline void transpose(vec (&rows)[lanes]) noexcept {
  for (std::size_t i = 0; i < lanes; ++i) {
    for (std::size_t j = 0; j < i; ++j) std::swap(rows[i].lane[j], rows[j].lane[i]);
  }
}

#include "kvcache/cpu/kernel/kernel.inl"

}  // namespace kvcache::detail::cpu::portable
