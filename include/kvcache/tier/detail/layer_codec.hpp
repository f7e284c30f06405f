#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/cpu/detail/simd/all.hpp"
#include "kvcache/cpu/instruction_set.hpp"
#include "kvcache/view/detail/pool_layout.hpp"

namespace kvcache::detail {

/// Converts one layer of one block between a cache's layout and the stored one, which is `head_major`.
class layer_codec {
 public:
  template <class Storage>
  layer_codec(const model_shape& model, int block_size, block_layout layout, Storage /*storage*/)
      : heads_(model.kv_heads), block_size_(block_size) {
    const pool_layout<Storage> own(model, 1, block_size, layout);
    const pool_layout<Storage> stored(model, 1, block_size, block_layout::head_major);
    own_bytes_ = static_cast<std::size_t>(own.layer_bytes());
    stored_bytes_ = static_cast<std::size_t>(stored.layer_bytes());
    is_stored_layout_ = layout == block_layout::head_major;
    std::vector<std::byte> origin(greater(own_bytes_, stored_bytes_) + 1);
    add_plane(own.first_plane(origin.data()), stored.first_plane(origin.data()), origin.data());
    add_plane(own.second_plane(origin.data()), stored.second_plane(origin.data()), origin.data());
  }

  [[nodiscard]] std::size_t own_bytes() const noexcept { return own_bytes_; }
  [[nodiscard]] std::size_t stored_bytes() const noexcept { return stored_bytes_; }
  [[nodiscard]] bool is_stored_layout() const noexcept { return is_stored_layout_; }

  /// Copies only what the first `tokens` have written: the rest may be left from another request.
  void pack(const std::byte* own, std::byte* stored, int tokens) const noexcept {
    for (std::int64_t head = 0; head < heads_; ++head) {
      for (const array& each : arrays_) {
        if (!each.is_staged || tokens == block_size_)
          copy(each, each.own, own, each.stored, stored, head, lesser(tokens, each.tokens));
      }
    }
  }

  void unpack(const std::byte* stored, std::byte* own) const noexcept {
    for (std::int64_t head = 0; head < heads_; ++head) {
      // A transposition reads in an order that the hardware does not foresee.
      const auto next = reinterpret_cast<std::uintptr_t>(stored + (head + 1) * arrays_[0].stored.head);
      cpu::fetch(next, static_cast<int>(arrays_[0].stored.token * block_size_ / cpu::line_bytes));
      for (const array& each : arrays_) copy(each, each.stored, stored, each.own, own, head, each.tokens);
    }
  }

 private:
  /// In bytes.
  struct place {
    std::int64_t offset;
    std::int64_t head;
    std::int64_t token;
    std::int64_t pack;
  };

  /// [head][token][pack], of codes, scales, steps or centres.
  struct array {
    std::int64_t element_bytes;
    int tokens;
    int packs;
    bool is_staged;  // and so written only when its block is full
    place own;
    place stored;
    int interleaved_tokens = 1;  // in `own`
  };

  template <class Format>
  void add_plane(const plane_view<Format>& own, const plane_view<Format>& stored, const std::byte* origin) {
    const auto add = [&](auto field, auto strides, int tokens, int packs) {
      constexpr std::int64_t size = sizeof(*(own.*field));
      const auto place_in = [&](const plane_view<Format>& plane) {
        const plane_strides& steps = plane.*strides;
        return place{reinterpret_cast<const std::byte*>(plane.*field) - origin, steps.head * size, steps.token * size,
                     steps.channel * size};
      };
      arrays_.push_back({size, tokens, packs, staged_format<Format>, place_in(own), place_in(stored)});
    };
    using view = plane_view<Format>;
    add(&view::codes, &view::strides, block_size_, own.packs() * packing<Format>::pack_size);
    if (own.is_interleaved) note_interleaving(arrays_.back(), interleave_depth<Format>);
    if constexpr (scaled_format<Format>) add(&view::scales, &view::scale_strides, block_size_, 1);
    if constexpr (staged_format<Format>) {
      add(&view::scales, &view::scale_strides, 1, own.width);
      add(&view::centres, &view::scale_strides, 1, own.width);
    }
  }

  /// Interleaved keys are transposed ones with wider elements.
  static void note_interleaving(array& codes, int depth) noexcept {
    if (!codes.is_staged) {
      codes.interleaved_tokens = depth;
      return;
    }
    codes.element_bytes = depth;
    codes.packs /= depth;
    codes.own.pack *= depth;
    codes.stored.pack *= depth;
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

  static void copy(const array& shape, const place& source, const std::byte* from, const place& target, std::byte* to,
                   std::int64_t head, int tokens) noexcept {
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

  int heads_;
  int block_size_;
  std::size_t own_bytes_ = 0;
  std::size_t stored_bytes_ = 0;
  bool is_stored_layout_ = false;
  std::vector<array> arrays_;
};

}  // namespace kvcache::detail
