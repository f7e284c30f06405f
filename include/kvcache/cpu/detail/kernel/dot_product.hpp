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

/// A dot product sums this many adjacent columns at once.
inline constexpr int panel_columns = 2 * subtile_tokens;
inline constexpr int tile_panels = tile_tokens / panel_columns;
/// As `suits_dot_products` allows.
inline constexpr int max_dot_rows = 512;

/// A byte of two 4-bit codes.
struct nibble_pair {
  std::int8_t byte;
};

template <class Code>
concept integer_code = one_of<Code, std::int8_t, nibble_pair>;

/// The rows whose codes lie together in each column.
template <class Code>
inline constexpr int dot_depth = std::is_same_v<Code, nibble_pair> ? 4 : 2;

/// sums = corrections × sums + factors · (codes × scales + centres). For keys, the rows of codes are units and the
/// columns are a tile's tokens. For values it is the other way round. Codes are [row ÷ depth][column][depth].
struct dot_product {
  const void* starts[tile_subtiles];  ///< The first code of each panel of keys, or of each subtile of values.
  std::int64_t row_stride;            ///< The distance from one group of rows to the next, ÷ depth.
  int units;

  /// For integer codes: each panel's steps and then its centres, or the values' scales.
  const float* scales[tile_panels];
  const float* column_scales;  ///< For a group of keys' channels, which has no steps or centres: each token's scale.
  float factor_unit;           ///< For bf16 codes: what the factors were multiplied by since they were bf16.

  int queries;
  std::int64_t query_stride;  ///< Of the factors of keys, or the sums of values. The other's is a tile.
  const float* factors;       ///< [query][row]
  float* sums;                ///< [query][column]
  const float* corrections;   ///< For values: [query][widest_vector]
  bool adds;                  ///< For keys: whether the corrections are 1 or 0.

  void* memory;  ///< Aligned to a line, with room for a tile of floats.
};

using dot_kernel = void (*)(const dot_product& task, const fetch_list& ahead) noexcept;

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

inline constexpr int dot_turn_bytes = 2 * line_bytes;

/// The turns in which a dot product fetches a tile of `plane`.
template <class Format>
[[nodiscard]] int dot_turns(const plane_view<Format>& plane) noexcept {
  return ceil_div(plane.packs() * int{sizeof(typename Format::code)} * tile_tokens, dot_turn_bytes);
}

}  // namespace kvcache::detail::cpu
