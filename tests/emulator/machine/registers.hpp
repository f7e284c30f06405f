#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <vector>

namespace emulator {

inline constexpr std::size_t lanes = 32;

/// A bit for each lane of a warp.
using lane_mask = std::uint32_t;
inline constexpr lane_mask all_lanes = ~lane_mask{0};

template <class T>
using per_lane = std::array<T, lanes>;

inline constexpr per_lane<lane_mask> lane_bits = [] {
  per_lane<lane_mask> bits{};
  for (std::size_t lane = 0; lane < lanes; ++lane) bits[lane] = lane_mask{1} << lane;
  return bits;
}();

template <class Visit>
void for_each_lane(lane_mask chosen, Visit visit) {
  for (; chosen != 0; chosen &= chosen - 1) visit(static_cast<std::size_t>(std::countr_zero(chosen)));
}

/// Constants, addresses of variables and predicates (0 or 1) are all kept in registers, so every operand is one.
struct register_id {
  std::uint32_t row = 0;
  bool is_wide = false;  ///< It has 64 bits, and the next row holds the upper half.
  bool is_predicate = false;
};

/// One warp's registers: rows of 32 bits a lane, which loops over lanes read as vectors.
class register_file {
 public:
  /// Floats start as NaN.
  explicit register_file(std::size_t rows) : rows_(rows) {
    for (row& one : rows_) one.words.fill(~0U);
  }

  /// A type narrower than the register takes its low bits.
  template <class T>
  [[nodiscard]] T get(register_id from, std::size_t lane) const {
    const std::uint32_t low = rows_[from.row].words[lane];
    if constexpr (sizeof(T) == 8) {
      return std::bit_cast<T>(low | std::uint64_t{rows_[from.row + 1].words[lane]} << 32U);
    } else if constexpr (sizeof(T) == 4) {
      return std::bit_cast<T>(low);
    } else {
      return static_cast<T>(low);
    }
  }

  template <class T>
  [[nodiscard]] per_lane<T> get(register_id from) const {
    per_lane<T> values;
    for (std::size_t lane = 0; lane < lanes; ++lane) values[lane] = get<T>(from, lane);
    return values;
  }

  /// The lanes in which a predicate is true.
  [[nodiscard]] lane_mask where(register_id predicate) const {
    lane_mask found = 0;
    for (std::size_t lane = 0; lane < lanes; ++lane) found |= lane_bits[lane] & -rows_[predicate.row].words[lane];
    return found;
  }

  /// An integer narrower than the register is extended as its type says.
  template <class T>
  void set(register_id to, const per_lane<T>& values, lane_mask active) {
    blend(rows_[to.row], active, [&](std::size_t lane) { return bits_of(values[lane]); });
    if (to.is_wide) blend(rows_[to.row + 1], active, [&](std::size_t lane) { return bits_of(values[lane]) >> 32U; });
  }

  template <class T>
  void fill(register_id to, T value, lane_mask active = all_lanes) {
    per_lane<T> values;
    values.fill(value);
    set(to, values, active);
  }

 private:
  struct alignas(64) row {
    per_lane<std::uint32_t> words;
  };

  template <class T>
  static std::uint64_t bits_of(T value) {
    if constexpr (std::is_same_v<T, float>) {
      return std::bit_cast<std::uint32_t>(value);
    } else if constexpr (std::is_same_v<T, double>) {
      return std::bit_cast<std::uint64_t>(value);
    } else {
      return static_cast<std::uint64_t>(value);
    }
  }

  template <class Source>
  static void blend(row& to, lane_mask active, Source source) {
    for (std::size_t lane = 0; lane < lanes; ++lane) {
      const std::uint32_t taken = (active & lane_bits[lane]) != 0 ? ~0U : 0U;
      to.words[lane] = (static_cast<std::uint32_t>(source(lane)) & taken) | (to.words[lane] & ~taken);
    }
  }

  std::vector<row> rows_;
};

}  // namespace emulator
