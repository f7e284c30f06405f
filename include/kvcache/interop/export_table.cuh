#pragma once

// `export_table(context, cache, layer, table)` describes the latest batch of a CUDA cache to another
// library's kernels, which then read the pool in place, through the layer's pointers and strides. It is one
// launch on the context's stream, and neither allocates nor waits. Layers of one group share a table.
// What a form cannot express is refused with `usage_error`, before anything is written. A table says only where
// keys are: a mask for a tree of drafts or for an image is the engine's to pass, and no key is left unread.
//
// In a graph, each replay describes the latest plan. If it cannot, every row is empty, and the context's next use
// throws.

#include <cstdint>

#include "kvcache/interop/detail/table_export.cuh"
#include "kvcache/interop/table_forms.hpp"

namespace kvcache {

template <class Cache>
void export_table(cuda_context& context, const Cache& cache, int layer, const flashinfer_table& table) {
  detail::cuda::table_export job(context, cache, layer, "FlashInfer");
  job.refuse_unless(job.pages <= INT32_MAX, job.pages, " pages");
  job.arrays.page_starts = job.for_rows(table.indptr, "indptr", 1);
  job.arrays.pages = job.with_room(table.indices, "indices", job.pages);
  job.arrays.last_page_lengths = job.for_rows(table.last_page_len, "last_page_len");
  job.arrays.query_starts = job.if_given(table.qo_indptr, "qo_indptr", 1);
  job.arrays.lengths = job.if_given(table.kv_len_arr, "kv_len_arr");
  job.run();
}

template <class Cache>
void export_table(cuda_context& context, const Cache& cache, int layer, const flash_attention_table& table) {
  detail::cuda::table_export job(context, cache, layer, "FlashAttention");
  detail::require_between("version", table.version, 2, 3);
  job.refuse_unless(!decltype(job)::storage::is_latent, "latent storage");
  job.refuse_unless(table.version > 2 || job.layer.block_size % 256 == 0, "blocks of ", job.layer.block_size,
                    " tokens: version 2 needs a multiple of 256");
  job.set_block_table(table.block_table, table.row_size);
  job.arrays.lengths = job.for_rows(table.cache_seqlens, "cache_seqlens");
  job.arrays.query_starts = job.if_given(table.cu_seqlens_q, "cu_seqlens_q", 1);
  job.run();
}

template <class Cache>
void export_table(cuda_context& context, const Cache& cache, int layer, const vllm_table& table) {
  detail::cuda::table_export job(context, cache, layer, "vLLM");
  job.refuse_unless(!decltype(job)::storage::is_latent || cache.pool().layout() == block_layout::joined_rows,
                    "latent storage, unless the layout is joined_rows");
  const std::uintptr_t block_bytes = cache.block_bytes();
  const auto gap = reinterpret_cast<std::uintptr_t>(cache.pool().backend().pool()) -
                   reinterpret_cast<std::uintptr_t>(table.pages.data());
  job.refuse_unless(gap != 0 && gap < table.pages.size() && gap % block_bytes == 0,
                    "this pool, since it reserves page 0: lend the cache your pages from a later one on, at ",
                    block_bytes, " bytes each");
  job.arrays.first_page = static_cast<std::int32_t>(gap / block_bytes);
  job.set_block_table(table.block_table, table.row_size);
  job.arrays.lengths = job.for_rows(table.seq_lens, "seq_lens");
  job.arrays.slots = job.with_room(table.slot_mapping, "slot_mapping", table.slot_mapping.empty() ? 0 : job.tokens);
  job.arrays.query_starts = job.if_given(table.query_start_loc, "query_start_loc", 1);
  job.run();
}

}  // namespace kvcache
