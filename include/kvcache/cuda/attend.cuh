#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/cuda/cuda_context.cuh"
#include "kvcache/cuda/detail/kernel/collect_mass.cuh"
#include "kvcache/cuda/detail/kernel/launch_attention.cuh"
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

/// Checks the arguments of `attend`, and builds the kernels' job. An empty batch gives a job with no rows.
template <class Layer>
[[nodiscard]] attention_job checked_job(cuda_context& context, const Layer& layer, const batch_view& batch,
                                        const input_tensor& queries, const output_tensor& output,
                                        const attend_options& options) {
  const workspace& work = workspace_of(context);
  check_layer(layer);
  require_between("a batch's rows", batch.rows.size(), 0, workspace::max_rows);
  const auto arguments = check_attend(layer, batch.positions.size(), queries, output, options);
  require(batch.block_mass.empty() || !lists_cells<decltype(Layer::table)>,
          "block_mass takes a table of blocks, and not one of cells");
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

  // A batch that the engine built may have rows but no positions. The kernels then check the rows against the tensors.
  std::int64_t tokens =
      lesser(lesser(arguments.queries.tokens, arguments.sink_queries.tokens), arguments.output.tokens);
  if (!options.log_sum_exp.empty()) tokens = lesser(tokens, std::ssize(options.log_sum_exp) / layer.query_heads);
  if (arguments.bias.has_mask()) tokens = lesser(tokens, arguments.bias.mask.tokens);
  if (!options.mask_positions.empty()) tokens = lesser(tokens, std::ssize(options.mask_positions));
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
  launch_attention(context, layer, job);
  if (job.bins.mass.empty()) return;
  const auto depth = std::min<std::int64_t>(detail::ceil_div(job.bins.mass.size, job.rows.size() * block_threads), 256);
  launch(
      collect_mass<attention_job>,
      {.blocks = dim3(static_cast<unsigned>(job.rows.size()), static_cast<unsigned>(depth)), .threads = block_threads},
      context.stream(), job);
}

}  // namespace kvcache
