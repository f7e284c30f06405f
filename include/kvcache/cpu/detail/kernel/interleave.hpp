#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/cpu/detail/kernel/key_tile.hpp"

// Copies between a few rows of codes and their interleaved form. `columns` is a multiple of 16. The inner loops have a
// fixed length, so compilers turn them into shuffles that every CPU has. They are never inlined, so that
// all callers share one copy.

namespace kvcache::detail::cpu {

/// A few adjacent codes, to be moved as one.
template <std::size_t Size>
struct [[KVCACHE_GNU_ONLY(gnu::may_alias)]] code_group {
  std::byte bytes[Size];
};

/// to[column × Depth + row] = rows[row × stride + column]
template <int Depth, class Code>
[[KVCACHE_NOINLINE]] void interleave_rows(const Code* rows, std::int64_t stride, int columns, Code* to) noexcept {
  using bits = std::conditional_t<sizeof(Code) == 1, std::uint8_t, std::uint16_t>;
  for (std::int64_t first = 0; first < columns; first += subtile_tokens) {
    bits apart[std::size_t{Depth}][subtile_tokens];
    bits together[std::size_t{Depth} * subtile_tokens];
#pragma GCC unroll 4
    for (int row = 0; row < Depth; ++row) std::memcpy(apart[row], rows + row * stride + first, sizeof apart[row]);
    for (int column = 0; column < subtile_tokens; ++column) {
#pragma GCC unroll 4
      for (int row = 0; row < Depth; ++row) together[column * Depth + row] = apart[row][column];
    }
    std::memcpy(static_cast<void*>(to + first * Depth), together, sizeof together);
  }
}

/// The inverse, for the first `count` rows of bytes.
template <int Depth, class Code>
[[KVCACHE_NOINLINE]] void separate_rows(const Code* from, int columns, int count, Code* rows,
                                        std::int64_t stride) noexcept {
  for (std::int64_t first = 0; first < columns; first += subtile_tokens) {
    std::uint8_t apart[std::size_t{Depth}][subtile_tokens];
    std::uint8_t together[std::size_t{Depth} * subtile_tokens];
    std::memcpy(together, from + first * Depth, sizeof together);
    for (int column = 0; column < subtile_tokens; ++column) {
#pragma GCC unroll 4
      for (int row = 0; row < Depth; ++row) apart[row][column] = together[column * Depth + row];
    }
    for (int row = 0; row < count; ++row) std::memcpy(rows + row * stride + first, apart[row], sizeof apart[row]);
  }
}

}  // namespace kvcache::detail::cpu
