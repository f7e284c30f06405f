#pragma once

#include <cmath>
#include <string>

#include "kvcache/conformance/support.hpp"
#include "kvcache/storage/detail/quantize.hpp"

namespace kvcache::conformance {

/// Quantizes values from −1 to 1, with the scale of a head whose value of largest magnitude is −1. The values must keep
/// their order and read back within `largest_error`, and zero must stay zero. Throws `failure`.
template <element_format Format>
void check_format(float largest_error) {
  float scale = 1;
  if constexpr (scaled_format<Format>)
    scale = static_cast<float>(detail::scale_for<Format>(detail::magnitude_rank(-1)));
  constexpr int steps = 10'007;
  float previous = -INFINITY;
  for (int step = -steps; step <= steps; ++step) {
    const float value = static_cast<float>(step) / steps;
    const float stored = static_cast<float>(detail::quantize<Format>(value, scale)) * scale;
    const bool is_close = std::abs(stored - value) <= (step == 0 ? 0 : largest_error);
    if (!is_close || stored < previous) {
      detail::fail<failure>(std::to_string(value), " is read back as ", std::to_string(stored),
                            is_close ? ", below a smaller value" : "");
    }
    previous = stored;
  }
}

/// Encodes groups of random values from −1 to 1. Each value must read back within `largest_error`, and a group of zeros
/// must stay zero. Throws `failure`.
template <grouped_format Format>
void check_format(float largest_error) {
  detail::seeded_random random;
  for (int round = 0; round < 1000; ++round) {
    float values[std::size_t{Format::channels}];
    float stored[std::size_t{Format::channels}];
    for (float& value : values) value = round == 0 ? 0 : static_cast<float>(random.below(2001) - 1000) / 1000;
    Format::decode(Format::encode(values), stored);
    for (int i = 0; i < Format::channels; ++i) {
      if (!(std::abs(stored[i] - values[i]) <= (round == 0 ? 0 : largest_error)))
        detail::fail<failure>(std::to_string(values[i]), " is read back as ", std::to_string(stored[i]), " in channel ",
                              i);
    }
  }
}

}  // namespace kvcache::conformance
