#pragma once

#include <cstddef>
#include <kvcache/core/config.hpp>
#include <string>

namespace replay {

/// What a manager must know of the model. The default is any whose layers all keep every token.
struct hosted_model {
  kvcache::model_shape shape{.layers = 1};
  int state_parts = 0;
  std::size_t block_bytes = 1;     ///< Of one of the pool's blocks.
  std::size_t capacity_bytes = 1;  ///< Of a block's tokens in all layers, which is the unit of a capacity.
};

/// From a config.json or its folder, in f16. Throws if the model has states whose size is not known.
[[nodiscard]] hosted_model read_model(const std::string& path, int block_size);

}  // namespace replay
