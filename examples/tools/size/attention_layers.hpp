#pragma once

#include <kvcache/core/model_shape.hpp>
#include <string>
#include <vector>

#include "size/config_fields.hpp"

namespace size {

/// The layers of a model that keep keys and values.
struct attention_layers {
  /// One for each shape of head, since a cache has one. None for a recurrent model.
  std::vector<kvcache::model_shape> shapes;
  bool is_latent = false;
  std::vector<std::string> notes;  ///< What is left out, or taken on trust.
};

/// Throws, with the field, where it cannot be sure.
[[nodiscard]] attention_layers read_layers(const config_fields& config);

}  // namespace size
