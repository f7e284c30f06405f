#pragma once

#include <kvcache/core/model_shape.hpp>
#include <vector>

#include "size/config_fields.hpp"

namespace size {

/// What a layer with attention keeps besides keys and values: an indexer's keys, and compressed keys and values. Each
/// is a layer of its own, in 16 bits. One that pools tokens has those of its open entry as a convolution's state.
[[nodiscard]] std::vector<kvcache::layer_spec> layer_indexes(const config_fields& config, int layer);

}  // namespace size
