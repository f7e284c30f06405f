#pragma once

// A kernel in the form that the machine runs. Its calls are inlined, and its names are resolved.

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "emulator/machine/registers.hpp"

namespace emulator {

class warp;

/// What an instruction does to the given lanes.
using action = std::function<void(warp&, lane_mask)>;

/// Where the lanes go next.
enum class flow : std::uint8_t {
  onward,
  branch,
  exit,
  collective,   ///< Onward, once all its members have come to this very instruction.
  warp_barrier  ///< The same, but they may come to different ones.
};

struct instruction {
  action run;
  flow kind = flow::onward;
  bool is_move = false;
  bool is_guard_negated = false;
  std::optional<register_id> guard;
  register_id members;       ///< A lane mask.
  std::uint32_t target = 0;  ///< Of a branch.
  std::uint32_t rank = 0;    ///< Of a diverged warp's parts, that at the lowest rank runs first.
  std::string_view text;
};

/// Constant memory counts as global, and a device function's parameters as local.
enum class space : std::uint8_t { shared, local, parameter, global, generic };

/// A variable outside global memory. Each has a window of addresses to itself, so that none can overrun into another.
struct variable {
  static constexpr std::uint32_t window_bytes = 1U << 18U;

  space home = space::global;
  std::uint32_t address = 0;  ///< Aligned as declared, and no better.
  std::uint32_t bytes = 0;
  std::uint32_t offset = 0;  ///< Among the variables of its space.
};

/// Turns the address of such a variable into a generic one. No host pointer is this large.
inline constexpr std::uint64_t generic_base = 0x4000'0000'8000'0000;

/// These take the first rows of the register file.
inline constexpr std::array<std::string_view, 20> special_registers{
    "%tid.x",       "%tid.y",       "%tid.z",       "%ntid.x",      "%ntid.y",      "%ntid.z",           "%ctaid.x",
    "%ctaid.y",     "%ctaid.z",     "%nctaid.x",    "%nctaid.y",    "%nctaid.z",    "%laneid",           "%warpid",
    "%lanemask_eq", "%lanemask_lt", "%lanemask_le", "%lanemask_gt", "%lanemask_ge", "%dynamic_smem_size"};

struct kernel {
  std::string_view name;
  std::vector<instruction> code;
  std::uint32_t rows = special_registers.size();
  std::vector<std::pair<register_id, std::uint64_t>> constants;

  std::vector<variable> variables{variable{}};  ///< By window. The first is empty, so that null is out of bounds.
  std::optional<std::size_t> dynamic_shared;    ///< The variable whose size a launch gives.
  std::uint32_t shared_bytes = 0;
  std::uint32_t local_bytes = 0;
  std::uint32_t parameter_bytes = 0;
  std::uint32_t max_threads = 1024;
};

}  // namespace emulator
