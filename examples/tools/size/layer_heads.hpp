#pragma once

#include <kvcache/core/model_shape.hpp>

#include "size/config_fields.hpp"

namespace size {

/// The heads of one layer. `config` is as that layer sees it.
[[nodiscard]] kvcache::layer_spec layer_heads(const config_fields& config, int layer, bool is_latent, bool has_window);

}  // namespace size
