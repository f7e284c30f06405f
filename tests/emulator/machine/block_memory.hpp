#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "emulator/machine/global_memory.hpp"
#include "emulator/machine/kernel.hpp"
#include "emulator/machine/races.hpp"

namespace emulator {

/// Where an access lands.
struct place {
  std::byte* data;
  space home;
  race_detector* races;  ///< Null where only one thread can write.
};

/// Every state space, as the thread blocks of one launch see it.
class block_memory {
 public:
  block_memory(const kernel& code, std::span<const std::byte> parameters, std::size_t threads,
               std::uint32_t dynamic_bytes, int device);

  /// Leaves shared and local memory unwritten, for the next thread block.
  void clear();

  /// Faults unless the access is aligned to its size, and lies within one allocation or variable.
  [[nodiscard]] place find(space named, std::uint64_t address, std::size_t bytes, std::size_t thread) {
    if ((address & (bytes - 1)) != 0) fail("misaligned access of ", bytes, " bytes at 0x", std::hex, address);
    return find_range(named, address, bytes, thread);
  }

  /// The same, for bytes of any alignment.
  [[nodiscard]] place find_range(space named, std::uint64_t address, std::size_t bytes, std::size_t thread) {
    if (named == space::generic) {
      named = space_of(address);
      if (named != space::global) address -= generic_base;
    }
    if (named != space::global) return find_variable(named, static_cast<std::uint32_t>(address), bytes, thread);
    if (!recent_.holds(address, bytes)) recent_ = find_allocation(address, bytes);
    return {recent_.at(address), space::global, &global_races_};
  }

  [[nodiscard]] space space_of(std::uint64_t generic_address) const {
    const std::uint64_t window = (generic_address - generic_base) / variable::window_bytes;
    return window < variables_.size() ? variables_[window].home : space::global;
  }

 private:
  place find_variable(space named, std::uint32_t address, std::size_t bytes, std::size_t thread) {
    const std::size_t window = address / variable::window_bytes;
    const variable& found = variables_[window < variables_.size() ? window : 0];
    const std::size_t within = address - found.address;
    const bool is_in_space = found.home == named || (named == space::parameter && found.home == space::local);
    if (!is_in_space || within + bytes > found.bytes) fail_outside(named, address, bytes);

    const std::size_t offset = found.offset + within;
    if (found.home == space::shared) return {&shared_[offset], space::shared, &shared_races_};
    return {found.home == space::local ? &local_[thread * local_bytes_ + offset] : &parameters_[offset], found.home,
            nullptr};
  }

  [[nodiscard]] allocation find_allocation(std::uint64_t address, std::size_t bytes) const;
  [[noreturn]] void fail_outside(space named, std::uint32_t address, std::size_t bytes) const;

  std::vector<variable> variables_;
  std::vector<std::byte> shared_;
  std::vector<std::byte> local_;
  std::vector<std::byte> parameters_;
  std::size_t local_bytes_;
  int device_;
  allocation recent_;
  race_detector& shared_races_;
  race_detector& global_races_;
};

}  // namespace emulator
