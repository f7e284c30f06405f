#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "emulator/emulator.hpp"
#include "emulator/machine/async_copies.hpp"
#include "emulator/machine/block_memory.hpp"
#include "emulator/machine/kernel.hpp"

namespace emulator {

/// A warp's coming to one of its block's barriers.
struct arrival {
  std::uint32_t barrier = 0;
  std::optional<std::uint32_t> threads;  ///< Without it the whole block takes part, at one instruction.
  bool waits = true;
  int votes = 0;
  /// Is told how many threads voted, and how many took part.
  std::function<void(warp&, int votes, int voters)> on_release;
  const instruction* site = nullptr;
};

/// Runs an instruction at a time for all lanes that are at it. The public fields are what instructions act on.
class warp {
 public:
  warp(const kernel& code, std::size_t place_in_block);

  void start(lane_mask threads, block_memory& visible, const vector_clock& now);
  /// Until every lane has exited, or `arrived` is set.
  void run();
  [[nodiscard]] bool has_exited() const { return strands_.empty(); }

  [[nodiscard]] accessor lane(std::size_t number) const { return {clock, index, number}; }
  [[nodiscard]] std::size_t thread(std::size_t lane) const { return index * lanes + lane; }

  std::size_t index;
  register_file registers;
  block_memory* memory = nullptr;
  vector_clock clock;
  async_copies copies;
  std::optional<arrival> arrived;
  work done;

 private:
  /// Lanes that are at the same instruction.
  struct strand {
    std::uint32_t next;
    lane_mask threads;
    bool is_waiting = false;  ///< For other members of a collective instruction.
  };

  void follow(strand current);
  bool steer(const instruction& now, strand& current, lane_mask active);
  void add(strand more);
  [[nodiscard]] std::uint32_t lowest_ready_rank() const;
  [[nodiscard]] lane_mask members_of(const instruction& collective, lane_mask active) const;
  void pass_warp_barriers();

  const std::vector<instruction>& code_;
  std::vector<strand> strands_;
  lane_mask threads_ = 0;
};

}  // namespace emulator
