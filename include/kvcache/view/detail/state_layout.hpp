#pragma once

// A sequence's states, of all layers, lie in a few blocks of the pool, which are called its parts. No row crosses the
// end of a part, and each starts at a multiple of its own size.

#include <cstdint>
#include <span>

#include "kvcache/core/layer_groups.hpp"

namespace kvcache::detail {

/// Every step lists the parts of its sequences' states, so blocks are made large enough to need no more than this.
inline constexpr int max_state_parts = 1024;

[[nodiscard]] constexpr std::int64_t widest_state_row(std::span<const layer_place> places) noexcept {
  int widest = 0;
  for (const layer_place& place : places)
    widest = greater(widest, greater(place.recurrent.row_bytes, place.convolution.row_bytes));
  return widest;
}

/// Gives each state its place, in layer order, and returns the number of parts. A block must hold the widest row.
constexpr std::int64_t place_states(std::span<layer_place> places, std::int64_t block_bytes) noexcept {
  std::int64_t part = 0;
  std::int64_t used = 0;  // bytes of that part
  const auto append = [&](state_shape shape) -> state_place {
    if (shape.rows == 0) return {};
    const std::int64_t block_rows = lesser(block_bytes / shape.row_bytes, INT32_MAX / 2);
    std::int64_t row = ceil_div(used, shape.row_bytes);
    if (row >= block_rows) {
      ++part;
      row = 0;
    }
    const state_place first{static_cast<int>(lesser(part, INT32_MAX)), static_cast<int>(row),
                            static_cast<int>(block_rows)};
    const std::int64_t last = row + shape.rows - 1;
    part += last / block_rows;
    used = (last % block_rows + 1) * shape.row_bytes;
    return first;
  };
  for (layer_place& place : places) {
    place.recurrent_at = append(place.recurrent);
    place.convolution_at = append(place.convolution);
  }
  return used == 0 ? 0 : part + 1;
}

/// Whether the states fit in so many blocks of that size. It moves their places.
[[nodiscard]] constexpr bool states_fit(std::span<layer_place> places, std::int64_t block_bytes, int parts) noexcept {
  return block_bytes >= widest_state_row(places) && place_states(places, block_bytes) <= parts;
}

/// `block_bytes` if the states fit in `parts` such blocks, and else the fewest whole cache lines with which they do.
[[nodiscard]] constexpr std::int64_t bytes_to_fit_states(std::span<layer_place> places, std::int64_t block_bytes,
                                                         int parts) {
  constexpr std::int64_t line = 64;
  if (states_fit(places, block_bytes, parts)) return block_bytes;
  std::int64_t too_few = block_bytes / line;
  std::int64_t enough = too_few + 1;
  for (; !states_fit(places, enough * line, parts); enough *= 2) {
    require(enough < std::int64_t{1} << 48U, "the states do not fit in state_parts (", parts, ") blocks of any size");
    too_few = enough;
  }
  while (enough - too_few > 1) {
    const std::int64_t middle = too_few + (enough - too_few) / 2;
    (states_fit(places, middle * line, parts) ? enough : too_few) = middle;
  }
  return enough * line;
}

}  // namespace kvcache::detail
