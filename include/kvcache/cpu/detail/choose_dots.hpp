#pragma once

#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/cpu/detail/kernel/dot_product.hpp"
#include "kvcache/cpu/detail/simd/all.hpp"
#include "kvcache/cpu/instruction_set.hpp"
#include "kvcache/view/attend_options.hpp"

namespace kvcache::detail::cpu {

/// Null if this CPU has no dot product for the code in that instruction set.
template <class Code, bool IsOfKeys, bool IsGroup>
[[nodiscard]] dot_kernel dot_kernel_for([[maybe_unused]] instruction_set instructions) noexcept {
#ifdef KVCACHE_X86_64
  if constexpr (integer_code<Code>) {
    if (has_integer_extension(instructions)) return &avx512::vnni::multiply_by_dots<Code, IsOfKeys, IsGroup>;
    if (instructions != instruction_set::portable) return &avx2::multiply_by_dots<Code, IsOfKeys, IsGroup>;
  } else {
    if (has_bf16_extension(instructions)) return &avx512::bfloats::multiply_by_dots<Code, IsOfKeys, IsGroup>;
  }
#elif defined(__aarch64__)
  if constexpr (integer_code<Code>) {
    if (has_integer_extension(instructions)) return &neon::dotted::multiply_by_dots<Code, IsOfKeys, IsGroup>;
    if (instructions == instruction_set::neon) return &neon::widening::multiply_by_dots<Code, IsOfKeys, IsGroup>;
  }
#endif
  return nullptr;
}

/// The dot-product kernel for a plane. Null if there is none for this CPU, or for the plane's format or width.
template <bool IsOfKeys, class Format>
[[nodiscard]] dot_kernel dot_kernel_for([[maybe_unused]] instruction_set instructions,
                                        [[maybe_unused]] const plane_view<Format>& plane,
                                        [[maybe_unused]] const attend_arguments& arguments) noexcept {
  if constexpr (dot_format<Format>) {
    const bool fits = scaled_group_format<Format> ? plane.width % scaled_group_channels == 0
                                                  : suits_dot_products(IsOfKeys, plane.width, fields<Format>);
    const bool has_bf16_queries =
        arguments.queries.type == element_type::bf16 && arguments.sink_queries.type == element_type::bf16;
    if (fits && (integer_code<dot_code<Format>> || has_bf16_queries))
      return dot_kernel_for<dot_code<Format>, IsOfKeys, scaled_group_format<Format>>(instructions);
  }
  return nullptr;
}

/// The choice must not depend on the layout or the batch, because dot products and floats give different bits.
template <class Layer>
[[nodiscard]] plane_dots choose_dots(instruction_set instructions, const Layer& layer,
                                     const attend_arguments& arguments) noexcept {
  const bool panels_share_ranges = staged_block_size(layer) % panel_columns == 0;
  return {.keys = panels_share_ranges ? dot_kernel_for<true>(instructions, layer.key_plane(), arguments) : nullptr,
          .values = dot_kernel_for<false>(instructions, layer.value_plane(), arguments)};
}

}  // namespace kvcache::detail::cpu
