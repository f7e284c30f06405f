#pragma once

#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/cpu/cpu_context.hpp"
#include "kvcache/cpu/detail/checks.hpp"
#include "kvcache/cpu/detail/choose_dots.hpp"
#include "kvcache/cpu/detail/kernel/collect_mass.hpp"
#include "kvcache/cpu/detail/make_lists.hpp"
#include "kvcache/cpu/detail/read_ahead.hpp"
#include "kvcache/cpu/detail/simd/all.hpp"
#include "kvcache/view/attend_options.hpp"

namespace kvcache {
namespace detail::cpu {

template <class Layer>
[[nodiscard]] auto* attend_kernel([[maybe_unused]] instruction_set instructions) noexcept {
#ifdef KVCACHE_X86_64
  if (instructions == instruction_set::avx512) return &avx512::attend_tasks<Layer>;
  if (instructions == instruction_set::avx2) return &avx2::attend_tasks<Layer>;
#elif defined(__aarch64__)
  if (instructions == instruction_set::neon) return &neon::attend_tasks<Layer>;
#endif
  return &portable::attend_tasks<Layer>;
}

}  // namespace detail::cpu

/// Attention, causal by default, for every token of the batch, over the keys and values that `write` has stored, this
/// batch's included. `queries` is [token][query head][key size] and `output` is [token][query head][value size]. A
/// query that sees no key gets zeros. Blocks that several decoding rows begin with are read once, unless there is a
/// mask or ALiBi. Against int8, int4, q8_0 and q4_0 codes, queries and weights are rounded to integers. Against bf16,
/// with bf16 queries, weights are rounded to bf16 if the CPU has bf16 dot products.
///
/// On one CPU and instruction set, a query's result is the same to the bit whatever else is in the batch, how
/// its prompt was chunked, and how many threads ran.
template <class Storage, class Table>
void attend(cpu_context& context, const layer_view<Storage, Table>& layer, const batch_view& batch,
            input_tensor queries, output_tensor output, const attend_options& options = {}) {
  detail::validate(layer, memory_space::host);
  const std::int64_t tokens = detail::cpu::check_rows(layer, batch, options);
  const detail::attend_arguments arguments = detail::check_attend(layer, batch, tokens, queries, output, options);

  const detail::layer_mass mass = detail::block_mass_of(batch, layer.group);
  detail::cpu::schedule& work = schedule_of(context);
  const detail::cpu::attention_shape shape{
      .kv_heads = layer.kv_heads,
      .group_size = layer.queries_per_kv_head(),
      .key_size = layer.key_size(),
      .value_size = layer.value_size(),
      .span = layer.span(),
      .block_size = layer.block_size,
      .staged_block = detail::staged_block_size(layer),
      .reports_mass = !mass.empty(),
      .is_token_major = detail::cpu::is_token_major(layer.first) && detail::cpu::is_token_major(layer.second),
      .causality = arguments.causality,
      .has_bias = !arguments.bias.empty(),
      .has_chosen_keys = !arguments.chosen.empty(),
      .has_summaries = !layer.summaries.empty()};
  detail::cpu::make_lists(context, layer, batch, arguments, shape);
  if constexpr (requires { layer.table.of_group(0); }) {
    if (batch.paged_from < layer.blocks)
      detail::cpu::read_ahead(context, layer.table, detail::cpu::sections_of(layer), batch, layer.block_size);
  }
  const auto kernel = detail::cpu::attend_kernel<layer_view<Storage, Table>>(context.instructions());
  const detail::cpu::plane_dots dots = detail::cpu::choose_dots(context.instructions(), layer, arguments);
  const auto run = [&](int worker) { kernel(layer, arguments, dots, work, worker); };
  if (work.plan_prefixes(shape, layer.table, batch.rows, context.threads())) context.parallel_for(work.workers(), run);
  work.plan_rows(layer.table, batch.rows, context.threads());
  context.parallel_for(work.workers(), run);
  if (mass.empty()) return;
  const int workers = static_cast<int>(detail::lesser<std::int64_t>(work.workers(), batch.rows.size()));
  context.parallel_for(workers,
                       [&](int worker) { detail::cpu::collect_mass(layer.table, work, mass, worker, workers); });
}

}  // namespace kvcache
