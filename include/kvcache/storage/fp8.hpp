#pragma once

#include "kvcache/core/detail/float8.hpp"
#include "kvcache/storage/storage_format.hpp"

namespace kvcache {

/// An 8-bit float with 3 bits of mantissa for each value, and a scale for each token and head.
struct fp8_e4m3 {
  using code = detail::float8_e4m3;
  static constexpr float largest_code = code::largest;
  KVCACHE_HOST_DEVICE static code encode(float value) noexcept { return code(value); }
};
static_assert(scaled_format<fp8_e4m3>);

/// Like `fp8_e4m3`, but with 2 bits of mantissa and a wider range.
struct fp8_e5m2 {
  using code = detail::float8_e5m2;
  static constexpr float largest_code = code::largest;
  KVCACHE_HOST_DEVICE static code encode(float value) noexcept { return code(value); }
};
static_assert(scaled_format<fp8_e5m2>);

/// A scaled format with its scale fixed at 1, as other engines store fp8. Larger magnitudes saturate.
template <scaled_format Format>
  requires(!std::is_integral_v<typename Format::code>)
struct unscaled {
  using code = typename Format::code;
  KVCACHE_HOST_DEVICE static code encode(float value) noexcept { return Format::encode(value); }
};
static_assert(storage_format<unscaled<fp8_e4m3>>);

}  // namespace kvcache
