#pragma once

#include <cstddef>
#include <cstdint>
#include <kvcache/cpu/cpu_context.hpp>
#include <span>
#include <vector>

namespace llm {

/// A product a token gives a token the same bits in any batch. One product for all is twice as fast.
enum class rounding : std::uint8_t { same_in_any_batch, fastest };

enum class number_type : std::uint8_t { f32, f16, bf16 };

/// Borrowed weights, [row][column], in the type that they are stored in.
struct matrix {
  const std::byte* data = nullptr;
  number_type type = number_type::f32;
  std::size_t rows = 0;
  std::size_t columns = 0;

  /// Converts rows from `first` on, until `values` is full.
  void read_rows(std::size_t first, std::span<float> values) const;

  /// Makes `output` [token][row] from `input` [token][column]. A token's result does not depend on
  /// the others, not even in its rounding, so batching never changes an answer.
  void multiply(const kvcache::cpu_context& cpu, std::span<const float> input, std::vector<float>& output,
                rounding mode) const;
};

}  // namespace llm
