#pragma once

#include <kvcache/core/model_shape.hpp>

namespace test {

/// Two shapes of head, windows, chunks that end inside blocks, and layers that read others' keys.
inline const kvcache::model_shape mixed_model{.layer_specs = {
                                                  {4, 2, 64, 0, kvcache::keep_window{24}},
                                                  {4, 1, 128, 64},
                                                  {4, 2, 64, 0, kvcache::keep_chunk{40}},
                                                  {2, 1, 128, 64, kvcache::keep_all(), 1},
                                                  {4, 2, 64},
                                                  {2, 2, 64, 0, kvcache::keep_chunk{40}, 2},
                                                  {2, 1, 128, 64, kvcache::keep_window{24}},
                                              }};

}  // namespace test
