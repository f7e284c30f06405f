#pragma once

#include <vector>

#include "size/config_fields.hpp"

namespace size {

/// For a layer that is recurrent, or has only a feed-forward part.
inline constexpr int no_keys = -1;

/// Each layer's window: 0 for full attention, or `no_keys`. `layers` is the config as each layer sees it.
[[nodiscard]] std::vector<int> layer_windows(const config_fields& config, const std::vector<config_fields>& layers);

}  // namespace size
