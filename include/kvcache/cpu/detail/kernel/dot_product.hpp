#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "kvcache/cpu/detail/kernel/prefetcher.hpp"
#include "kvcache/cpu/detail/kernel/scalar_write.hpp"
#include "kvcache/cpu/detail/kernel/tile_operands.hpp"
#include "kvcache/storage/floats.hpp"
#include "kvcache/storage/int4.hpp"
#include "kvcache/storage/int8.hpp"

// What the kernel hands to a CPU's dot-product instructions. They come with extensions of an instruction set, so they
// are called through a pointer, and the rest of the kernel is not compiled again for each.

namespace kvcache::detail::cpu {

/// A *panel* is this many adjacent columns, which a dot-product kernel sums in one pass.
inline constexpr int panel_columns = 2 * subtile_tokens;
inline constexpr int tile_panels = tile_tokens / panel_columns;
/// The widest keys that `suits_dot_products` allows.
inline constexpr int max_dot_rows = 512;

/// A byte of two 4-bit codes.
struct nibble_pair {
  std::int8_t byte;
};

template <class Code>
concept integer_code = one_of<Code, std::int8_t, nibble_pair>;

/// How many consecutive rows are interleaved, so that one instruction can sum their codes in each column.
template <class Code>
inline constexpr int dot_depth = std::is_same_v<Code, nibble_pair> ? 4 : 2;

/// One matrix product: sums = corrections × sums + factors · (codes × scales + centres). For keys, the *factors* are
/// the queries, a row of codes is a pack, and a column is a token. For values, the factors are the softmax weights, a
/// row is a token, and a column is a pack. Codes are [row ÷ depth][column][depth].
struct dot_product {
  const void* starts[tile_subtiles];  ///< The first code of each panel of keys, or of each subtile of values.
  std::int64_t row_stride;            ///< The distance from one group of rows to the next, ÷ depth.
  int packs;                          ///< In a head. For a `scaled_group_format`: the bytes of codes in one group.

  /// For integer codes: each panel's steps and then its centres, or the values' scales.
  const float* scales[tile_subtiles];
  const float* column_scales;  ///< For a group of keys' channels, which has no steps or centres: each token's scale.
  float factor_scale;          ///< For bf16 codes: the factors are bf16 numbers times this.

  int queries;
  std::int64_t query_stride;  ///< Of `factors` for keys, or `sums` for values. The other array's is `tile_tokens`.
  const float* factors;       ///< [query][row]
  float* sums;                ///< [query][column]
  const float* corrections;   ///< For values: [query][widest_vector]
  bool adds;                  ///< For keys: whether to add to `sums`, and not overwrite them.
  /// For staged keys: each panel is only one subtile, and is left out if its start is null.
  bool has_narrow_panels = false;

  void* memory;  ///< Scratch, aligned to a cache line, with room for a tile of floats.
};

using dot_kernel = void (*)(const dot_product& task, const prefetch_list& ahead) noexcept;

/// The kernels that serve one call of `attend`. A plane that has none is converted to floats.
struct plane_dots {
  dot_kernel keys = nullptr;
  dot_kernel values = nullptr;
};

template <class Format>
concept dot_format =
    one_of<Format, int8, int8::key_format, int4, int4::key_format, bf16> || scaled_group_format<Format>;

template <class Format>
struct dot_code_of {
  using type = std::conditional_t<nibble_format<Format>, nibble_pair, typename Format::code>;
};
template <scaled_group_format Format>
struct dot_code_of<Format> {
  using type = std::conditional_t<Format::group_layout::bits == 4, nibble_pair, std::int8_t>;
};

template <dot_format Format>
using dot_code = typename dot_code_of<Format>::type;

template <class Layer>
using value_format_of = typename std::remove_cvref_t<decltype(std::declval<Layer>().value_plane())>::format;

inline constexpr int dot_prefetch_bytes = 2 * line_bytes;

/// The number of prefetch steps in which a dot-product kernel fetches a tile of `plane`.
template <class Format>
[[nodiscard]] int dot_prefetch_steps(const plane_view<Format>& plane) noexcept {
  return ceil_div(plane.packs() * int{sizeof(typename Format::code)} * tile_tokens, dot_prefetch_bytes);
}

}  // namespace kvcache::detail::cpu
