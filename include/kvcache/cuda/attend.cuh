#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/cuda/cuda_context.cuh"
#include "kvcache/cuda/detail/kernel/collect_mass.cuh"
#include "kvcache/cuda/detail/kernel/launch_selective.cuh"
#include "kvcache/view/batch_view.hpp"

namespace kvcache {
namespace detail::cuda {

template <class Layer>
[[nodiscard]] mass_bins clear_bins(cuda_context& context, const Layer& layer, layer_mass mass) {
  if (mass.empty()) return {};
  require_reachable(mass.first, "block_mass");
  mass_bins bins{.mass = mass,
                 .query_heads = layer.query_heads,
                 .block_size = layer.block_size,
                 .keys = std::gcd(layer.block_size, subtile_keys)};
  bins.logarithms = scratch_of(context, bins.size());
  check(cudaMemsetAsync(bins.logarithms, mass_bins::empty_byte, static_cast<std::size_t>(bins.size()) * sizeof(float),
                        context.stream()),
        "could not clear the scratch memory for block_mass");
  return bins;
}

template <class Layer>
[[nodiscard]] bool reads_selectively(const Layer& layer, const batch_view& batch, const attend_options& options) {
  return !layer.summaries.empty() && !batch.selective_tokens.empty() && options.is_causal && options.chosen.count == 0;
}

/// Checks the arguments of `attend`, and builds the kernels' job. An empty batch gives a job with no rows.
template <class Layer>
[[nodiscard]] attention_job checked_job(cuda_context& context, const Layer& layer, const batch_view& batch,
                                        const input_tensor& queries, const output_tensor& output,
                                        const attend_options& options) {
  const workspace& work = workspace_of(context);
  check_layer(layer);
  require_between("a batch's rows", batch.rows.size(), 0, workspace::max_rows);
  const auto arguments = check_attend(layer, batch, batch.positions.size(), queries, output, options);
  require(batch.block_mass.empty() || !lists_cells<decltype(Layer::table)>,
          "block_mass takes a table of blocks, and not one of cells");
  const key_lists& chosen = arguments.chosen;
  require(std::int64_t{chosen.count} * subtiles_of_run(chosen.run_tokens) <= longest_sequence / subtile_keys,
          "chosen.count (", chosen.count, ") is too many runs of ", chosen.run_tokens, " tokens for one list");
  require(batch.block_mass.empty() || (chosen.empty() && !reads_selectively(layer, batch, options)),
          "on CUDA, block_mass cannot be had together with chosen keys or selective reading");
  require(batch.block_reads.empty() || batch.block_reads.size() >= layer.blocks, "block_reads has ",
          batch.block_reads.size(), " elements, too few for ", layer.blocks, " blocks");
  if (batch.rows.empty()) return {};
  require_reachable(batch.rows.data(), "the batch");
  require_reachable(arguments.queries.data, "queries");
  require_reachable(arguments.output.data, "output");
  require_reachable(options.sink_queries.empty() ? nullptr : arguments.sink_queries.data, "sink_queries");
  require_reachable(arguments.sink_logits, "sink_logits");
  require_reachable(arguments.log_sum_exp, "log_sum_exp");
  require_reachable(arguments.bias.mask.data, "the mask");
  require_reachable(arguments.bias.slopes, "alibi_slopes");
  require_reachable(arguments.causality.mask_positions, "mask_positions");
  require_reachable(batch.ancestors.empty() ? nullptr : batch.ancestors.data(), "the batch's ancestors");
  require_reachable(chosen.indices, "chosen.indices");
  require_reachable(batch.block_reads.empty() ? nullptr : batch.block_reads.data(), "block_reads");

  // A batch that the engine built may have rows but no positions. The kernels then check the rows against the tensors.
  std::int64_t tokens =
      lesser(lesser(arguments.queries.tokens, arguments.sink_queries.tokens), arguments.output.tokens);
  if (!options.log_sum_exp.empty()) tokens = lesser(tokens, std::ssize(options.log_sum_exp) / layer.query_heads);
  if (arguments.bias.has_mask()) tokens = lesser(tokens, arguments.bias.mask.tokens);
  if (!options.mask_positions.empty()) tokens = lesser(tokens, std::ssize(options.mask_positions));
  if (!chosen.empty()) tokens = lesser(tokens, chosen.tokens);
  if (!batch.positions.empty()) tokens = batch.positions.size();

  return {.arguments = arguments,
          .work = work,
          .bins = clear_bins(context, layer, block_mass_of(batch, layer.group)),
          .rows = batch.rows,
          .tokens = tokens,
          .table_rows = layer.table.rows(),
          .has_sink_queries = !options.sink_queries.empty(),
          .is_aligned = has_aligned_rows(arguments.queries, layer.key_size()) &&
                        has_aligned_rows(arguments.sink_queries, layer.key_size()) &&
                        has_aligned_rows(arguments.output, layer.value_size()),
          .query_heads = layer.query_heads,
          .kv_heads = layer.kv_heads,
          .value_size = layer.value_size(),
          .span = layer.span(),
          .staged_block = staged_block_size(layer)};
}

}  // namespace detail::cuda

/// `attend` on the context's stream, with every tensor and option in device memory. The output of a
/// padding token is left as it was. The same batch gives the same bits on the same GPU, but a query's
/// last bits depend on what else is in its batch.
template <class Storage, class Table>
void attend(cuda_context& context, const layer_view<Storage, Table>& layer, const batch_view& batch,
            input_tensor queries, output_tensor output, const attend_options& options = {}) {
  using namespace detail::cuda;
  const attention_job job = checked_job(context, layer, batch, queries, output, options);
  if (job.rows.empty()) return;
  if (job.has_lists()) return launch_listed(context, layer, job, batch.block_reads);
  if constexpr (requires { layer.table.of_group(0); }) {  // only a cache's own layers have summaries
    if (reads_selectively(layer, batch, options)) return launch_selective(context, layer, job, batch);
  }
  launch_attention(context, layer, job);
  if (job.bins.mass.empty()) return;
  const auto depth = std::min<std::int64_t>(detail::ceil_div(job.bins.mass.size, job.rows.size() * block_threads), 256);
  launch(
      collect_mass<attention_job>,
      {.blocks = dim3(static_cast<unsigned>(job.rows.size()), static_cast<unsigned>(depth)), .threads = block_threads},
      context.stream(), job);
}

}  // namespace kvcache
