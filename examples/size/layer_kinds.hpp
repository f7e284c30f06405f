#pragma once

#include <vector>

#include "size/config_fields.hpp"

namespace size {

/// For a layer that is recurrent, or has only a feed-forward part.
inline constexpr int no_keys = -1;

/// Each layer's window: 0 for full attention, or `no_keys`.
[[nodiscard]] std::vector<int> layer_windows(const config_fields& config, int layers);

}  // namespace size
