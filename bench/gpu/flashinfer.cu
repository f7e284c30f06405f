#include <flashinfer/attention/decode.cuh>
#include <flashinfer/attention/default_decode_params.cuh>
#include <flashinfer/attention/default_prefill_params.cuh>
#include <flashinfer/attention/prefill.cuh>
#include <flashinfer/attention/scheduler.cuh>
#include <flashinfer/attention/variants.cuh>
#include <flashinfer/page.cuh>

#include "flashinfer.cuh"

namespace bench {
namespace {

using variant = flashinfer::DefaultAttention<false, false, false, false>;
constexpr auto no_rope = flashinfer::PosEncodingMode::kNone;
constexpr std::uint32_t head_size = 128;
constexpr std::uint32_t group_size = 4;

template <class Code>
flashinfer::paged_kv_t<Code, std::int32_t> pages_of(const paged_batch& batch, int layer) {
  const std::int64_t strides[] = {batch.first_strides.block, batch.first_strides.head, batch.first_strides.token};
  return {batch.kv_heads,
          batch.block_size,
          head_size,
          batch.rows,
          flashinfer::QKVLayout::kHND,
          static_cast<Code*>(batch.planes[layer].first),
          static_cast<Code*>(batch.planes[layer].second),
          strides,
          batch.indices.data(),
          batch.indptr.data(),
          batch.last_page_len.data()};
}

/// What its two kernels' parameters have in common.
template <class Parameters>
Parameters parameters_for(const paged_batch& batch, const auto& plan, const plan_memory& memory, kvcache::half* queries,
                          kvcache::half* output) {
  Parameters call;
  call.q = reinterpret_cast<__half*>(queries);
  call.o = reinterpret_cast<__half*>(output);
  call.num_qo_heads = batch.query_heads;
  call.q_stride_n = batch.query_heads * head_size;
  call.q_stride_h = head_size;
  call.window_left = -1;
  call.sm_scale = 1 / std::sqrt(float{head_size});
  call.padded_batch_size = static_cast<std::uint32_t>(plan.padded_batch_size);
  call.request_indices = memory.ints_at(plan.request_indices_offset);
  call.kv_tile_indices = memory.ints_at(plan.kv_tile_indices_offset);
  call.o_indptr = memory.ints_at(plan.o_indptr_offset);
  call.kv_chunk_size_ptr = memory.ints_at(plan.kv_chunk_size_ptr_offset);
  return call;
}

template <class Code>
contender on_cuda_cores(const paged_batch& batch, kvcache::half* queries, kvcache::half* output) {
  using parameters = flashinfer::BatchDecodeParams<__half, Code, __half, std::int32_t>;
  const auto memory = std::make_shared<plan_memory>();
  flashinfer::DecodePlanInfo plan;
  must(flashinfer::DecodePlan<head_size, no_rope, variant, parameters>(
      memory->floats.data(), memory->float_bytes, memory->ints.data(), memory->staging.get(), memory->int_bytes, plan,
      batch.indptr.download().data(), batch.rows, batch.query_heads, batch.block_size, false, batch.stream,
      flashinfer::BatchDecodeWithPagedKVCacheWorkEstimationDispatched<group_size, head_size, no_rope, variant,
                                                                      parameters>));
  return {"FlashInfer on CUDA cores", [=, &batch](int layer) {
            auto call = parameters_for<parameters>(batch, plan, *memory, queries, output);
            call.paged_kv = pages_of<Code>(batch, layer);
            must(flashinfer::BatchDecodeWithPagedKVCacheDispatched<head_size, no_rope, variant>(
                call, plan.split_kv ? memory->floats_at<__half>(plan.v_offset) : nullptr,
                plan.split_kv ? memory->floats_at<float>(plan.s_offset) : nullptr, is_hopper(), batch.stream));
          }};
}

template <class Code, std::uint32_t TileQueries, flashinfer::MaskMode Mask>
contender on_tensor_cores(const paged_batch& batch, kvcache::half* queries, kvcache::half* output) {
  using parameters = flashinfer::BatchPrefillPagedParams<__half, Code, __half, std::int32_t>;
  const auto memory = std::make_shared<plan_memory>();
  std::vector<std::int32_t> query_starts = batch.qo_indptr.download();
  flashinfer::PrefillPlanInfo plan;
  must(flashinfer::PrefillPlan(memory->floats.data(), memory->float_bytes, memory->ints.data(), memory->staging.get(),
                               memory->int_bytes, plan, query_starts.data(), batch.indptr.download().data(),
                               query_starts.back(), batch.rows, batch.query_heads, batch.kv_heads, head_size, head_size,
                               batch.block_size, false, sizeof(__half), -1, -1, false, 0, 0, false, batch.stream,
                               sizeof(Code)));
  if (plan.cta_tile_q != TileQueries)
    throw std::runtime_error("FlashInfer planned tiles of " + std::to_string(plan.cta_tile_q) + " queries");
  return {"FlashInfer on tensor cores", [=, &batch](int layer) {
            auto call = parameters_for<parameters>(batch, plan, *memory, queries, output);
            call.paged_kv = pages_of<Code>(batch, layer);
            call.q_indptr = batch.qo_indptr.data();
            call.group_size = flashinfer::uint_fastdiv(group_size);
            call.qo_tile_indices = memory->ints_at(plan.qo_tile_indices_offset);
            call.merge_indptr = plan.split_kv ? memory->ints_at(plan.merge_indptr_offset) : nullptr;
            call.max_total_num_rows = static_cast<std::uint32_t>(plan.total_num_rows);
            must(flashinfer::BatchPrefillWithPagedKVCacheDispatched<true, TileQueries, head_size, head_size, no_rope,
                                                                    false, Mask, false, variant>(
                call, plan.split_kv ? memory->floats_at<__half>(plan.v_offset) : nullptr,
                plan.split_kv ? memory->floats_at<float>(plan.s_offset) : nullptr, is_hopper(), batch.stream));
          }};
}

template <class Code>
std::vector<contender> both_ways(const paged_batch& batch, kvcache::half* queries, kvcache::half* output) {
  return {on_cuda_cores<Code>(batch, queries, output),
          on_tensor_cores<Code, 16, flashinfer::MaskMode::kNone>(batch, queries, output)};
}

}  // namespace

std::vector<contender> flashinfer_attention(const paged_batch& batch, kvcache::half* queries, kvcache::half* output) {
  if (batch.qo_indptr.download().back() == batch.rows)
    return batch.is_fp8 ? both_ways<__nv_fp8_e4m3>(batch, queries, output) : both_ways<__half>(batch, queries, output);
  if (batch.is_fp8) return {};
  return {on_tensor_cores<__half, 128, flashinfer::MaskMode::kCausal>(batch, queries, output)};
}

contender flashinfer_write(const paged_batch& batch, kvcache::half* keys, kvcache::half* values) {
  const std::vector<std::int32_t> starts = batch.qo_indptr.download();
  const std::vector<std::int32_t> lengths = batch.kv_len_arr.download();
  std::vector<std::int32_t> rows;
  std::vector<std::int32_t> positions;
  for (std::int32_t row = 0; row < batch.rows; ++row) {
    for (std::int32_t left = starts[row + 1] - starts[row]; left > 0; --left) {
      rows.push_back(row);
      positions.push_back(lengths[row] - left);
    }
  }
  const auto places =
      std::make_shared<std::pair<device_array<std::int32_t>, device_array<std::int32_t>>>(rows, positions);
  return {"FlashInfer's append", [=, &batch](int layer) {
            const std::size_t token_stride = batch.kv_heads * head_size;
            must(flashinfer::AppendPagedKVCache(pages_of<__half>(batch, layer), reinterpret_cast<__half*>(keys),
                                                reinterpret_cast<__half*>(values), places->first.data(),
                                                places->second.data(), starts.back(), token_stride, head_size,
                                                token_stride, head_size, batch.stream));
          }};
}

}  // namespace bench
