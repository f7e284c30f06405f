#pragma once

#include <concepts>
#include <type_traits>

#include "kvcache/core/host_device.hpp"

namespace kvcache::detail {

/// Divides and rounds up, without overflow. `value` must not be negative.
template <std::integral T>
[[nodiscard]] KVCACHE_HOST_DEVICE constexpr T ceil_div(T value, std::type_identity_t<T> step) noexcept {
  return value / step + (value % step != 0 ? 1 : 0);
}

template <std::integral T>
[[nodiscard]] KVCACHE_HOST_DEVICE constexpr T round_up(T value, std::type_identity_t<T> step) noexcept {
  return ceil_div(value, step) * step;
}

// In place of std::min and std::max, which windows.h hides with macros, and which device code cannot call.
template <class T>
[[nodiscard]] KVCACHE_HOST_DEVICE constexpr T lesser(T a, std::type_identity_t<T> b) noexcept {
  return b < a ? b : a;
}

template <class T>
[[nodiscard]] KVCACHE_HOST_DEVICE constexpr T greater(T a, std::type_identity_t<T> b) noexcept {
  return a < b ? b : a;
}

}  // namespace kvcache::detail
