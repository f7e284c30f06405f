#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/cpu/detail/kernel/key_tile.hpp"
#include "kvcache/cpu/detail/simd/x86_intrinsics.hpp"
#include "kvcache/cpu/detail/x86_features.hpp"
#include "kvcache/view/plane_view.hpp"
#include "kvcache/view/tensor.hpp"

// Each matrix product prefetches the next product's operand, because blocks are too small and scattered for the
// hardware to predict. The operand is cut into *prefetch steps* of a few cache lines, and the product issues one in
// each iteration of its loop. Addresses are integers, because they may lie outside any object.

namespace kvcache::detail::cpu {

inline constexpr int line_bytes = 64;

/// Prefetches into the outer caches, which keep more reads in flight than L1. Always inlined, or g++ would drop the
/// call as having no effect.
[[KVCACHE_ALWAYS_INLINE]] inline void fetch([[maybe_unused]] std::uintptr_t address) noexcept {
#if defined(__GNUC__) || defined(__clang__)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 1);  // NOLINT(performance-no-int-to-ptr)
#elif defined(KVCACHE_X86_64)
  _mm_prefetch(reinterpret_cast<const char*>(address), _MM_HINT_T2);
#endif
}

/// Prefetches into L1, for a few scattered lines that will be read soon.
[[KVCACHE_ALWAYS_INLINE]] inline void fetch_near([[maybe_unused]] std::uintptr_t address) noexcept {
#if defined(__GNUC__) || defined(__clang__)
  __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
#elif defined(KVCACHE_X86_64)
  _mm_prefetch(reinterpret_cast<const char*>(address), _MM_HINT_T0);
#endif
}

/// Prefetches `lines` cache lines that are `gap` bytes apart, and always at least one. The usual counts, 1 and 2, take
/// no loop.
[[KVCACHE_ALWAYS_INLINE]] inline void fetch(std::uintptr_t address, int lines,
                                            std::uintptr_t gap = line_bytes) noexcept {
  fetch(address);
  if (lines > 1) fetch(address + gap);
  for (int line = 2; line < lines; ++line) fetch(address + static_cast<std::uintptr_t>(line) * gap);
}

/// The address of one prefetch step: `offset` bytes into one piece of the tile.
struct prefetch_step {
  std::uint32_t piece;
  std::uint32_t offset;
};

/// A busy memory system drops prefetches, so a product with time to spare issues each again this many steps later.
inline constexpr int retry_lag = 8;

/// The prefetch steps that remain to be issued for one tile.
struct prefetch_list {
  const std::uintptr_t* starts = nullptr;
  const prefetch_step* next = nullptr;
  const prefetch_step* end = nullptr;
  int lines = 0;  ///< Cache lines in each step.
  std::uintptr_t gap = line_bytes;
  bool is_near = false;  ///< Whether `issue_pairs` fetches into L1.

  [[KVCACHE_ALWAYS_INLINE]] void fetch_at(const prefetch_step& step, int count) const noexcept {
    fetch(starts[step.piece] + step.offset, count, gap);
  }
  template <int Rows>
  [[KVCACHE_ALWAYS_INLINE]] void issue(const prefetch_step* step, int count) const noexcept {
    if constexpr (Rows == 1) fetch_at(step[-retry_lag], count);
    fetch_at(*step, count);
  }
  /// Issues `Count` steps of two cache lines each, if that many remain. Returns the next step to issue.
  template <int Count>
  [[nodiscard, KVCACHE_ALWAYS_INLINE]] const prefetch_step* issue_pairs(const prefetch_step* step) const noexcept {
    if (step + Count > end) return step;
    is_near ? fetch_pairs<Count, true>(step) : fetch_pairs<Count, false>(step);
    return step + Count;
  }
  template <int Count, bool IsNear>
  [[KVCACHE_ALWAYS_INLINE]] void fetch_pairs(const prefetch_step* step) const noexcept {
    const std::uintptr_t address = starts[step->piece] + step->offset;
    if constexpr (IsNear) {
      fetch_near(address);
      fetch_near(address + gap);
    } else {
      fetch(address, 2, gap);
    }
    if constexpr (Count > 1) fetch_pairs<Count - 1, IsNear>(step + 1);
  }
  [[KVCACHE_ALWAYS_INLINE]] void fetch_some(int count) noexcept {
    for (; count > 0 && next < end; --count) fetch_at(*next++, lines);
  }
  /// Removes the first of `parts` equal parts of the list, and returns it.
  [[nodiscard]] prefetch_list split_off(int parts) noexcept {
    const prefetch_step* const first = std::exchange(next, next + static_cast<int>(end - next) / parts);
    return {starts, first, next, lines, gap};
  }
};

/// Prefetches every cache line of an array.
template <class T>
[[KVCACHE_ALWAYS_INLINE]] inline void fetch_all(const T* first, int count) noexcept {
  const auto begin = reinterpret_cast<std::uintptr_t>(first);
  const std::uintptr_t end = begin + static_cast<std::size_t>(count) * sizeof(T);
  for (std::uintptr_t line = begin - begin % line_bytes; line < end; line += line_bytes) fetch(line);
}

/// Prefetches elements of an engine's tensor. They may lie past its end.
[[KVCACHE_ALWAYS_INLINE]] inline void fetch_elements(const shaped_tensor<const void>& tensor, std::int64_t first,
                                                     int count) noexcept {
  const int size = tensor.type == element_type::f32 ? 4 : 2;
  fetch(reinterpret_cast<std::uintptr_t>(tensor.data) + static_cast<std::uintptr_t>(first * size),
        count * size / line_bytes + 1);
}

/// One of vLLM's layouts follows each token's key with its value. Prefetching every other row is slow, so with that
/// layout the keys' prefetcher takes the first half of a piece's bytes, and the values' prefetcher the second.
enum class row_order : std::uint8_t { apart, before_values, after_keys };

template <class Layer>
[[nodiscard]] bool has_alternating_rows([[maybe_unused]] const Layer& layer) noexcept {
  if constexpr (std::is_same_v<decltype(layer.first), decltype(layer.second)> && !Layer::storage::is_latent) {
    const std::int64_t row_size = layer.first.packs();
    return layer.first.strides.token == 2 * row_size && layer.second.codes == layer.first.codes + row_size;
  }
  return false;
}

/// Whether a token's heads lie side by side, so that one head's rows are far apart.
template <class Format>
[[nodiscard]] bool is_token_major(const plane_view<Format>& plane) noexcept {
  return plane.strides.channel == 1 && plane.strides.head == std::int64_t{plane.packs()} * packing<Format>::pack_size &&
         plane.strides.token > plane.strides.head;
}

/// How many tokens of a tile are sure to be adjacent in memory. 0 with a table of cells, where it varies by tile.
template <class Layer>
[[nodiscard]] int run_tokens(const Layer& layer) noexcept {
  return lists_cells<decltype(layer.table)> ? 0 : lesser(layer.block_size & -layer.block_size, tile_tokens);
}

/// How a work item's keys lie in the pool, and so how they are best fetched.
enum class key_spread : std::uint8_t {
  whole_blocks,
  listed,      ///< They may lie anywhere, and are fetched as cells are.
  short_runs,  ///< They are listed, and their codes so small that a run has only a few lines of each plane.
};

/// Cuts a tile of one plane into prefetch steps, one for each loop iteration of the product that will issue them.
/// Listing the steps beforehand keeps branches on the layout out of that loop.
template <class Format>
class prefetcher {
 public:
  /// `buffer` must have room for `retry_lag` + 2 × `steps` + `tile_tokens` steps.
  prefetcher(const plane_view<Format>& plane, row_order order, int run_tokens, int steps,
             prefetch_step* buffer) noexcept
      : plane_(plane),
        row_size_(greater(std::int64_t{plane.packs()} * packing<Format>::pack_size, 1)),  // a rotary plane may be empty
        // A block of transposed keys has no rows, but as many bytes.
        token_size_(plane.strides.token < row_size_ ? row_size_ : plane.strides.token),
        order_(order),
        run_tokens_(run_tokens),
        product_steps_(steps),
        steps_(buffer + retry_lag) {
    std::fill_n(buffer, retry_lag, prefetch_step{});
  }
  prefetcher(const prefetcher&) = delete;
  prefetcher& operator=(const prefetcher&) = delete;
  ~prefetcher() = default;

  [[nodiscard]] prefetch_step* buffer_end() const noexcept {
    return steps_ + 2 * std::int64_t{product_steps_} + tile_tokens;
  }

  /// Makes later lists fetch the rows of `heads` adjacent heads whole. A tile is then fetched in that many shares.
  void start(int heads, key_spread spread) noexcept {
    if (heads == heads_ && spread == spread_) return;
    heads_ = heads;
    spread_ = spread;
    has_cells_ = spread != key_spread::whole_blocks || run_tokens_ == 0;
    piece_tokens_ = has_cells_ ? subtile_tokens : run_tokens_;
    pieces_ = tile_tokens / piece_tokens_;
    list_steps();
  }

  /// The steps that fetch one `share` of a tile, for the joined heads from `head` on. Valid until the next call.
  [[nodiscard, KVCACHE_ALWAYS_INLINE]] const prefetch_list& list_for(int head, int share,
                                                                     const key_tile& tile) noexcept {
    return has_cells_ ? list_for_cells(head, share, tile) : list_for_blocks(head, share, tile);
  }

 private:
  static constexpr std::int64_t code_bytes = sizeof(typename packing<Format>::stored);

  [[nodiscard, KVCACHE_ALWAYS_INLINE]] const prefetch_list& list_for_blocks(int head, int share,
                                                                            const key_tile& tile) noexcept {
    std::int64_t shift = order_ == row_order::after_keys ? (piece_tokens_ - 1) * row_size_ : 0;
    if (share != 0) shift += share * piece_tokens_ / heads_ * token_size_ + share * piece_tokens_ % heads_ * row_size_;
    const int stride = greater(1, piece_tokens_ / subtile_tokens);
    [[maybe_unused]] block_id previous = no_block;
    for (int index = 0; index < pieces_; ++index) {
      const tile_piece& piece = tile.pieces()[lesser(index * stride, tile.piece_count - 1)];
      const int offset = piece.offset & -piece_tokens_;
      const std::uintptr_t start = address_of(piece.block, head, offset * token_step_ + shift);
      starts_[index] = start;
      if (start % line_bytes != 0) fetch(start + static_cast<std::size_t>(piece_tokens_ * row_size_ * code_bytes) - 1);
      if constexpr (scaled_format<Format> || staged_format<Format>) {
        if (staged_format<Format> && std::exchange(previous, piece.block) == piece.block) continue;
        const std::int64_t first = plane_.scale_strides.at(piece.block, head + share, offset);
        fetch_all(plane_.scales + first, staged_format<Format> ? plane_.width : piece_tokens_);
        if constexpr (staged_format<Format>) fetch_all(plane_.centres + first, plane_.width);
      }
    }
    return list_;
  }

  [[KVCACHE_NOINLINE]] void list_steps() noexcept {
    const int steps = product_steps_;
    const std::int64_t run_bytes = heads_ * row_size_ * code_bytes;
    const std::int64_t bytes = ceil_div(tile_tokens * row_size_ * code_bytes, steps);
    list_ = {starts_, steps_, steps_ + steps, static_cast<int>(ceil_div(bytes, line_bytes))};
    const bool is_sliced = has_cells_ && plane_.strides.token < row_size_ && plane_.strides.channel > piece_tokens_;
    token_step_ = is_sliced ? plane_.strides.token : token_size_;
    list_.is_near = spread_ == key_spread::short_runs;
    if (has_cells_ && piece_tokens_ == 1) return list_steps_by_cell(run_bytes, bytes);
    is_sliced ? list_steps_by_slice() : list_steps_by_row(run_bytes, bytes);
    if (spread_ == key_spread::short_runs) shuffle_steps();
  }

  /// The pieces take turns, but AMD's CPUs fetch listed pieces faster one after another.
  void list_steps_by_row(std::int64_t run_bytes, std::int64_t bytes) noexcept {
    const int steps = product_steps_;
    const bool take_turns = spread_ == key_spread::whole_blocks || (spread_ == key_spread::listed && x86().is_intel) ||
                            steps % pieces_ != 0;
    const std::int64_t gap = order_ == row_order::apart ? token_size_ * code_bytes - run_bytes : 0;
    std::int64_t offset = 0;
    std::int64_t run_end = run_bytes;
    for (int step = 0; step < steps; offset += bytes) {
      for (; offset >= run_end; run_end += gap + run_bytes) offset += gap;
      for (int piece = 0; piece < pieces_ && step < steps; ++piece, ++step) {
        steps_[take_turns ? step : (piece * steps + step) / pieces_] = {static_cast<std::uint32_t>(piece),
                                                                        static_cast<std::uint32_t>(offset)};
      }
    }
  }

  /// For a subtile of transposed keys in a longer block: it has a slice of each group of channels, which is fetched as
  /// one line.
  void list_steps_by_slice() noexcept {
    const std::int64_t group_bytes = plane_.strides.channel * plane_.strides.token * code_bytes;
    const std::int64_t end = row_size_ * plane_.strides.channel * code_bytes;
    const std::int64_t gap = greater(group_bytes, line_bytes);
    prefetch_step* step = steps_;
    for (int piece = 0; piece < pieces_; ++piece) {
      for (std::int64_t offset = 0; offset < end && step < buffer_end(); offset += gap * list_.lines)
        *step++ = {static_cast<std::uint32_t>(piece), static_cast<std::uint32_t>(offset)};
    }
    list_.gap = static_cast<std::uintptr_t>(gap);
    end_list(step);
  }

  /// Lines that are fetched in order start the hardware's prefetchers, which then run on past a short run's end.
  void shuffle_steps() noexcept {
    constexpr std::int64_t golden_ratio = 40'503;  // in 16 bits
    const std::int64_t count = list_.end - steps_;
    for (std::int64_t index = 1; index < count; ++index)
      std::swap(steps_[index], steps_[(index * golden_ratio >> 8) % (index + 1)]);
  }

  /// A product may issue all its steps without looking at the list's end.
  void end_list(prefetch_step* step) noexcept {
    list_.end = step;
    for (; step < steps_ + product_steps_; ++step) *step = {};
  }

  /// For scattered cells: each share fetches the whole joined rows of some of the tile's tokens. A row may start
  /// anywhere in a cache line, so this can list more steps than the product has iterations.
  void list_steps_by_cell(std::int64_t run_bytes, std::int64_t bytes) noexcept {
    const std::int64_t span = run_bytes + (token_size_ * code_bytes % line_bytes == 0 ? 0 : line_bytes - 1);
    prefetch_step* step = steps_;
    for (std::int64_t offset = 0; offset < span; offset += bytes) {
      for (int token = 0; token < ceil_div(tile_tokens, heads_) && step < buffer_end(); ++token)
        *step++ = {static_cast<std::uint32_t>(token), static_cast<std::uint32_t>(offset)};
    }
    end_list(step);
  }

  /// Cells are fetched a subtile at a time if they are adjacent, and else one by one.
  [[KVCACHE_NOINLINE]] const prefetch_list& list_for_cells(int head, int share, const key_tile& tile) noexcept {
    const int piece_tokens = tile.piece_count > tile_subtiles ? 1 : subtile_tokens;
    if (std::exchange(piece_tokens_, piece_tokens) != piece_tokens) list_steps();
    if (piece_tokens != 1) return list_for_blocks(head, share, tile);
    if (share == 0) {
      for (const tile_piece& piece : tile.pieces()) {
        for (int token = 0; token < piece.tokens; ++token)
          starts_[piece.column + token] = address_of(piece.block, head, (piece.offset + token) * token_step_);
      }
    }
    const int tokens = ceil_div(tile_tokens, heads_);
    list_.starts = starts_ + lesser(share * tokens, tile_tokens - tokens);
    return list_;
  }

  [[nodiscard]] std::uintptr_t address_of(block_id block, int head, std::int64_t codes) const noexcept {
    return reinterpret_cast<std::uintptr_t>(plane_.codes + plane_.strides.at(block, head, 0)) +
           static_cast<std::uintptr_t>(codes * code_bytes);
  }

  const plane_view<Format>& plane_;
  std::int64_t row_size_;
  std::int64_t token_size_;
  row_order order_;
  int run_tokens_;
  std::int64_t token_step_ = 0;  // from one piece's start to the next in its block, ÷ their tokens
  key_spread spread_ = key_spread::whole_blocks;
  bool has_cells_ = false;
  int piece_tokens_ = 0;  // here a piece is all that a tile has of one block
  int pieces_ = 0;        // of a full tile
  int heads_ = 0;
  int product_steps_;
  prefetch_step* steps_;
  prefetch_list list_;
  std::uintptr_t starts_[tile_tokens]{};
};

}  // namespace kvcache::detail::cpu
