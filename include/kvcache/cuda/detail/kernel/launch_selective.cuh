#pragma once

// The launches for chosen keys and for selective reading. Like the others, they depend only on the batch's size.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kvcache/cuda/detail/kernel/count_reads.cuh"
#include "kvcache/cuda/detail/kernel/launch_attention.cuh"
#include "kvcache/cuda/detail/kernel/score_runs.cuh"
#include "kvcache/cuda/detail/kernel/select_runs.cuh"

namespace kvcache::detail::cuda {

/// Attention through the job's lists, for the tokens of its wave.
template <class Layer>
void launch_listed(cuda_context& context, const Layer& layer, const attention_job& job, array_ref<float> block_reads) {
  launch_attention(context, layer, job);
  if (block_reads.empty()) return;
  const std::int64_t lists = (lesser(job.tokens, job.wave.end) - job.wave.begin) * job.arguments.chosen.heads;
  if (lists <= 0) return;
  launch(count_reads<decltype(Layer::table)>, {.blocks = dim3(static_cast<unsigned>(lists)), .threads = block_threads},
         context.stream(), layer.table, job, layer.block_size, block_reads);
}

/// Sizes the tiles of `score_runs`, and returns its shared memory.
[[nodiscard]] inline std::size_t fit_tiles(selection_job& job) {
  constexpr int room = 46 << 10;  // what needs no opting in, less the kernel's own
  job.summary_stride = ceil_div(job.summaries.bytes, chunk_bytes) | 1;
  job.query_stride = job.key_size | 1;
  const int summary_bytes = job.summary_stride * chunk_bytes;
  const int query_bytes = job.query_stride * int{sizeof(float)};
  job.tile_heads = std::clamp(room / 2 / query_bytes, 1, job.group_size());
  const int queries_bytes = job.tile_heads * query_bytes;
  job.tile_runs = lesser(greater(block_threads / job.tile_heads, 16), (room - queries_bytes) / summary_bytes);
  require(job.tile_runs > 0, "a summary of ", job.summaries.bytes, " bytes and a query of ", job.key_size,
          " floats must fit in ", room, " bytes of shared memory");
  const int bytes = job.tile_runs * summary_bytes + queries_bytes;
  return static_cast<std::size_t>(bytes);
}

/// Scores the runs for `groups` tokens and KV heads.
template <class Summary, class Table>
void launch_scoring(cuda_context& context, const Table& table, selection_job job, unsigned groups) {
  const attention_job& attention = job.attention;
  // Several times the thread blocks that fill the GPU, so that one long row among short ones is spread too.
  const auto grid = [&](int block_runs) {
    const int splits = std::clamp(8 * attention.work.max_blocks() / static_cast<int>(groups), 1,
                                  lesser(ceil_div(attention.max_runs, block_runs), attention.work.multiprocessors));
    return dim3(groups, static_cast<unsigned>(splits));
  };
  if constexpr (std::is_same_v<Summary, two_centroids>) {
    if (attention.arguments.queries.type != element_type::f32 && attention.is_aligned &&
        job.key_size % chunk_bytes == 0 &&
        fit_of(context, score_centroids<Table>, block_threads, 0).architecture >= 80) {
      return launch(score_centroids<Table>,
                    {.blocks = grid(block_warps * centroid_scorer::runs), .threads = block_threads}, context.stream(),
                    table, job);
    }
  }
  const std::size_t shared_bytes = fit_tiles(job);
  launch(score_runs<Summary, Table>,
         {.blocks = grid(job.tile_runs), .threads = block_threads, .shared_bytes = shared_bytes}, context.stream(),
         table, job);
}

/// Attention for a layer with summaries. The tokens that read in full go first. The rest go in *waves*, each of as many
/// tokens as the scratch memory has room for if all were of the greatest length. That memory never has to grow.
template <class Layer>
void launch_selective(cuda_context& context, const Layer& layer, attention_job job, const batch_view& batch) {
  constexpr std::int64_t max_wave = 256;
  constexpr std::int64_t max_words = 64 << 20;
  job.max_runs = static_cast<int>(lesser(std::int64_t{layer.blocks} * layer.summaries.runs,
                                         ceil_div(std::int64_t{layer.summaries.max_tokens}, summary_tokens)));
  job.max_runs = lesser(job.max_runs, longest_sequence / summary_tokens);
  selection_job select{job, layer.summaries, layer.blocks, layer.key_size()};
  const std::int64_t token_scores = std::int64_t{layer.query_heads} * job.max_runs;
  const std::int64_t token_entries = std::int64_t{layer.kv_heads} * job.max_runs;
  const std::int64_t wave = std::clamp<std::int64_t>(max_words / (token_scores + token_entries + 1), 1, max_wave);
  select.scores = scratch_of(context, wave * (token_scores + token_entries + 1));
  select.lists = reinterpret_cast<std::int32_t*>(select.scores + wave * token_scores);
  select.counts = select.lists + wave * token_entries;

  launch_attention(context, layer, job);
  job.arguments.chosen = {select.lists, wave, job.max_runs, layer.kv_heads, summary_tokens};
  job.list_sizes = select.counts;
  const std::int64_t end = lesser(job.tokens, batch.selective_tokens.end);
  for (std::int64_t first = greater(batch.selective_tokens.begin, 0); first < end; first += wave) {
    job.wave = {static_cast<std::int32_t>(first), static_cast<std::int32_t>(lesser(first + wave, end))};
    select.attention = job;
    const auto groups = static_cast<unsigned>((job.wave.end - job.wave.begin) * layer.kv_heads);
    launch_scoring<summary_of<typename Layer::storage>>(context, layer.table, select, groups);
    launch(select_runs<selection_job>, {.blocks = dim3(groups), .threads = run_selector::threads}, context.stream(),
           select);
    launch_listed(context, layer, job, batch.block_reads);
  }
}

}  // namespace kvcache::detail::cuda
