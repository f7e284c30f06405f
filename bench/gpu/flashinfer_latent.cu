#include <flashinfer/attention/mla.cuh>
#include <flashinfer/attention/mla_hopper.cuh>
#include <flashinfer/attention/scheduler.cuh>

#include "flashinfer.cuh"

namespace bench {
namespace {

using parameters = flashinfer::MLAParams<__half, __half, __half, std::int32_t>;
constexpr auto no_mask = flashinfer::MaskMode::kNone;
constexpr std::uint32_t latent_width = 512;
constexpr std::uint32_t rotary_width = 64;

parameters parameters_for(const paged_batch& batch, const flashinfer::MLAPlanInfo& plan, const plan_memory& memory,
                          kvcache::half* queries, kvcache::half* output) {
  parameters call{};
  call.q_nope = reinterpret_cast<__half*>(queries);
  call.q_pe = call.q_nope + latent_width;
  call.q_nope_stride_h = call.q_pe_stride_h = latent_width + rotary_width;
  call.q_nope_stride_n = call.q_pe_stride_n = batch.query_heads * call.q_pe_stride_h;
  call.final_o = reinterpret_cast<__half*>(output);
  call.o_stride_h = latent_width;
  call.o_stride_n = batch.query_heads * latent_width;
  call.ckv_stride_page = batch.first_strides.block;
  call.ckv_stride_n = batch.first_strides.token;
  call.kpe_stride_page = batch.second_strides.block;
  call.kpe_stride_n = batch.second_strides.token;
  call.kv_indices = batch.indices.data();
  call.num_heads = flashinfer::uint_fastdiv(batch.query_heads);
  call.block_size = flashinfer::uint_fastdiv(batch.block_size);
  call.sm_scale = 1 / std::sqrt(float{latent_width + rotary_width});
  call.ckv_scale = call.kpe_scale = 1;

  call.partial_o = memory.floats_at<__half>(plan.partial_o_offset);
  call.partial_lse = memory.floats_at<float>(plan.partial_lse_offset);
  for (const auto& [array, offset] :
       {std::pair(&call.work_indptr, plan.work_indptr_offset),
        {&call.q_indptr, plan.q_indptr_offset},
        {&call.q_start, plan.q_start_offset},
        {&call.q_len, plan.q_len_offset},
        {&call.kv_indptr, plan.kv_indptr_offset},
        {&call.kv_start, plan.kv_start_offset},
        {&call.kv_end, plan.kv_end_offset},
        {&call.kv_len, plan.kv_len_offset},
        {&call.partial_indptr, plan.partial_indptr_offset},
        {&call.merge_packed_offset_start, plan.merge_packed_offset_start_offset},
        {&call.merge_packed_offset_end, plan.merge_packed_offset_end_offset},
        {&call.merge_partial_packed_offset_start, plan.merge_partial_packed_offset_start_offset},
        {&call.merge_partial_packed_offset_end, plan.merge_partial_packed_offset_end_offset},
        {&call.merge_partial_stride, plan.merge_partial_stride_offset}})
    *array = memory.ints_at(offset);
  return call;
}

}  // namespace

std::vector<contender> flashinfer_latent(const paged_batch& batch, kvcache::half* queries, kvcache::half* output) {
  const auto memory = std::make_shared<plan_memory>();
  flashinfer::MLAPlanInfo plan;
  std::size_t staged_bytes = 0;
  must(flashinfer::MLAPlan(memory->floats.data(), memory->float_bytes, memory->ints.data(), memory->staging.get(),
                           memory->int_bytes, plan, staged_bytes, batch.qo_indptr.download().data(),
                           batch.indptr.download().data(), batch.kv_len_arr.download().data(), batch.rows,
                           batch.query_heads, latent_width, false, batch.stream));
  must(cudaMemcpyAsync(memory->ints.data(), memory->staging.get(), staged_bytes, cudaMemcpyHostToDevice, batch.stream));

  const auto with = [&](const char* name, auto kernel) -> contender {
    return {name, [=, &batch](int layer) {
              parameters call = parameters_for(batch, plan, *memory, queries, output);
              call.ckv = static_cast<__half*>(batch.planes[layer].first);
              call.kpe = static_cast<__half*>(batch.planes[layer].second);
              must(kernel(call, plan.num_blks_x, plan.num_blks_y, batch.stream));
            }};
  };
  namespace mla = flashinfer::mla;
  std::vector ways{
      with("FlashInfer's MLA", mla::BatchMLAPagedAttention<no_mask, latent_width, rotary_width, parameters>)};
  if (is_hopper()) {
    ways.push_back(with("FlashInfer's MLA for Hopper",
                        mla::BatchMLAPageAttentionHopper<no_mask, latent_width, rotary_width, parameters>));
  }
  return ways;
}

}  // namespace bench
