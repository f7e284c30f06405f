#pragma once

#include <kvcache/core/model_shape.hpp>
#include <string>

#include "size/config_fields.hpp"

namespace size {

/// Gives `layer`, which has its heads, its states as Transformers keeps them for a model in 16 bits. Returns the cause
/// if their shapes are not known, and otherwise nothing.
[[nodiscard]] std::string add_states(const config_fields& config, kvcache::layer_spec& layer);

/// Throws if it is absurdly large.
[[nodiscard]] kvcache::state_shape state_of(std::int64_t rows, std::int64_t row_bytes);

}  // namespace size
