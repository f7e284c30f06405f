#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "emulator/emulator.hpp"
#include "emulator/machine/kernel.hpp"

namespace emulator {

struct extent {
  std::uint32_t x, y, z;

  [[nodiscard]] std::size_t size() const { return std::size_t{x} * y * z; }
};

/// One launch of a kernel.
struct grid {
  const kernel* code;
  extent blocks;
  extent threads;
  std::uint32_t dynamic_bytes;
  int device;
  std::vector<std::byte> parameters;
};

/// Runs one thread block after another, and one warp after another as far as each can go, both in shuffled order.
/// Adds what they did to `total`.
void run(const grid& launch, work& total);

}  // namespace emulator
