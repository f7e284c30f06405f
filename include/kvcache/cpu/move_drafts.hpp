#pragma once

#include "kvcache/cpu/cpu_context.hpp"
#include "kvcache/cpu/detail/summarize.hpp"
#include "kvcache/view/detail/draft_moves.hpp"

namespace kvcache {

/// Moves the path that `manager::accept` returned to the front of its tree, in one layer, which is then as if the path
/// had been written alone. Call it once for every layer, before the next `prepare`. `cache::accept` does.
template <class Storage, class Table>
void move_drafts(cpu_context& context, const layer_view<Storage, Table>& layer, const draft_path& path) {
  if (!detail::check_path(layer, memory_space::host, path)) return;
  detail::require(detail::holds_drafts(layer, path), "table row ", path.table_row,
                  " does not hold the drafts from position ", path.first, ": move them before the next prepare");
  auto* const keys = schedule_of(context).memory().template at_least<float>(summary_tokens * layer.key_size());
  for (int head = 0; head < layer.kv_heads; ++head) {
    detail::move_head(layer, path, head, {});
    detail::reseal_head(layer, path, head, {});
    if (layer.summaries.empty()) continue;
    detail::for_each_refilled(path, detail::final_tokens(layer), [&](std::int32_t last) {
      detail::cpu::summarize_up_to(layer, layer.find(path.table_row, last), head, keys);
    });
  }
  if (!layer.index.empty()) detail::move_head(layer, path, layer.kv_heads, {});
}

}  // namespace kvcache
