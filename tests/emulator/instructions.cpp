// Instructions, with the fragment layouts of the PTX manual. Lane 4g + t is `g` and `t` below.

#include <cstring>
#include <kvcache/core/float16.hpp>

#include "emulator/emulator.hpp"

namespace emulator {
namespace {

template <class Operands>
Operands& of_lane(void* const* all, int lane) {
  return *static_cast<Operands*>(all[lane]);
}

float element(std::uint32_t word, int index, bool is_half) {
  const auto bits = static_cast<std::uint16_t>(word >> (16 * index));
  using kvcache::detail::bit_cast;
  return is_half ? static_cast<float>(bit_cast<kvcache::half>(bits))
                 : static_cast<float>(bit_cast<kvcache::bfloat16>(bits));
}

struct product_operands {
  float* sums;
  const std::uint32_t* a;
  std::uint32_t b[2];
  bool is_half;
};

void multiply(void* const* all) {
  float a[16][16];
  float b[16][8];
  for (int lane = 0; lane < lanes; ++lane) {
    const auto& mine = of_lane<product_operands>(all, lane);
    const int g = lane / 4;
    const int t = lane % 4;
    for (int i = 0; i < 8; ++i)
      a[g + i / 2 % 2 * 8][2 * t + i % 2 + i / 4 * 8] = element(mine.a[i / 2], i % 2, mine.is_half);
    for (int i = 0; i < 4; ++i) b[2 * t + i % 2 + i / 2 * 8][g] = element(mine.b[i / 2], i % 2, mine.is_half);
  }
  for (int lane = 0; lane < lanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      float sum = of_lane<product_operands>(all, lane).sums[i];
      for (int k = 0; k < 16; ++k) sum += a[lane / 4 + i / 2 * 8][k] * b[k][lane % 4 * 2 + i % 2];
      of_lane<product_operands>(all, lane).sums[i] = sum;
    }
  }
}

struct matrix_operands {
  std::uint16_t row[8];
  std::uint32_t* words;
  bool transposed;
};

void distribute(void* const* all) {
  for (int lane = 0; lane < lanes; ++lane) {
    const auto& mine = of_lane<matrix_operands>(all, lane);
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto at = [&](int i) -> std::uint32_t {
        const int g = lane / 4;
        const int pair = lane % 4 * 2 + i;
        return of_lane<matrix_operands>(all, 8 * matrix + (mine.transposed ? pair : g)).row[mine.transposed ? g : pair];
      };
      mine.words[matrix] = at(0) | at(1) << 16U;
    }
  }
}

}  // namespace

std::uint32_t pack(float low, float high, bool is_half) {
  const auto bits = [&](float value) -> std::uint32_t {
    return is_half ? kvcache::half(value).bits : kvcache::bfloat16(value).bits;
  };
  return bits(low) | bits(high) << 16U;
}

std::uint32_t multiply_add_halves(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  const auto at = [&](int index) {
    return element(a, index, true) * element(b, index, true) + element(c, index, true);
  };
  return pack(at(0), at(1), true);
}

std::uint64_t shuffle(std::uint64_t bits, int from_lane) {
  struct operands {
    std::uint64_t given;
    int from;
    std::uint64_t taken;
  } mine{bits, from_lane % lanes, 0};
  meet_warp(&mine, [](void* const* all) {
    for (int lane = 0; lane < lanes; ++lane)
      of_lane<operands>(all, lane).taken = of_lane<operands>(all, of_lane<operands>(all, lane).from).given;
  });
  return mine.taken;
}

void load_matrices(std::uint32_t (&words)[4], const void* row, bool transposed) {
  if (reinterpret_cast<std::uintptr_t>(row) % 16 != 0) fail("misaligned matrix row");
  // Read before the lanes meet, since the instruction is no memory barrier.
  matrix_operands mine{.row = {}, .words = words, .transposed = transposed};
  std::memcpy(mine.row, row, sizeof mine.row);
  meet_warp(&mine, distribute);
}

void multiply_add(float (&sums)[4], const std::uint32_t (&a)[4], std::uint32_t b_low, std::uint32_t b_high,
                  bool is_half) {
  product_operands mine{.sums = sums, .a = a, .b = {b_low, b_high}, .is_half = is_half};
  meet_warp(&mine, multiply);
}

}  // namespace emulator
