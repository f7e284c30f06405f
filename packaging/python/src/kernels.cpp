// The CPU's context, and the kernels of either back end.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include <kvcache/cpu/cpu_context.hpp>
#include <optional>

#include "handles.hpp"
#include "openmp_team.hpp"

namespace kvcache::python {
namespace {

constexpr array::access writable = array::access::write;

struct cpu_handle : context_handle {
  cpu_handle(int threads, std::optional<instruction_set> chosen)
      : team(threads == 0 ? openmp_team::find() : std::nullopt),
        context(team ? cpu_context(*team, chosen.value_or(best_instruction_set()))
                     : cpu_context(threads, chosen.value_or(best_instruction_set()))) {
    cpu = &context;
  }

  std::optional<openmp_team> team;
  cpu_context context;
};

/// Calls `kernel(context)` without the GIL, with the context and the cache to itself. `layer` may be a state, and
/// `batch` null.
void run(context_handle& context, const auto& layer, const batch_handle* batch, const auto& kernel) {
  const auto held = lock(context.mutex);
  const auto cache = layer.cache->use();
  if (batch != nullptr) {
    detail::require(batch->cache == layer.cache, "the batch and the layer are of different caches");
    detail::require(batch->number == batch_handle::whichever_is_latest || batch->number == layer.cache->batches,
                    "the batch is no longer valid: the cache has prepared another");
  }
  const nb::gil_scoped_release released;
  kernel(context.any());
}

void write_tensors(context_handle& context, const layer_handle& layer, const batch_handle& batch, nb::handle first,
                   nb::handle second) {
  const array keys(first, layer.is_latent ? "the latent tensor" : "the key tensor", layer.cache->place);
  const array values(second, layer.is_latent ? "the rotary tensor" : "the value tensor", layer.cache->place);
  const input_tensor key_tensor = keys.tensor(batch.view.tokens(), layer.kv_heads, layer.first_width);
  const input_tensor value_tensor = values.tensor(batch.view.tokens(), layer.kv_heads, layer.second_width);
  run(context, layer, &batch, [&](auto where) { write(where, layer, batch.view, key_tensor, value_tensor); });
}

void attend_tensors(context_handle& context, const layer_handle& layer, const batch_handle& batch, nb::handle queries,
                    nb::handle output, float scale, float soft_cap, nb::handle sink_queries, nb::handle sink_logits,
                    nb::handle log_sum_exp, nb::handle mask, bool holds_distances, nb::handle alibi_slopes,
                    bool is_causal, nb::handle mask_positions, nb::handle chosen, int run_tokens) {
  const device place = layer.cache->place;
  const std::int64_t tokens = batch.view.tokens();
  const int heads = layer.query_heads;
  const array input(queries, "queries", place);
  const array result(output, "output", place, writable);
  const array turned(sink_queries, "sink_queries", place);
  const array sinks(sink_logits, "sink_logits", place);
  const array sums(log_sum_exp, "log_sum_exp", place, writable);
  const array bias(mask, "mask", place);
  const array slopes(alibi_slopes, "alibi_slopes", place);
  const array ends(mask_positions, "mask_positions", place);
  const array lists(chosen, "chosen", place);

  const input_tensor query_tensor = input.tensor(tokens, heads, layer.key_size());
  const output_tensor result_tensor = result.tensor(tokens, heads, layer.value_size());
  attend_options options{.scale = scale,
                         .soft_cap = soft_cap,
                         .sink_queries = turned.tensor(tokens, heads, layer.key_size()),
                         .sink_logits = sinks.packed<float>({heads}),
                         .log_sum_exp = sums.packed<float>({tokens, heads}),
                         .mask = {.values = bias.tensor(tokens, array::any_size, array::any_size)},
                         .alibi_slopes = slopes.packed<float>({heads}),
                         .is_causal = is_causal,
                         .mask_positions = ends.packed<std::int32_t>({tokens})};
  if (ends.is_missing())
    options.mask_positions = {batch.view.mask_positions.data(),
                              static_cast<std::size_t>(batch.view.mask_positions.size())};
  if (!lists.is_missing()) {
    const auto indices = lists.packed<std::int32_t>({tokens, array::any_size, array::any_size});
    detail::require_between("the heads of chosen", lists.size(1), 1, layer.kv_heads);
    detail::require_between("the length of chosen's lists", lists.size(2), 1, INT32_MAX);
    options.chosen = {indices, static_cast<int>(lists.size(2)), static_cast<int>(lists.size(1)), run_tokens};
  }
  if (!bias.is_missing()) {
    detail::require_between("the mask's heads", bias.size(1), 1, heads);
    detail::require_between("the mask's keys", bias.size(2), 1, INT32_MAX);
    options.mask.heads = static_cast<int>(bias.size(1));
    options.mask.keys = static_cast<int>(bias.size(2));
    options.mask.holds_distances = holds_distances;
  }
  run(context, layer, &batch,
      [&](auto where) { attend(where, layer, batch.view, query_tensor, result_tensor, options); });
}

position_range range_of(const char* name, std::pair<std::int32_t, std::int32_t> ends) {
  detail::require(0 <= ends.first && ends.first <= ends.second, "the ", name, " from ", ends.first, " up to ",
                  ends.second, " must not be negative or go backwards");
  return {ends.first, ends.second};
}

void gather_tensors(context_handle& context, const layer_handle& layer, std::int32_t table_row,
                    std::pair<std::int32_t, std::int32_t> positions, nb::handle first, nb::handle second) {
  const position_range range = range_of("positions", positions);
  const array keys(first, "the first tensor", layer.cache->place, writable);
  const array values(second, "the second tensor", layer.cache->place, writable);
  const output_tensor key_tensor = keys.tensor(range.end - range.begin, layer.kv_heads, layer.first_width);
  const output_tensor value_tensor = values.tensor(range.end - range.begin, layer.kv_heads, layer.second_width);
  run(context, layer, nullptr, [&](auto where) { gather(where, layer, table_row, range, key_tensor, value_tensor); });
}

int index_width(const layer_handle& layer) {
  detail::require(layer.index_keys.width > 0, "layer ", layer.index, " has no index plane");
  return layer.index_keys.width;
}

void write_index_tensor(context_handle& context, const layer_handle& layer, const batch_handle& batch,
                        nb::handle rows) {
  const array entries(rows, "rows", layer.cache->place);
  const input_tensor tensor = entries.matrix(batch.view.tokens(), index_width(layer));
  run(context, layer, &batch, [&](auto where) { write_index(where, layer, batch.view, tensor); });
}

void gather_index_tensor(context_handle& context, const layer_handle& layer, std::int32_t table_row,
                         std::pair<std::int32_t, std::int32_t> entries, nb::handle rows) {
  const position_range range = range_of("entries", entries);
  const array result(rows, "rows", layer.cache->place, writable);
  const output_tensor tensor = result.matrix(range.end - range.begin, index_width(layer));
  run(context, layer, nullptr, [&](auto where) { gather_index(where, layer, table_row, range, tensor); });
}

std::span<std::byte> bytes_of(const array& states, const state_handle& state, const batch_handle& batch) {
  detail::require(!state.empty(), "layer ", state.layer, " has no ", state.is_convolution ? "convolution" : "recurrent",
                  " state");
  return std::as_writable_bytes(states.packed<std::uint8_t>({batch.view.rows.size(), state.bytes()}));
}

void read_state_tensor(context_handle& context, const state_handle& state, const batch_handle& batch,
                       nb::handle states) {
  const array result(states, "states", state.cache->place, writable);
  const std::span<std::byte> bytes = bytes_of(result, state, batch);
  run(context, state, &batch, [&](auto where) { read_state(where, state, batch.view, bytes); });
}

void write_state_tensor(context_handle& context, const state_handle& state, const batch_handle& batch,
                        nb::handle states, int back) {
  const array given(states, "states", state.cache->place);
  const std::span<const std::byte> bytes = bytes_of(given, state, batch);
  run(context, state, &batch, [&](auto where) { write_state(where, state, batch.view, bytes, back); });
}

}  // namespace

void bind_contexts(nb::module_& module) {
  nb::enum_<instruction_set>(module, "InstructionSet")
      .value("portable", instruction_set::portable)
      .value("avx2", instruction_set::avx2)
      .value("avx512", instruction_set::avx512)
      .value("neon", instruction_set::neon);
  const nb::class_<context_handle> base(module, "Context", "Where kernels run.");
  nb::class_<cpu_handle, context_handle>(module, "CpuContext", "The threads and instruction set of the CPU's kernels.")
      .def(nb::init<int, std::optional<instruction_set>>(), "threads"_a = 0, "instructions"_a = nb::none(),
           "With 0 threads, it runs on PyTorch's if that is imported, and otherwise starts one for each CPU.")
      .def("threads", [](const cpu_handle& self) { return self.context.threads(); })
      .def("instructions", [](const cpu_handle& self) { return self.context.instructions(); });
}

void bind_kernels(nb::module_& module) {
  module.def("write", write_tensors, "context"_a, "layer"_a, "batch"_a, "first"_a, "second"_a,
             "Stores the batch's keys and values, or latent and rotary parts: each [token][KV head][channel].");
  module.def("attend", attend_tensors, "context"_a, "layer"_a, "batch"_a, "queries"_a, "output"_a, nb::kw_only(),
             "scale"_a = 0.0, "soft_cap"_a = 0.0, "sink_queries"_a = nb::none(), "sink_logits"_a = nb::none(),
             "log_sum_exp"_a = nb::none(), "mask"_a = nb::none(), "holds_distances"_a = false,
             "alibi_slopes"_a = nb::none(), "is_causal"_a = true, "mask_positions"_a = nb::none(),
             "chosen"_a = nb::none(), "run_tokens"_a = 1,
             "Attention for every token of the batch. `queries` and `output` are [token][query head][channel], and\n"
             "`mask` is [token][1 or query head][key position]. `chosen` is [token][1 or KV head][choice], of int32:\n"
             "the only runs of `run_tokens` keys to read. `mask_positions` are by default those of the batch's spans.");
  module.def("gather", gather_tensors, "context"_a, "layer"_a, "table_row"_a, "positions"_a, "first"_a, "second"_a,
             "Decodes the positions (begin, end) of the sequence whose `index` is `table_row`.");
  module.def("write_index", write_index_tensor, "context"_a, "layer"_a, "batch"_a, "rows"_a,
             "Of [token][channel], stores the rows of the tokens that end an entry of the index plane.");
  module.def("gather_index", gather_index_tensor, "context"_a, "layer"_a, "table_row"_a, "entries"_a, "rows"_a,
             "Decodes the entries (begin, end) of a sequence's index plane, into [entry][channel].");
  module.def("read_state", read_state_tensor, "context"_a, "state"_a, "batch"_a, "states"_a,
             "Fills [batch row][byte], of uint8, with the state before each row's first token.");
  module.def("write_state", write_state_tensor, "context"_a, "state"_a, "batch"_a, "states"_a, "back"_a = 0,
             "Stores the state after each row's last token, or for drafts that so many tokens `back`.");
}

}  // namespace kvcache::python
