#pragma once

#include <functional>
#include <kvcache/core/float16.hpp>
#include <kvcache/interop/table_forms.hpp>
#include <kvcache/view/plane_view.hpp>

#include "support.cuh"

namespace bench {

inline constexpr int query_heads = 32;
inline constexpr int kv_heads = 8;
inline constexpr int head_size = 128;
inline constexpr int block_size = 16;  // with f16

using decode_function = std::function<void(kvcache::half* keys, kvcache::half* values)>;

/// Plans FlashInfer's paged decode of a batch, and returns the call for one layer.
decode_function plan_flashinfer(const kvcache::flashinfer_table& table, kvcache::plane_strides strides,
                                kvcache::half* queries, kvcache::half* output, cudaStream_t stream);

}  // namespace bench
