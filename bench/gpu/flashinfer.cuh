#pragma once

#include <functional>
#include <kvcache/core/float16.hpp>
#include <kvcache/view/plane_view.hpp>
#include <memory>
#include <utility>
#include <vector>

#include "race.cuh"

namespace bench {

/// A batch in our pool, as FlashInfer is to read it.
struct paged_batch {
  cudaStream_t stream;
  std::uint32_t rows;
  std::uint32_t query_heads;
  std::uint32_t kv_heads;
  std::uint32_t block_size;
  bool is_fp8;

  // What `export_table` filled.
  device_array<std::int32_t> indptr;
  device_array<std::int32_t> indices;
  device_array<std::int32_t> last_page_len;
  device_array<std::int32_t> qo_indptr;
  device_array<std::int32_t> kv_len_arr;

  kvcache::plane_strides first_strides;
  kvcache::plane_strides second_strides;
  std::vector<std::pair<void*, void*>> planes;  ///< [layer]
};

/// The memory of one of FlashInfer's plans.
struct plan_memory {
  static constexpr std::size_t float_bytes = std::size_t{256} << 20U;
  static constexpr std::size_t int_bytes = std::size_t{8} << 20U;

  device_array<std::byte> floats{float_bytes};
  device_array<std::byte> ints{int_bytes};
  kvcache::detail::cuda::pinned_memory<std::byte> staging =
      kvcache::detail::cuda::allocate_pinned<std::byte>(int_bytes);

  template <class T>
  [[nodiscard]] T* floats_at(std::int64_t offset) const {
    return reinterpret_cast<T*>(floats.data() + offset);
  }
  [[nodiscard]] std::int32_t* ints_at(std::int64_t offset) const {
    return reinterpret_cast<std::int32_t*>(ints.data() + offset);
  }
};

// Each is planned once, outside the timing, and uses programmatic dependent launch where it can. The batch must
// outlive them.

/// For heads of 32/8/128: its tensor-core kernel, and for a decode step its CUDA-core one as well.
std::vector<contender> flashinfer_attention(const paged_batch& batch, kvcache::half* queries, kvcache::half* output);
/// For latent attention of 512 + 64: its kernel for sm_80, and on sm_90 the one for that as well.
std::vector<contender> flashinfer_latent(const paged_batch& batch, kvcache::half* queries, kvcache::half* output);
/// For f16.
contender flashinfer_write(const paged_batch& batch, kvcache::half* keys, kvcache::half* values);

[[nodiscard]] inline bool is_hopper() {
  return kvcache::detail::cuda::device_attribute(cudaDevAttrComputeCapabilityMajor) == 9;
}

}  // namespace bench
