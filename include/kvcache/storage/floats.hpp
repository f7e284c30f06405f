#pragma once

#include "kvcache/core/float16.hpp"
#include "kvcache/storage/storage_format.hpp"

namespace kvcache {

struct f32 {
  using code = float;
  KVCACHE_HOST_DEVICE static code encode(float value) noexcept { return value; }
};
static_assert(storage_format<f32>);

/// Magnitudes of 65,520 and more become infinite.
struct f16 {
  using code = half;
  KVCACHE_HOST_DEVICE static code encode(float value) noexcept { return half(value); }
};
static_assert(storage_format<f16>);

struct bf16 {
  using code = bfloat16;
  KVCACHE_HOST_DEVICE static code encode(float value) noexcept { return bfloat16(value); }
};
static_assert(storage_format<bf16>);

}  // namespace kvcache
