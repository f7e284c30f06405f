#pragma once

#include <string>
#include <vector>

#include "size/config_fields.hpp"

namespace size {

struct layer_kind {
  bool has_keys = false;
  bool has_state = false;
  int window = 0;  ///< 0 for full attention.
};

/// `layers` is the config as each layer sees it.
[[nodiscard]] std::vector<layer_kind> layer_kinds(const config_fields& config,
                                                  const std::vector<config_fields>& layers);

/// Transformers' name for the layer's type, or nothing if the config lists none.
[[nodiscard]] std::string layer_type(const config_fields& config, int layer);

}  // namespace size
