#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>

#include "kvcache/cuda/cuda_context.cuh"
#include "kvcache/cuda/kernel/collect_mass.cuh"
#include "kvcache/cuda/kernel/launch_attention.cuh"
#include "kvcache/view/batch_view.hpp"

namespace kvcache {
namespace detail::cuda {

template <class Layer>
[[nodiscard]] mass_cells clear_cells(cuda_context& context, const Layer& layer, layer_mass mass) {
  if (mass.empty()) return {};
  require_reachable(mass.first, "block_mass");
  mass_cells cells{.mass = mass,
                   .query_heads = layer.query_heads,
                   .block_size = layer.block_size,
                   .keys = std::gcd(layer.block_size, strip_keys)};
  cells.logarithms = scratch_of(context, cells.size());
  check(cudaMemsetAsync(cells.logarithms, mass_cells::empty_byte,
                        static_cast<std::size_t>(cells.size()) * sizeof(float), context.stream()),
        "could not clear the scratch memory for block_mass");
  return cells;
}

}  // namespace detail::cuda

/// `attend` on the context's stream, with every tensor and option in device memory. The output of a
/// padding token is left as it was. The same batch gives the same bits on the same GPU, but a query's
/// last bits depend on what else is in its batch.
template <class Storage, class Table>
void attend(cuda_context& context, const layer_view<Storage, Table>& layer, const batch_view& batch,
            input_tensor queries, output_tensor output, const attend_options& options = {}) {
  using namespace detail::cuda;
  check_layer(layer);
  detail::require_between("a batch's rows", batch.rows.size(), 0, workspace::most_rows);
  const auto arguments = detail::check_attend(layer, batch.positions.size(), queries, output, options);
  if (batch.rows.empty()) return;
  require_reachable(batch.rows.data(), "the batch");
  require_reachable(arguments.queries.data, "queries");
  require_reachable(arguments.output.data, "output");
  require_reachable(options.sink_queries.empty() ? nullptr : arguments.sink_queries.data, "sink_queries");
  require_reachable(arguments.sink_logits, "sink_logits");
  require_reachable(arguments.log_sum_exp, "log_sum_exp");

  // A batch of the engine's own may have only rows, which the kernels then check against the tensors.
  std::int64_t tokens = std::min({arguments.queries.tokens, arguments.sink_queries.tokens, arguments.output.tokens});
  if (!options.log_sum_exp.empty()) tokens = std::min(tokens, std::ssize(options.log_sum_exp) / layer.query_heads);
  if (!batch.positions.empty()) tokens = batch.positions.size();

  const attention_job job{.arguments = arguments,
                          .work = workspace_of(context),
                          .kv_heads = layer.kv_heads,
                          .group_size = layer.queries_per_kv_head(),
                          .value_size = layer.value_size(),
                          .window = layer.window,
                          .staged_block = detail::staged_block_size(layer),
                          .cells = clear_cells(context, layer, detail::block_mass_of(batch, layer.group))};
  const row_choice all{.rows = batch.rows,
                       .tokens = tokens,
                       .has_sink_queries = !options.sink_queries.empty(),
                       .masses = job.cells.mass.size};
  launch_best(layer, job, all, context.stream());
  if (all.masses == 0) return;
  const std::int64_t depth = std::min<std::int64_t>(detail::ceil_div(all.masses, all.rows.size() * block_threads), 256);
  launch(
      collect_mass<mass_cells>,
      {.blocks = dim3(static_cast<unsigned>(all.rows.size()), static_cast<unsigned>(depth)), .threads = block_threads},
      context.stream(), job.cells, all, layer.table.rows());
}

}  // namespace kvcache
