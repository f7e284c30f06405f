// The cache, and the views that kernels take.

#include <nanobind/stl/pair.h>

#include <system_error>

#include "handles.hpp"
#include "requests.hpp"

namespace kvcache::python {
namespace {

device device_for([[maybe_unused]] const std::string& backend) {
#ifdef KVCACHE_WITHOUT_CUDA
  detail::require(backend != "cuda", "this kvcache has no cuda, since ", KVCACHE_WITHOUT_CUDA);
#else
  if (backend == "cuda") return {current_cuda_device()};
#endif
  return {};
}

void construct(cache_handle* self, const model_shape& model, std::size_t pool_bytes, const std::string& storage,
               const std::string& eviction, const std::string& backend, const token_budget& budget, nb::handle memory,
               int block_size, block_layout layout, const sequence_limits& limits, const prompt_cache_config& prompts,
               selective_reading reading, const slow_memory_config& slow_memory) {
  const device place = device_for(backend);
  array borrowed(memory, "memory", place, array::access::write);
  const cache_config config{.model = model,
                            .pool_bytes = pool_bytes,
                            .memory = std::as_writable_bytes(borrowed.packed<std::uint8_t>({array::any_size})),
                            .block_size = block_size,
                            .layout = layout,
                            .limits = limits,
                            .prompts = prompts,
                            .reading = reading,
                            .slow_memory = slow_memory};
  try {
    new (self) cache_handle({storage, eviction, backend, budget}, config, place, std::move(borrowed));
  } catch (const std::system_error& error) {  // from the file of slow memory
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
    throw nb::python_error();
  }
}

batch_handle prepare(cache_handle& self, std::uintptr_t stream) {
  const auto cache = self.use();
  const nb::gil_scoped_release released;
  const batch_view view = cache->prepare(stream_of(stream));
  return {&self, view, ++self.batches};
}

void bind_views(nb::module_& module) {
  nb::class_<batch_handle>(module, "Batch", "A step's tokens, for the kernels. It is valid until the next `prepare`.")
      .def("tokens", [](const batch_handle& self) { return self.view.tokens(); })
      .def(
          "cross", [](const batch_handle& self) { return batch_handle{self.cache, self.view.cross(), self.number}; },
          nb::keep_alive<0, 1>(), "The batch for cross-attention, in which each row reads its encoder's keys.");
  nb::class_<state_handle>(module, "State", "A layer's recurrent or convolution state, for the kernels.")
      .def_ro("rows", &state_handle::rows)
      .def_ro("row_bytes", &state_handle::row_bytes)
      .def("bytes", [](const state_handle& self) { return self.bytes(); });
  nb::class_<layer_handle>(module, "Layer", "One layer of a cache, for the kernels.")
      .def_ro("query_heads", &layer_handle::query_heads)
      .def_ro("kv_heads", &layer_handle::kv_heads)
      .def_ro("first_width", &layer_handle::first_width, "Of the first tensor that `write` takes.")
      .def_ro("second_width", &layer_handle::second_width)
      .def_ro("block_size", &layer_handle::block_size)
      .def_ro("window", &layer_handle::window)
      .def_ro("chunk", &layer_handle::chunk)
      .def_ro("is_shared", &layer_handle::is_shared)
      .def_ro("is_latent", &layer_handle::is_latent)
      .def_ro("index", &layer_handle::index_keys)
      .def_prop_ro(
          "recurrent", [](const layer_handle& self) { return state_handle{self.recurrent, self.cache}; },
          nb::keep_alive<0, 1>())
      .def_prop_ro(
          "convolution", [](const layer_handle& self) { return state_handle{self.convolution, self.cache}; },
          nb::keep_alive<0, 1>())
      .def("has_keys", [](const layer_handle& self) { return self.has_keys(); })
      .def("key_size", [](const layer_handle& self) { return self.key_size(); })
      .def("value_size", [](const layer_handle& self) { return self.value_size(); });
  nb::class_<view_handle>(module, "CacheView", "A cache's layers.")
      .def("layers", [](const view_handle& self) { return self.cache->use()->view().layers(); })
      .def(
          "layer",
          [](const view_handle& self, int index) {
            return layer_handle{self.cache->use()->view().layer(index), self.cache};
          },
          "index"_a, nb::keep_alive<0, 1>());
}

void bind_steps(nb::class_<cache_handle>& type) {
  def_request<cache_handle&, const tokens&>(
      type, "admit", "Starts a sequence on its longest cached prefix, and reserves the rest. None if there is no room.",
      [](cache_handle& self, const tokens& prompt, const request_options& options) {
        return self.use()->admit(prompt, options);
      },
      "prompt"_a);
  type.def(
          "reserve",
          [](cache_handle& self, sequence_id id, std::size_t count) { return self.use()->reserve(id, count); }, "id"_a,
          "tokens"_a, "Adds tokens to the next batch. False if there is no room.")
      .def(
          "reserve",
          [](cache_handle& self, const std::vector<std::pair<sequence_id, std::size_t>>& pairs) {
            std::vector<reservation> wanted;
            wanted.reserve(pairs.size());
            for (const auto& [id, count] : pairs) wanted.push_back({id, count});
            return self.use()->reserve(wanted);
          },
          "reservations"_a, "The same for several sequences: all or none.")
      .def(
          "catch_up",
          [](cache_handle& self, sequence_id id, const tokens& prompt) { return self.use()->catch_up(id, prompt); },
          "id"_a, "prompt"_a, "Skips the part of its prompt that has been cached since its admission.")
      .def("prepare", prepare, "stream"_a = 0, nb::keep_alive<0, 1>(),
           "Makes a batch of all that was reserved. On CUDA, `stream` is a stream's address.")
      .def(
          "padded_batch",
          [](cache_handle& self, int rows, std::int64_t count) {
            return batch_handle{&self, self.use()->padded_batch(rows, count), batch_handle::whichever_is_latest};
          },
          "rows"_a, "tokens"_a, nb::keep_alive<0, 1>(), "For a CUDA graph: whichever batch is the latest, padded.")
      .def("plan", [](cache_handle& self) -> step_plan { return self.use()->plan(); })
      .def(
          "view", [](cache_handle& self) { return view_handle{&self}; }, nb::keep_alive<0, 1>())
      .def(
          "observe", [](cache_handle& self) { self.use()->observe(); },
          "On CUDA, gives a budget its attention mass. Call it after the last layer.")
      .def(
          "commit", [](cache_handle& self, sequence_id id, const tokens& ids) { self.use()->commit(id, ids); }, "id"_a,
          "tokens"_a, "Names the tokens that were written. Only now can other requests reuse them.")
      .def(
          "release", [](cache_handle& self, sequence_id id) { return self.use()->release(id); }, "id"_a,
          "Ends a sequence. Its committed tokens stay cached until the blocks are needed.")
      .def(
          "fork", [](cache_handle& self, sequence_id id) { return self.use()->fork(id); }, "id"_a,
          "A second sequence that shares every block until one writes. None if there is no room.")
      .def(
          "truncate", [](cache_handle& self, sequence_id id, std::size_t end) { return self.use()->truncate(id, end); },
          "id"_a, "length"_a, "Drops the tokens past `length`, and returns the new length.")
      .def("invalidate", [](cache_handle& self) { self.use()->invalidate(); }, "Forgets all that is cached.");
}

void accept(cache_handle& self, context_handle& context, sequence_id id, const std::vector<std::int32_t>& path) {
  const auto held = lock(context.mutex);
  const auto cache = self.use();
  const nb::gil_scoped_release released;
  cache->accept(context.any(), id, path);
}

void bind_prompts_and_drafts(nb::class_<cache_handle>& type) {
  type.def(
          "next_chunk",
          [](cache_handle& self, sequence_id id, std::size_t most) { return self.use()->next_chunk(id, most); }, "id"_a,
          "most"_a, "What to reserve next: up to a checkpoint or the prompt's end, and never part of a span.")
      .def(
          "extend_prompt",
          [](cache_handle& self, sequence_id id, std::size_t end) { self.use()->extend_prompt(id, end); }, "id"_a,
          "length"_a, "Declares that the sequence's prompt goes on up to `length`.")
      .def(
          "attach_encoder",
          [](cache_handle& self, sequence_id id, sequence_id encoder) { self.use()->attach_encoder(id, encoder); },
          "id"_a, "encoder"_a, "Makes the sequence and its later forks read an encoder's keys, through `Batch.cross`.")
      .def(
          "reserve_drafts",
          [](cache_handle& self, sequence_id id, std::size_t count) { return self.use()->reserve_drafts(id, count); },
          "id"_a, "tokens"_a, "As `reserve`, for a chain of tokens that `truncate` can take back exactly.")
      .def(
          "reserve_drafts",
          [](cache_handle& self, sequence_id id, const std::vector<std::int32_t>& parents) {
            return self.use()->reserve_drafts(id, parents);
          },
          "id"_a, "parents"_a,
          "The same for a tree. A draft's parent is an earlier one, or -1 for the token before them.")
      .def("accept", accept, "context"_a, "id"_a, "path"_a,
           "Keeps one path of the tree of drafts. Then commit its tokens.");
}

void bind_questions(nb::class_<cache_handle>& type) {
  def_request<cache_handle&, const tokens&>(
      type, "probe", "How many tokens `admit` would find cached.",
      [](cache_handle& self, const tokens& prompt, const request_options& options) {
        return self.use()->probe(prompt, options);
      },
      "prompt"_a);
  def_request<cache_handle&, const tokens&>(
      type, "explain", "Why no more of the prompt is cached.",
      [](cache_handle& self, const tokens& prompt, const request_options& options) {
        return self.use()->explain(prompt, options);
      },
      "prompt"_a);
  def_request<cache_handle&, const tokens&, std::size_t>(
      type, "blocks_needed", "What a request takes to reach that length.",
      [](cache_handle& self, const tokens& prompt, std::size_t length, const request_options& options) {
        return self.use()->blocks_needed(prompt, length, options);
      },
      "prompt"_a, "length"_a);
  type.def(
          "blocks_needed",
          [](cache_handle& self, sequence_id id, std::size_t length, std::optional<std::size_t> chunk) {
            return self.use()->blocks_needed(id, length, chunk.value_or(SIZE_MAX));
          },
          "id"_a, "length"_a, "chunk"_a = nb::none(), "The same for a live sequence.")
      .def(
          "fits",
          [](cache_handle& self, std::size_t count, std::optional<std::size_t> chunk, std::int32_t budget) {
            return self.use()->fits(count, chunk.value_or(SIZE_MAX), budget);
          },
          "tokens"_a, "chunk"_a = nb::none(), "budget"_a = 0,
          "Whether a sequence could ever reach that length, alone in the pool.")
      .def(
          "blocks_freed_by", [](cache_handle& self, sequence_id id) { return self.use()->blocks_freed_by(id); }, "id"_a)
      .def(
          "min_length", [](cache_handle& self, sequence_id id) { return self.use()->min_length(id); }, "id"_a,
          "How far back `truncate` is exact.")
      .def(
          "length", [](cache_handle& self, sequence_id id) { return self.use()->length(id); }, "id"_a)
      .def(
          "usage", [](cache_handle& self, sequence_id id) { return self.use()->usage(id); }, "id"_a)
      .def("statistics", [](cache_handle& self) { return self.use()->statistics(); })
      .def("block_bytes", [](cache_handle& self) { return self.use()->block_bytes(); })
      .def(
          "used_bytes",
          [](cache_handle& self) {
            const auto cache = self.use();
            return cache->statistics().used_blocks * cache->block_bytes();
          },
          "Of the blocks that live sequences and transfers hold.")
      .def(
          "take_events",
          [](cache_handle& self) {
            std::vector<cache_event> events;
            const bool are_complete = self.use()->take_events(events);
            return std::pair(std::move(events), are_complete);
          },
          "The events since the last call, and True; or, if some were lost, one for each cached block, and False.");
}

}  // namespace

void bind_cache(nb::module_& module) {
  bind_views(module);
  nb::class_<cache_handle> type(module, "Cache", "A paged KV cache, whose policies are chosen by name.");
  type.def("__init__", construct, "model"_a, "pool_bytes"_a = 0, nb::kw_only(), "storage"_a = "f16",
           "eviction"_a = "lru", "backend"_a = "cpu", "budget"_a = token_budget(), "memory"_a = nb::none(),
           "block_size"_a = 0, "layout"_a = block_layout::native, "limits"_a = sequence_limits(),
           "prompts"_a = prompt_cache_config(), "reading"_a = selective_reading(),
           "slow_memory"_a = slow_memory_config(),
           "Give either `pool_bytes` or `memory`, a flat tensor of uint8 that the cache borrows.");
  bind_steps(type);
  bind_prompts_and_drafts(type);
  bind_questions(type);
}

}  // namespace kvcache::python
