#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kvcache/cpu/kernel/key_tile.hpp"
#include "kvcache/view/plane_view.hpp"

namespace kvcache::detail::cpu {

/// Fetches a plane's next operand from memory, a little at a time, while a product reads this one. Blocks are
/// scattered and small, so the hardware cannot guess them. Each piece of the tile is a stream of its own. It
/// fills the outer caches, which keep more reads in flight than the first.
class prefetcher {
 public:
  /// Fetches nothing.
  prefetcher() noexcept : start_{} {}

  /// Spreads one head of `tile` over `work`, in the units of `advance`.
  template <class Format>
  prefetcher(const plane_view<Format>& plane, int head, const key_tile& tile, std::int64_t work) noexcept
      : line_cost_(work * line_bytes) {
    constexpr std::int64_t code_bytes = sizeof(*plane.codes);
    const plane_strides& strides = plane.strides;
    const std::int64_t row_size = std::int64_t{plane.units()} * packing<Format>::unit_size;
    // The pieces of a block of transposed keys are interleaved, so each takes its share of the block.
    const bool is_dense = strides.channel == 1 ? strides.token == row_size : strides.token == 1;
    if (tile.empty() || strides.channel > (is_dense ? tile_tokens : 1)) return;

    int tokens = 0;
    std::uintptr_t misalignment = 0;
    streams_ = round_up(tile.piece_count, together);
    for (int index = 0; index < streams_; ++index) {
      const tile_piece& piece = tile.pieces()[std::min(index, tile.piece_count - 1)];
      if (scaled_format<Format> || piece.offset == 0) fetch_scales(plane, piece, head);
      start_[index] = reinterpret_cast<std::uintptr_t>(plane.row(piece.block, head, 0) +
                                                       piece.offset * (is_dense ? row_size : strides.token));
      misalignment |= start_[index] % line_bytes;
      tokens = std::max(tokens, piece.tokens);
    }
    run_bytes_ = round_up((is_dense ? tokens : 1) * row_size * code_bytes + (misalignment != 0 ? line_bytes : 0), line_bytes);
    run_stride_ = is_dense ? 0 : strides.token * code_bytes;
    stream_bytes_ = run_bytes_ * (is_dense ? 1 : tokens);
  }

  /// Fetches the share of `work`.
  [[gnu::always_inline]] void advance(std::int64_t work) noexcept {
    for (owed_ += work * stream_bytes_; owed_ > 0; owed_ -= line_cost_) {
      const auto offset = static_cast<std::uintptr_t>(run_start_ + in_run_);
      for (int first = 0; first < streams_; first += together) {
#pragma GCC unroll 4
        for (int index = 0; index < together; ++index) fetch(start_[first + index] + offset);
      }
      in_run_ += line_bytes;
      if (in_run_ < run_bytes_) continue;
      in_run_ = 0;
      run_start_ += run_stride_;
    }
  }

 private:
  static constexpr std::int64_t line_bytes = 64;
  static constexpr int together = 4;

  /// Always inlined, or g++ would drop the call as having no effect.
  template <class Format>
  [[gnu::always_inline]] static void fetch_scales([[maybe_unused]] const plane_view<Format>& plane,
                                                  [[maybe_unused]] const tile_piece& piece,
                                                  [[maybe_unused]] int head) noexcept {
    if constexpr (scaled_format<Format> || staged_format<Format>) {
      const std::int64_t first = plane.scale_strides.at(piece.block, head, piece.offset);
      const int last = (staged_format<Format> ? plane.width : piece.tokens) - 1;
      constexpr int step = line_bytes / sizeof(*plane.scales);
      for (int i = 0; i < last + step; i += step) {
        fetch(reinterpret_cast<std::uintptr_t>(plane.scales + first + std::min(i, last)));
        if constexpr (staged_format<Format>)
          fetch(reinterpret_cast<std::uintptr_t>(plane.centres + first + std::min(i, last)));
      }
    }
  }

  /// An integer, because the address may lie outside any object.
  [[gnu::always_inline]] static void fetch([[maybe_unused]] std::uintptr_t address) noexcept {
#if defined(__GNUC__)
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 1);  // NOLINT(performance-no-int-to-ptr)
#endif
  }

  // A stream is one run of memory, or one for each token.
  std::uintptr_t start_[tile_tokens];
  int streams_ = 0;
  std::int64_t stream_bytes_ = 0;
  std::int64_t run_bytes_ = 0;
  std::int64_t run_stride_ = 0;

  std::int64_t line_cost_ = 0;
  std::int64_t owed_ = 0;
  std::int64_t run_start_ = 0;
  std::int64_t in_run_ = 0;
};

}  // namespace kvcache::detail::cpu
