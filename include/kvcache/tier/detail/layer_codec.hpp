#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/cpu/detail/simd/all.hpp"
#include "kvcache/cpu/instruction_set.hpp"
#include "kvcache/view/detail/pool_description.hpp"

namespace kvcache::detail {

/// Converts one layer of one block between a cache's layout and the stored one, which is `head_major`, with any
/// index plane after the keys and values.
class layer_codec {
 public:
  explicit layer_codec(const layer_description& layer) noexcept
      : layer_(layer),
        heads_(layer.arrays.empty() ? 0 : layer.place.heads.kv_heads),
        block_size_(layer.block_size),
        arrays_(layer.arrays) {}

  [[nodiscard]] std::size_t stored_bytes() const noexcept {
    std::size_t bytes = layer_.stored_bytes;
    for (const index_array& each : layer_.index_arrays) bytes += static_cast<std::size_t>(padded_bytes(each));
    return bytes;
  }

  [[nodiscard]] bool has_index_as_stored() const noexcept {
    bool is_alike = true;
    for_each_index_array([&](const index_array& each, std::int64_t offset) { is_alike &= each.offset == offset; });
    return is_alike;
  }

  /// Copies only what the first `tokens` have written: the rest may be left from another request. Which index entries
  /// those are depends on the block's first `position`.
  void pack(const std::byte* own, std::byte* stored, int tokens, std::int32_t position = 0) const noexcept {
    for_each_index_array([&](const index_array& each, std::int64_t offset) {
      std::memcpy(stored + offset, own + each.offset,
                  static_cast<std::size_t>(each.entry_bytes * layer_.index_entries(position, tokens)));
    });
    for (std::int64_t head = 0; head < heads_; ++head) {
      for (const layer_array& each : arrays_) {
        if (!each.is_staged || tokens == block_size_)
          copy(each, each.own, own, each.stored, stored, head, lesser(tokens, each.tokens));
      }
    }
  }

  void unpack(const std::byte* stored, std::byte* own) const noexcept {
    for_each_index_array([&](const index_array& each, std::int64_t offset) {
      std::memcpy(own + each.offset, stored + offset, static_cast<std::size_t>(each.entry_bytes * index_places()));
    });
    for (std::int64_t head = 0; head < heads_; ++head) {
      // The hardware's prefetcher cannot follow a transposition, so the next head is prefetched here.
      const auto next = reinterpret_cast<std::uintptr_t>(stored + (head + 1) * arrays_[0].stored.head);
      cpu::fetch(next, static_cast<int>(arrays_[0].stored.token * block_size_ / cpu::line_bytes));
      for (const layer_array& each : arrays_) copy(each, each.stored, stored, each.own, own, head, each.tokens);
    }
  }

 private:
  [[nodiscard]] int index_places() const noexcept { return ceil_div(block_size_, layer_.place.index_keys.tokens); }

  [[nodiscard]] std::int64_t padded_bytes(const index_array& array) const noexcept {
    return round_up(array.entry_bytes * index_places(), 16);
  }

  /// Calls `visit(array, its stored offset)`.
  void for_each_index_array(const auto& visit) const noexcept {
    auto offset = static_cast<std::int64_t>(layer_.stored_bytes);
    for (const index_array& each : layer_.index_arrays) {
      visit(each, offset);
      offset += padded_bytes(each);
    }
  }

  /// Both sides have their rows, or groups of rows, one after another.
  template <int Depth>
  static void copy_interleaved(int packs, bool is_to_rows, const std::byte* from, std::byte* to, int tokens) noexcept {
    for (std::int64_t token = 0; token < tokens; token += Depth) {
      const std::int64_t first = token * packs;
      if (is_to_rows) {
        cpu::separate_rows<Depth>(from + first, packs, lesser(Depth, tokens - static_cast<int>(token)), to + first,
                                  packs);
      } else {
        cpu::interleave_rows<Depth>(from + first, packs, packs, to + first);
      }
    }
  }

  static void copy(const layer_array& shape, const layer_array::strides& source, const std::byte* from,
                   const layer_array::strides& target, std::byte* to, std::int64_t head, int tokens) noexcept {
    from += source.offset + head * source.head;
    to += target.offset + head * target.head;
    if (shape.interleaved_tokens == 2) return copy_interleaved<2>(shape.packs, target.pack == 1, from, to, tokens);
    if (shape.interleaved_tokens == 4) return copy_interleaved<4>(shape.packs, target.pack == 1, from, to, tokens);
    const std::int64_t size = shape.element_bytes;
    const std::int64_t row = size * shape.packs;
    if (source.pack != size) return transpose(size, from, source.pack, shape.packs, tokens, to, target.token);
    if (target.pack != size) return transpose(size, from, source.token, tokens, shape.packs, to, target.pack);
    const int together = source.token == row && target.token == row ? tokens : 1;
    for (int token = 0; token < tokens; token += together)
      std::memcpy(to + token * target.token, from + token * source.token, static_cast<std::size_t>(together * row));
  }

  static void transpose(std::int64_t size, const std::byte* from, std::int64_t from_stride, int rows, int columns,
                        std::byte* to, std::int64_t to_stride) noexcept {
    if (size == 1) return transpose<1>(from, from_stride, rows, columns, to, to_stride);
    if (size == 2) return transpose<2>(from, from_stride, rows, columns, to, to_stride);
    if (size == 4) return transpose<4>(from, from_stride, rows, columns, to, to_stride);
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t column = 0; column < columns; ++column)
        std::memcpy(to + column * to_stride + row * size, from + row * from_stride + column * size,
                    static_cast<std::size_t>(size));
    }
  }

  template <std::int64_t Size>
  static void transpose(const std::byte* from, std::int64_t from_stride, int rows, int columns, std::byte* to,
                        std::int64_t to_stride) noexcept {
    using element = cpu::code_group<std::size_t{Size}>;
    auto* kernel = &cpu::portable::transpose_codes<element>;
#ifdef KVCACHE_X86_64
    if (is_supported(instruction_set::avx2)) kernel = &cpu::avx2::transpose_codes<element>;
#elif defined(__aarch64__)
    kernel = &cpu::neon::transpose_codes<element>;
#endif
    for (int first = 0; first < rows; first += cpu::subtile_tokens) {
      const element* starts[cpu::subtile_tokens]{};
      const int count = lesser(cpu::subtile_tokens, rows - first);
      for (int row = 0; row < count; ++row)
        starts[row] = reinterpret_cast<const element*>(from + (first + row) * from_stride);
      kernel(starts, 1, count, columns, reinterpret_cast<element*>(to) + first, to_stride / Size);
    }
  }

  const layer_description& layer_;
  int heads_;
  int block_size_;
  std::span<const layer_array> arrays_;
};

}  // namespace kvcache::detail
