#include <flashinfer/attention/decode.cuh>
#include <flashinfer/attention/default_decode_params.cuh>
#include <flashinfer/attention/scheduler.cuh>
#include <flashinfer/attention/variants.cuh>
#include <memory>

#include "flashinfer.cuh"

bench::decode_function bench::plan_flashinfer(const kvcache::flashinfer_table& table, kvcache::plane_strides strides,
                                              kvcache::half* queries, kvcache::half* output, cudaStream_t stream) {
  using parameters = flashinfer::BatchDecodeParams<__half, __half, __half, std::int32_t>;
  using variant = flashinfer::DefaultAttention<false, false, false, false>;
  constexpr auto no_rope = flashinfer::PosEncodingMode::kNone;
  constexpr std::size_t float_bytes = std::size_t{128} << 20U;
  constexpr std::size_t int_bytes = std::size_t{8} << 20U;

  const auto rows = static_cast<std::uint32_t>(table.last_page_len.size());
  std::vector<std::int32_t> indptr(rows + 1);
  must(cudaStreamSynchronize(stream));
  must(cudaMemcpy(indptr.data(), table.indptr.data(), table.indptr.size_bytes(), cudaMemcpyDeviceToHost));

  const auto memory = std::make_shared<device_array<std::byte>>(float_bytes + int_bytes);
  std::byte* const floats = memory->data();
  std::byte* const ints = floats + float_bytes;
  const auto staging = kvcache::detail::cuda::allocate_pinned<std::byte>(int_bytes);
  flashinfer::DecodePlanInfo plan;
  must(flashinfer::DecodePlan<head_size, no_rope, variant, parameters>(
      floats, float_bytes, ints, staging.get(), int_bytes, plan, indptr.data(), rows, query_heads, block_size, false,
      stream,
      flashinfer::BatchDecodeWithPagedKVCacheWorkEstimationDispatched<query_heads / kv_heads, head_size, no_rope,
                                                                      variant, parameters>));
  must(cudaStreamSynchronize(stream));

  return [=, kept = memory](kvcache::half* keys, kvcache::half* values) {
    const auto halves = [](void* data) { return static_cast<__half*>(data); };
    const auto numbers = [&](std::int64_t offset) { return reinterpret_cast<std::int32_t*>(ints + offset); };
    const std::int64_t page_strides[] = {strides.block, strides.head, strides.token};
    parameters call;
    call.paged_kv = {kv_heads,
                     block_size,
                     head_size,
                     rows,
                     flashinfer::QKVLayout::kHND,
                     halves(keys),
                     halves(values),
                     page_strides,
                     table.indices.data(),
                     table.indptr.data(),
                     table.last_page_len.data()};
    call.q = halves(queries);
    call.o = halves(output);
    call.num_qo_heads = query_heads;
    call.q_stride_n = query_heads * head_size;
    call.q_stride_h = head_size;
    call.window_left = -1;
    call.sm_scale = 1 / std::sqrt(float{head_size});
    call.padded_batch_size = static_cast<std::uint32_t>(plan.padded_batch_size);
    call.request_indices = numbers(plan.request_indices_offset);
    call.kv_tile_indices = numbers(plan.kv_tile_indices_offset);
    call.o_indptr = numbers(plan.o_indptr_offset);
    call.kv_chunk_size_ptr = numbers(plan.kv_chunk_size_ptr_offset);
    must(flashinfer::BatchDecodeWithPagedKVCacheDispatched<head_size, no_rope, variant>(
        call, plan.split_kv ? halves(floats + plan.v_offset) : nullptr,
        plan.split_kv ? reinterpret_cast<float*>(floats + plan.s_offset) : nullptr, false, stream));
  };
}
