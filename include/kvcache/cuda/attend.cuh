#pragma once

#include <algorithm>
#include <cstdint>

#include "kvcache/cuda/cuda_context.cuh"
#include "kvcache/cuda/kernel/launch_attention.cuh"
#include "kvcache/view/batch_view.hpp"

namespace kvcache {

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
                          .staged_block = detail::staged_block_size(layer)};
  launch_best(layer, job, {.rows = batch.rows, .tokens = tokens, .has_sink_queries = !options.sink_queries.empty()},
              context.stream());
}

}  // namespace kvcache
