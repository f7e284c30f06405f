#pragma once

#include "kvcache/view/plane_view.hpp"

// The kernel reads a plane as one or two *fields*, in each of which a stored element is one code.

namespace kvcache::detail::cpu {

template <class Format>
inline constexpr int fields = nibble_format<Format> ? 2 : 1;

/// Some adjacent channels of a plane.
template <class Format, int Field>
struct plane_field {
  using code = std::conditional_t<nibble_format<Format>, nibble<Field>, typename packing<Format>::stored>;

  const plane_view<Format>& plane;

  [[nodiscard]] int first_channel() const noexcept { return Field * plane.units(); }
  [[nodiscard]] int width() const noexcept {
    return nibble_format<Format> ? (plane.width + 1 - Field) / 2 : plane.width;
  }
  [[nodiscard]] const code* row(block_id block, int head, int offset) const noexcept {
    return reinterpret_cast<const code*>(plane.row(block, head, offset));
  }
};

}  // namespace kvcache::detail::cpu
