#pragma once

#include <cstddef>
#include <cstring>
#include <vector>

#include "emulator/machine/block_memory.hpp"

namespace emulator {

/// A warp's copies in flight. Each lands as late as it may: its target is NaN until its thread waits for it.
class async_copies {
 public:
  /// Bytes after the first `read` become zeros.
  void start(const place& to, const std::byte* from, std::size_t bytes, std::size_t read, const accessor& who) {
    to.races->write(to.data, bytes, who, true);
    std::memset(to.data, unwritten, bytes);
    pending_.push_back({to, from, bytes, read, who.lane, groups_[who.lane]});
  }

  void commit(lane_mask active) {
    for_each_lane(active, [&](std::size_t lane) { ++groups_[lane]; });
  }

  /// Lands all but the newest `left` groups of the active lanes.
  void await(lane_mask active, std::size_t left, const vector_clock& clock, std::size_t warp) {
    std::erase_if(pending_, [&](const copy& one) {
      if ((active & lane_bits[one.lane]) == 0 || one.group + left >= groups_[one.lane]) return false;
      one.to.races->write(one.to.data, one.bytes, {clock, warp, one.lane}, true);
      if (one.read != 0) std::memcpy(one.to.data, one.from, one.read);
      if (one.read != one.bytes) std::memset(one.to.data + one.read, 0, one.bytes - one.read);
      return true;
    });
  }

  void forget() { pending_.clear(); }

 private:
  struct copy {
    place to;
    const std::byte* from;
    std::size_t bytes;
    std::size_t read;
    std::size_t lane;
    std::size_t group;
  };

  std::vector<copy> pending_;
  per_lane<std::size_t> groups_{};
};

}  // namespace emulator
