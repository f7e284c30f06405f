#pragma once

// `export_table(context, cache, layer, table)` describes the latest batch of a CUDA cache to another
// library's kernels, which then read the pool in place, through the layer's pointers and strides. It
// runs on the context's stream, and neither allocates nor waits. Layers of one group share a table.
// What a form cannot express is refused with `usage_error`, before anything is written.

#include <cstdint>

#include "kvcache/interop/table_export.cuh"
#include "kvcache/interop/table_forms.hpp"

namespace kvcache {

template <class Cache>
void export_table(cuda_context& context, const Cache& cache, int layer, const flashinfer_table& table) {
  using namespace detail::cuda;
  using layer_type = typename Cache::view_type::layer_type;
  table_export<layer_type> job(context, cache, layer, "FlashInfer");
  job.refuse_unless(job.total_pages <= INT32_MAX, job.total_pages, " pages");
  job.require_room(table.indptr, "indptr", job.rows() + 1);
  job.require_room(table.indices, "indices", job.total_pages);
  job.require_room(table.last_page_len, "last_page_len", job.rows());
  if (!table.qo_indptr.empty()) job.require_room(table.qo_indptr, "qo_indptr", job.rows() + 1);

  job.fill_page_starts(table.indptr);
  job.fill(table.indices, job.total_pages, ragged_pages<layer_type>{job.source, table.indptr.data()});
  job.fill(table.last_page_len, job.rows(), exported_lengths<layer_type>{job.source, true});
  job.fill(table.qo_indptr, job.rows() + 1, query_starts{job.source.batch});
}

template <class Cache>
void export_table(cuda_context& context, const Cache& cache, int layer, const flash_attention_table& table) {
  using namespace detail::cuda;
  using layer_type = typename Cache::view_type::layer_type;
  table_export<layer_type> job(context, cache, layer, "FlashAttention");
  detail::require_between("version", table.version, 2, 3);
  job.refuse_unless(!job.is_latent, "latent storage");
  job.refuse_unless(table.version > 2 || job.source.layer.block_size % 256 == 0, "blocks of ",
                    job.source.layer.block_size, " tokens: version 2 needs a multiple of 256");
  job.require_dense_room(table.block_table, table.row_size);
  job.require_room(table.cache_seqlens, "cache_seqlens", job.rows());
  if (!table.cu_seqlens_q.empty()) job.require_room(table.cu_seqlens_q, "cu_seqlens_q", job.rows() + 1);

  job.fill(table.block_table, job.rows() * table.row_size, dense_pages<layer_type>{job.source, table.row_size});
  job.fill(table.cache_seqlens, job.rows(), exported_lengths<layer_type>{job.source, false});
  job.fill(table.cu_seqlens_q, job.rows() + 1, query_starts{job.source.batch});
}

template <class Cache>
void export_table(cuda_context& context, const Cache& cache, int layer, const vllm_table& table) {
  using namespace detail::cuda;
  using layer_type = typename Cache::view_type::layer_type;
  table_export<layer_type> job(context, cache, layer, "vLLM");
  job.refuse_unless(!job.is_latent, "latent storage");
  const auto origin = cache.view().layer(0).first;
  const auto block_bytes = static_cast<std::uintptr_t>(origin.strides.block) * sizeof(*origin.codes);
  const auto gap =
      reinterpret_cast<std::uintptr_t>(origin.codes) - reinterpret_cast<std::uintptr_t>(table.pages.data());
  job.refuse_unless(gap != 0 && gap < table.pages.size() && gap % block_bytes == 0,
                    "this pool, since it reserves page 0: lend the cache your pages from a later one on, at ",
                    block_bytes, " bytes each");
  job.source.first_page = static_cast<std::int32_t>(gap / block_bytes);
  job.require_dense_room(table.block_table, table.row_size);
  job.require_room(table.seq_lens, "seq_lens", job.rows());
  if (!table.slot_mapping.empty()) job.require_room(table.slot_mapping, "slot_mapping", job.source.batch.tokens());
  if (!table.query_start_loc.empty()) job.require_room(table.query_start_loc, "query_start_loc", job.rows() + 1);

  job.fill(table.block_table, job.rows() * table.row_size, dense_pages<layer_type>{job.source, table.row_size});
  job.fill(table.seq_lens, job.rows(), exported_lengths<layer_type>{job.source, false});
  job.fill(table.slot_mapping, std::ssize(table.slot_mapping), exported_slots<layer_type>{job.source});
  job.fill(table.query_start_loc, job.rows() + 1, query_starts{job.source.batch});
}

}  // namespace kvcache
