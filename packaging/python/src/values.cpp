// The structs that calls take and return.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>

#include <filesystem>
#include <kvcache/core/config.hpp>
#include <kvcache/core/step_plan.hpp>
#include <kvcache/eviction/budget.hpp>
#include <kvcache/interop/prometheus.hpp>
#include <kvcache/manager/events.hpp>
#include <map>

#include "record.hpp"
#include "requests.hpp"

namespace kvcache::python {
namespace {

nb::tuple values_of(nb::handle value, const nb::list& fields) {
  nb::list values;
  for (const nb::handle name : fields) {
    const nb::object field = value.attr(name);
    values.append(nb::isinstance<nb::list>(field) ? nb::tuple(field) : field);
  }
  return nb::tuple(values);
}

void bind_shapes(nb::module_& module) {
  record<keep_rule>(module, "KeepRule", "Which tokens a layer needs.")
      .field("name", &keep_rule::name)
      .field("tokens", &keep_rule::tokens);
  module.def("keep_all", [] { return keep_rule(); }, "Full attention.");
  module.def(
      "keep_window", [](std::int32_t count) { return keep_rule(keep_window{count}); }, "tokens"_a,
      "A query needs the latest tokens, its own included.");
  module.def(
      "keep_chunk", [](std::int32_t count) { return keep_rule(keep_chunk{count}); }, "tokens"_a,
      "A query needs only its own chunk.");

  nb::enum_<index_format>(module, "IndexFormat")
      .value("f16", index_format::f16)
      .value("bf16", index_format::bf16)
      .value("f32", index_format::f32)
      .value("fp8", index_format::fp8);
  record<index_shape>(module, "IndexShape", "A further plane: one entry of `width` channels for each `tokens` tokens.")
      .def(nb::init<int, int, index_format>(), "width"_a, "tokens"_a = 1, "format"_a = index_format::f16)
      .field("width", &index_shape::width)
      .field("tokens", &index_shape::tokens)
      .field("format", &index_shape::format);
  record<state_shape>(module, "StateShape", "Bytes that a layer keeps once for each sequence. A row is never split.")
      .def(nb::init<int, int>(), "rows"_a, "row_bytes"_a)
      .field("rows", &state_shape::rows)
      .field("row_bytes", &state_shape::row_bytes);
  record<layer_spec>(module, "LayerSpec", "What one layer keeps: any of keys and values, an index plane and states.")
      .def(nb::init<int, int, int, int, keep_rule, int, index_shape, state_shape, state_shape>(), "query_heads"_a = 0,
           "kv_heads"_a = 0, "head_size"_a = 0, "value_size"_a = 0, "keeps"_a = keep_rule(), "keys_from"_a = -1,
           nb::kw_only(), "index"_a = index_shape(), "recurrent"_a = state_shape(), "convolution"_a = state_shape())
      .field("query_heads", &layer_spec::query_heads)
      .field("kv_heads", &layer_spec::kv_heads)
      .field("head_size", &layer_spec::head_size)
      .field("value_size", &layer_spec::value_size)
      .field("keeps", &layer_spec::keeps)
      .field("keys_from", &layer_spec::keys_from)
      .field("index", &layer_spec::index)
      .field("recurrent", &layer_spec::recurrent)
      .field("convolution", &layer_spec::convolution);
  record<model_shape>(module, "ModelShape", "A model's layers. Give `layer_specs` alone, or all but that.")
      .def(nb::init<int, int, int, int, int, std::vector<int>, std::vector<layer_spec>>(), "layers"_a = 0,
           "query_heads"_a = 0, "kv_heads"_a = 0, "head_size"_a = 0, "value_size"_a = 0, "windows"_a = nb::tuple(),
           "layer_specs"_a = nb::tuple())
      .field("layers", &model_shape::layers)
      .field("query_heads", &model_shape::query_heads)
      .field("kv_heads", &model_shape::kv_heads)
      .field("head_size", &model_shape::head_size)
      .field("value_size", &model_shape::value_size)
      .field("windows", &model_shape::windows)
      .field("layer_specs", &model_shape::layer_specs);
}

void bind_configs(nb::module_& module) {
  nb::enum_<block_layout>(module, "BlockLayout")
      .value("native", block_layout::native)
      .value("token_major", block_layout::token_major)
      .value("head_major", block_layout::head_major)
      .value("transposed_keys", block_layout::transposed_keys)
      .value("interleaved", block_layout::interleaved)
      .value("joined_rows", block_layout::joined_rows);
  const sequence_limits limits;
  record<sequence_limits>(module, "SequenceLimits", "What a cache allows its sequences.")
      .def(nb::init<int, int, int>(), "sequences"_a = limits.sequences, "tokens"_a = limits.tokens,
           "rewind"_a = limits.rewind)
      .field("sequences", &sequence_limits::sequences)
      .field("tokens", &sequence_limits::tokens)
      .field("rewind", &sequence_limits::rewind);
  record<prompt_cache_config>(module, "PromptCacheConfig", "Which prompts and states to cache, and the events to keep.")
      .def(
          "__init__",
          [](prompt_cache_config* self, std::size_t min_tokens, std::size_t events, std::size_t spacing) {
            new (self) prompt_cache_config{.events = events, .min_tokens = min_tokens, .checkpoint_spacing = spacing};
          },
          "min_tokens"_a = 0, "events"_a = 0, "checkpoint_spacing"_a = 0)
      .field("min_tokens", &prompt_cache_config::min_tokens)
      .field("events", &prompt_cache_config::events)
      .field("checkpoint_spacing", &prompt_cache_config::checkpoint_spacing);
  const selective_reading reading;
  record<selective_reading>(module, "SelectiveReading", "The share of its context that a query reads, and the least.")
      .def(nb::init<float, int>(), "share"_a = reading.share, "min_tokens"_a = reading.min_tokens)
      .field("share", &selective_reading::share)
      .field("min_tokens", &selective_reading::min_tokens);
  record<slow_memory_config>(module, "SlowMemoryConfig", "A second region of the pool. On the CPU, a file in `folder`.")
      .def(
          "__init__",
          [](slow_memory_config* self, std::size_t bytes, const std::filesystem::path& folder) {
            new (self) slow_memory_config{bytes, folder.string()};
          },
          "bytes"_a = 0, "folder"_a = "")
      .field("bytes", &slow_memory_config::bytes)
      .field("folder", &slow_memory_config::folder);
  const token_budget budget;
  record<token_budget>(module, "TokenBudget", "What a sequence keeps, under an eviction that drops tokens.")
      .def(nb::init<int, int, int, int, int, int>(), "tokens"_a = budget.tokens, "sinks"_a = budget.sinks,
           "recent"_a = budget.recent, "context"_a = budget.context, "half_life"_a = budget.half_life,
           "layers"_a = budget.layers)
      .field("tokens", &token_budget::tokens)
      .field("sinks", &token_budget::sinks)
      .field("recent", &token_budget::recent)
      .field("context", &token_budget::context)
      .field("half_life", &token_budget::half_life)
      .field("layers", &token_budget::layers);
}

void bind_requests(nb::module_& module) {
  nb::enum_<cache_priority>(module, "CachePriority")
      .value("low", cache_priority::low)
      .value("normal", cache_priority::normal)
      .value("high", cache_priority::high);
  nb::enum_<miss_reason>(module, "MissReason")
      .value("none", miss_reason::none)
      .value("unseen", miss_reason::unseen)
      .value("diverged", miss_reason::diverged)
      .value("expired", miss_reason::expired)
      .value("evicted", miss_reason::evicted)
      .value("invalidated", miss_reason::invalidated)
      .value("too_short", miss_reason::too_short)
      .value("no_state", miss_reason::no_state);
  record<owned_media>(module, "MediaRange", "What is behind some placeholder tokens.")
      .def(
          "__init__",
          [](owned_media* self, std::int32_t begin, std::int32_t end, const text& digest, bool is_bidirectional) {
            new (self) owned_media{begin, end, std::string(view_of(digest)), is_bidirectional};
          },
          "begin"_a, "end"_a, "digest"_a, "is_bidirectional"_a = false)
      .field("begin", &owned_media::begin)
      .field("end", &owned_media::end)
      .field("digest", [](const owned_media& self) { return nb::bytes(self.digest.data(), self.digest.size()); })
      .field("is_bidirectional", &owned_media::is_bidirectional);
  record<sequence_id>(module, "SequenceId", "Names a live sequence.")
      .field("index", &sequence_id::index)
      .field("generation", &sequence_id::generation);
  record<admission>(module, "Admission", "A new sequence, and how much of its prompt was cached.")
      .field("id", &admission::id)
      .field("cached_tokens", &admission::cached_tokens)
      .field("reserved_tokens", &admission::reserved_tokens);
  record<prompt_usage>(module, "PromptUsage", "What became of a prompt's tokens.")
      .field("read_tokens", &prompt_usage::read_tokens)
      .field("written_tokens", &prompt_usage::written_tokens)
      .field("uncached_tokens", &prompt_usage::uncached_tokens);
  record<cache_miss>(module, "CacheMiss", "Why no more of a prompt is cached.")
      .field("reason", &cache_miss::reason)
      .field("position", &cache_miss::position);
  record<batch_row>(module, "BatchRow", "One sequence's part of a batch.")
      .field("table_row", &batch_row::table_row)
      .field("first_token", &batch_row::first_token)
      .field("tokens", &batch_row::tokens)
      .field("length", &batch_row::length);
  record<step_plan>(module, "StepPlan", "A batch in host memory: each row's sequence, and each token's position.")
      .field("sequences", &step_plan::sequences)
      .field("rows", &step_plan::rows)
      .field("positions", &step_plan::positions)
      .field("sink_positions", &step_plan::sink_positions)
      .field("checkpoints", &step_plan::checkpoints);
}

void bind_metrics(nb::module_& module) {
  using all = cache_statistics;
  record<all>(module, "CacheStatistics", "Blocks in use, idle and free, and totals.")
      .field("blocks", &all::blocks)
      .field("used_blocks", &all::used_blocks)
      .field("idle_blocks", &all::idle_blocks)
      .field("free_blocks", &all::free_blocks)
      .field("sequences", &all::sequences)
      .field("requests", &all::requests)
      .field("prompt_tokens", &all::prompt_tokens)
      .field("cached_tokens", &all::cached_tokens)
      .field("written_tokens", &all::written_tokens)
      .field("reclaimed_blocks", &all::reclaimed_blocks)
      .field("expired_blocks", &all::expired_blocks)
      .field("copied_blocks", &all::copied_blocks)
      .field("dropped_blocks", &all::dropped_blocks)
      .field("lost_events", &all::lost_events)
      .field("moved_blocks", &all::moved_blocks);
  record<cache_event>(module, "CacheEvent", "A full block that was `stored` in the prefix cache, or `removed`.")
      .field("kind", [](const cache_event& self) { return self.kind == cache_event::stored ? "stored" : "removed"; })
      .field("hash", &cache_event::hash)
      .field("parent", &cache_event::parent);
  def_request<const tokens&, int>(
      module, "prefix_hashes", "The hash of each full block of a prompt, as events name them.",
      [](const tokens& prompt, int size, const request_options& options) {
        return prefix_hashes(prompt, size, options);
      },
      "prompt"_a, "block_size"_a);

  module.def(
      "prometheus_text", [](const all& now, std::string_view labels) { return prometheus_text(now, labels); },
      "statistics"_a, "labels"_a = "", "The statistics in Prometheus's text format.");
  module.def(
      "prometheus_text",
      [](const std::vector<std::pair<all, std::map<std::string, std::string>>>& caches) {
        std::vector<labeled_statistics> labeled;
        labeled.reserve(caches.size());
        for (const auto& [now, labels] : caches) labeled.push_back({now, {labels.begin(), labels.end()}});
        return prometheus_text(labeled);
      },
      "caches"_a, "One document for several caches, each with its labels.");
}

}  // namespace

void add_value_methods(nb::handle type, const nb::list& fields) {
  const auto add = [&](const char* name, auto method, auto... extra) {
    nb::cpp_function_def(method, nb::scope(type), nb::name(name), nb::is_method(), extra...);
  };
  add(
      "__eq__",
      [fields](nb::handle self, nb::handle other) {
        return self.type().is(other.type()) && values_of(self, fields).equal(values_of(other, fields));
      },
      "other"_a.none());
  add("__hash__", [fields](nb::handle self) { return nb::hash(values_of(self, fields)); });
  add("__repr__", [fields](nb::handle self) {
    nb::list parts;
    for (const nb::handle name : fields) parts.append(nb::str("{}={!r}").format(name, self.attr(name)));
    return nb::str("{}({})").format(self.type().attr("__name__"), nb::str(", ").attr("join")(parts));
  });
}

void bind_values(nb::module_& module) {
  bind_shapes(module);
  bind_configs(module);
  bind_requests(module);
  bind_metrics(module);
}

}  // namespace kvcache::python
