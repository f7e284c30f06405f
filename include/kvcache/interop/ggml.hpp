#pragma once

// ggml's q8_0 and q4_0, byte for byte, so that a view can describe llama.cpp's quantized cache. ggml is not needed.
// A NaN or an infinity makes its group read as NaN. A finite value too large for the f16 scale saturates.

#include <cmath>
#include <cstdint>
#include <string_view>

#include "kvcache/core/float16.hpp"
#include "kvcache/storage/detail/quantize.hpp"

namespace kvcache {
namespace detail {

struct ggml_scale {
  half stored;
  float inverse;  ///< 1 / the scale before its rounding to f16, as in ggml. 0 makes every code 0.

  /// Chooses the scale that maps the value of largest magnitude to `extreme_code`. Unless `is_signed`, that value's
  /// sign is ignored, so a negative value gets the code −`extreme_code`.
  [[nodiscard]] KVCACHE_HOST_DEVICE static ggml_scale of(const float (&values)[scaled_group_channels],
                                                         float extreme_code, bool is_signed) noexcept {
    constexpr float largest_half = 65504;
    float extreme = 0;
    for (const float value : values) {
      if (!is_finite_rank(magnitude_rank(value))) return {half(not_a_number()), 0};
      if (::fabsf(value) > ::fabsf(extreme)) extreme = value;
    }
    const float exact = (is_signed ? extreme : ::fabsf(extreme)) / extreme_code;
    const float scale = greater(lesser(exact, largest_half), -largest_half);
    return {half(scale), ::fabsf(scale) < 0x1p-126F ? 0 : 1 / scale};
  }

  [[nodiscard]] KVCACHE_HOST_DEVICE float in_steps(float value, float lowest, float highest) const noexcept {
    return inverse == 0 ? 0 : greater(lesser(value * inverse, highest), lowest);
  }
};

}  // namespace detail

/// 8.5 bits a value: each 32 channels have an f16 scale and a signed byte each.
struct q8_0 {
  static constexpr std::string_view name = "q8_0";
  static constexpr int channels = detail::scaled_group_channels;
  struct code {
    half scale;
    std::int8_t steps[channels];
  };
  using group_layout = detail::scale_then_codes<8>;

  KVCACHE_HOST_DEVICE static code encode(const float (&values)[channels]) noexcept {
    const auto scale = detail::ggml_scale::of(values, 127, false);
    code group{scale.stored, {}};
    for (int i = 0; i < channels; ++i)
      group.steps[i] = static_cast<std::int8_t>(::roundf(scale.in_steps(values[i], -127, 127)));
    return group;
  }

  KVCACHE_HOST_DEVICE static void decode(const code& group, float (&values)[channels]) noexcept {
    const auto scale = static_cast<float>(group.scale);
    for (int i = 0; i < channels; ++i) values[i] = static_cast<float>(group.steps[i]) * scale;
  }
};
static_assert(detail::scaled_group_format<q8_0>);

/// 4.5 bits a value. The value of largest magnitude gets the code −8, whatever its sign.
struct q4_0 {
  static constexpr std::string_view name = "q4_0";
  static constexpr int channels = detail::scaled_group_channels;
  struct code {
    half scale;
    std::uint8_t pairs[channels / 2];
  };
  using group_layout = detail::scale_then_codes<4>;

  KVCACHE_HOST_DEVICE static code encode(const float (&values)[channels]) noexcept {
    const auto scale = detail::ggml_scale::of(values, -8, true);
    const auto raised = [&](float value) { return static_cast<unsigned>(scale.in_steps(value, -8, 7) + 8.5F); };
    code group{scale.stored, {}};
    for (int i = 0; i < channels / 2; ++i)
      group.pairs[i] = static_cast<std::uint8_t>(raised(values[i]) | raised(values[i + channels / 2]) << 4U);
    return group;
  }

  KVCACHE_HOST_DEVICE static void decode(const code& group, float (&values)[channels]) noexcept {
    const auto scale = static_cast<float>(group.scale);
    for (int i = 0; i < channels / 2; ++i) {
      values[i] = static_cast<float>(group.pairs[i] % 16 - 8) * scale;
      values[i + channels / 2] = static_cast<float>((group.pairs[i] >> 4U) - 8) * scale;
    }
  }
};
static_assert(detail::scaled_group_format<q4_0>);

}  // namespace kvcache
