#pragma once

#include <cmath>
#include <string>

#include "kvcache/conformance/support.hpp"
#include "kvcache/storage/quantize.hpp"

namespace kvcache::conformance {

/// Stores values from −1 to 1, as a row whose largest magnitude is 1. They must keep their order and
/// come back within `largest_error`, and zero must stay zero. Throws `failure`.
template <storage_format Format>
void check_format(float largest_error) {
  float scale = 1;
  if constexpr (scaled_format<Format>) scale = detail::scale_for<Format>(detail::magnitude_bits(1));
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

}  // namespace kvcache::conformance
