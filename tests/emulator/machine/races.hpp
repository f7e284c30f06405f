#pragma once

// A warp runs in lockstep here, which would hide a missing __syncwarp. So races are found from the barriers that lie
// between two accesses, whichever order the threads happened to run in.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "emulator/machine/fault.hpp"

namespace emulator {

inline constexpr std::size_t max_warps = 32;

/// For each warp of a thread block, the time before which its accesses are known to be over.
class vector_clock {
 public:
  /// Later than every earlier thread block.
  [[nodiscard]] static vector_clock at_start() {
    vector_clock made;
    made.times_.fill(++now);
    return made;
  }

  [[nodiscard]] std::uint32_t of(std::size_t warp) const { return times_[warp]; }
  void advance(std::size_t warp) { times_[warp] = ++now; }
  void join(const vector_clock& other) {
    for (std::size_t warp = 0; warp < max_warps; ++warp) times_[warp] = std::max(times_[warp], other.times_[warp]);
  }

 private:
  static inline std::uint32_t now = 0;
  std::array<std::uint32_t, max_warps> times_{};
};

struct accessor {
  /// As a lane: the warp reads as one, so its later writes need no barrier.
  static constexpr std::size_t whole_warp = 32;

  const vector_clock& clock;
  std::size_t warp;
  std::size_t lane;
};

/// Remembers the last read and the last write of each word. It forgets a word when another needs its place, so it may
/// miss a race, but does not invent one.
class race_detector {
 public:
  explicit race_detector(std::size_t words_log2) : words_(std::size_t{1} << words_log2), mask_(words_.size() - 1) {}

  void read(const std::byte* data, std::size_t bytes, const accessor& who) {
    for_each_word(data, bytes, who, [&](history& word, const stamp& mine) {
      if (races(word.write, mine, who)) report("reads what", word.write, "wrote", who);
      const bool is_joined = word.read.time == mine.time && word.read.warp == mine.warp &&
                             word.read.bytes == mine.bytes && word.read.lane != mine.lane &&
                             word.read.lane != accessor::whole_warp;
      word.read = mine;
      if (is_joined) word.read.lane = several_lanes;
    });
  }

  /// A write that changes nothing races with nothing, so threads may all store one value.
  void write(const std::byte* data, std::size_t bytes, const accessor& who, bool is_change) {
    for_each_word(data, bytes, who, [&](history& word, const stamp& mine) {
      const bool is_contested = races(word.write, mine, who);
      if (is_change && is_contested) report("overwrites what", word.write, "wrote", who);
      if (is_change && races(word.read, mine, who)) report("overwrites what", word.read, "read", who);
      word.write = is_contested ? stamp{} : mine;
    });
  }

 private:
  static constexpr std::uint8_t several_lanes = accessor::whole_warp + 1;

  struct alignas(8) stamp {
    std::uint32_t time = 0;
    std::uint8_t warp = 0;
    std::uint8_t lane = 0;
    std::uint16_t bytes = 0;  ///< A bit for each byte of the word.
  };

  struct history {
    std::uintptr_t word = 0;
    stamp read;
    stamp write;
  };

  template <class Visit>
  void for_each_word(const std::byte* data, std::size_t bytes, const accessor& who, Visit visit) {
    const auto first = reinterpret_cast<std::uintptr_t>(data);
    const stamp mine{who.clock.of(who.warp), static_cast<std::uint8_t>(who.warp), static_cast<std::uint8_t>(who.lane),
                     static_cast<std::uint16_t>(bytes >= 4 ? 0xFU : ((1U << bytes) - 1) << first % 4)};
    for (std::uintptr_t word = first / 4; word * 4 < first + bytes; ++word) {
      history& found = words_[word & mask_];
      if (found.word != word) found = {word, {}, {}};
      visit(found, mine);
    }
  }

  static bool races(const stamp& earlier, const stamp& mine, const accessor& who) {
    if (earlier.time < who.clock.of(earlier.warp) || (earlier.bytes & mine.bytes) == 0) return false;
    return earlier.warp != mine.warp || (earlier.lane != mine.lane && earlier.lane != accessor::whole_warp);
  }

  [[noreturn]] static void report(const char* deed, const stamp& earlier, const char* other_deed, const accessor& who) {
    const bool is_own_warp = earlier.warp == who.warp;
    fail("race: a thread ", deed, " another ", is_own_warp ? "lane " : "warp ", other_deed, ", with no ",
         is_own_warp ? "__syncwarp" : "barrier", " between them");
  }

  std::vector<history> words_;
  std::size_t mask_;
};

}  // namespace emulator
