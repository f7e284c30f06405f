#pragma once

// Two of ggml's formats, as formats of a user's own. Every kernel reads them as they are.

#include <cmath>
#include <cstdint>
#include <kvcache/core/float16.hpp>

namespace formats {

/// 8.5 bits a value.
struct q8_0 {
  static constexpr int channels = 32;
  struct code {
    kvcache::half scale;
    std::int8_t steps[channels];
  };

  KVCACHE_HOST_DEVICE static code encode(const float (&values)[channels]) noexcept {
    float scale = 0;
    for (const float value : values)
      scale = std::fabs(value) / 127 <= scale || std::isnan(scale) ? scale : std::fabs(value) / 127;
    code group{kvcache::half(scale), {}};
    for (int i = 0; i < channels && scale > 0 && std::isfinite(scale); ++i)
      group.steps[i] = static_cast<std::int8_t>(std::fmax(-127.0F, std::fmin(127.0F, std::round(values[i] / scale))));
    return group;
  }

  KVCACHE_HOST_DEVICE static void decode(const code& group, float (&values)[channels]) noexcept {
    const auto scale = static_cast<float>(group.scale);
    for (int i = 0; i < channels; ++i) values[i] = static_cast<float>(group.steps[i]) * scale;
  }
};

/// 4.5 bits a value. The value of largest magnitude gets the step −8, whatever its sign.
struct q4_0 {
  static constexpr int channels = 32;
  struct code {
    kvcache::half scale;
    std::uint8_t pairs[channels / 2];
  };

  KVCACHE_HOST_DEVICE static code encode(const float (&values)[channels]) noexcept {
    float extreme = 0;
    for (const float value : values)
      extreme = std::fabs(value) > std::fabs(extreme) || std::isnan(value) ? value : extreme;
    const float scale = extreme / -8;
    const auto step = [&](float value) {
      return scale == 0 ? 8U : static_cast<unsigned>(std::fmin(15.0F, std::fmax(0.0F, value / scale + 8.5F)));
    };
    code group{kvcache::half(scale), {}};
    for (int i = 0; i < channels / 2; ++i)
      group.pairs[i] = static_cast<std::uint8_t>(step(values[i]) | step(values[i + channels / 2]) << 4U);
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

}  // namespace formats
