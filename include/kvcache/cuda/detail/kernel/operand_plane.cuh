#pragma once

#include <cstdint>
#include <type_traits>

#include "kvcache/cuda/detail/kernel/shared_plane.cuh"
#include "kvcache/storage/floats.hpp"

namespace kvcache::detail::cuda {

/// One step's keys or values as 16-bit operands, which the whole thread block converts from their codes once. Tokens'
/// scales are kept separately, since code × scale might not fit in 16 bits.
template <tensor_core_format Format, int Width, int Keys>
struct operand_plane {
  using operand = operands<Format>;
  using stored_type = shared_plane<Format, Width, Keys>;

  shared_plane<std::conditional_t<std::is_same_v<typename operand::type, half>, f16, bf16>, Width, Keys> numbers;
  float scales[scaled_format<Format> ? Keys : 4];  ///< 0 for an absent key.

  /// Converts subtile `index` with `Threads` threads, each of which keeps to its own 8 bytes of the rows.
  template <int Threads>
  __device__ void convert(stored_type& stored, int index, const subtile& keys, int width) noexcept {
    const unsigned thread = threadIdx.x % Threads;
    if constexpr (scaled_format<Format>) {
      const int key = index * subtile_keys + static_cast<int>(thread);
      if (thread < subtile_keys) scales[key] = keys.has(key % subtile_keys) ? stored.scale(key) : 0;
    }
    constexpr unsigned columns = Width / 8 / operand::fields;
    constexpr unsigned across = row_threads<columns, Threads>;
    const unsigned field_columns = static_cast<unsigned>(width) / 8 / operand::fields;
#pragma unroll
    for (unsigned first = 0; first < columns; first += across) {
      const unsigned column = first + thread % across;
      // If the head is narrower than `Width`, the zero codes past its end fill the chunks that no channel uses.
      unsigned targets[operand::fields];
      [[maybe_unused]] range_pair ranges[operand::fields][4];
#pragma unroll
      for (unsigned field = 0; field < operand::fields; ++field) {
        targets[field] = column < field_columns ? field * field_columns + column : operand::fields * column + field;
        if constexpr (staged_format<Format>)
          stored.read_ranges(ranges[field], index, static_cast<int>(8 * (field * columns + column)));
      }
#pragma unroll
      for (unsigned down = 0; down < subtile_keys; down += Threads / across) {
        if (Threads / across > subtile_keys && thread / across >= subtile_keys) break;
        convert_row(stored, index * subtile_keys, down + thread / across, column, targets, ranges);
      }
    }
  }

 private:
  template <unsigned Columns, unsigned Threads>
  static constexpr unsigned row_threads = std::gcd(Columns, Threads);

  __device__ void convert_row(stored_type& stored, unsigned first_row, unsigned row, unsigned column,
                              [[maybe_unused]] const unsigned (&targets)[operand::fields],
                              [[maybe_unused]] const range_pair (&ranges)[operand::fields][4]) noexcept {
    if constexpr (operand::packing == 1) {
      numbers.codes.at(first_row + row, column) = stored.codes.at(first_row + row, column);
    } else {
      const uint2 words = reinterpret_cast<const uint2*>(&stored.codes.at(row, column / 2) +
                                                         first_row * stored_type::chunks)[column % 2];
#pragma unroll
      for (int field = 0; field < operand::fields; ++field) {
        vector<std::uint32_t, 4> pairs;
#pragma unroll
        for (unsigned i = 0; i < 4; ++i) {
          pairs.at[i] = operand::pair(i < 2 ? words.x : words.y, i % 2 * 2, i % 2 * 2 + 1, field);
          if constexpr (staged_format<Format>) pairs.at[i] = ranges[field][i].decode(pairs.at[i]);
        }
        (&numbers.codes.at(row, targets[field]))[first_row * (Width / 8)] = bit_cast<uint4>(pairs);
      }
    }
  }
};

}  // namespace kvcache::detail::cuda
