// The sizing calls, with the storage as a name.

#include <nanobind/stl/string.h>

#include <kvcache/storage/format_names.hpp>
#include <kvcache/storage/storage.hpp>
#include <kvcache/view/sizing.hpp>
#include <optional>
#include <string>

#include "record.hpp"

namespace kvcache::python {
namespace {

/// Returns `call(storage)`, for the storage of that name.
auto with_storage(const std::string& name, const auto& call) {
  const std::string prefix = name.starts_with("latent-") ? "latent-" : "";
  const std::string format = canonical_format_name(name.substr(prefix.size()));
  std::optional<decltype(call(kv<f16>()))> result;
  std::string known;
  for_each_format([&]<class Format>(std::string_view each, Format /*format*/) {
    if (each == format) result = prefix.empty() ? call(kv<Format>()) : call(latent<Format>());
    known.append(known.empty() ? "" : ", ").append(prefix).append(each);
  });
  if (!result) detail::fail("storage (", name, ") must be one of ", known);
  return *result;
}

/// Binds `call(storage, model, numbers..., options)`, with the storage and the options as keywords.
template <class... Numbers>
void def_sizing(nb::module_& module, const char* name, const char* doc, auto call, const auto&... names) {
  const sizing_options usual;
  module.def(
      name,
      [call](const model_shape& model, Numbers... numbers, const std::string& storage, int block_size, int rewind,
             int sequences, int max_tokens, selective_reading reading) {
        const sizing_options options{block_size, rewind, sequences, max_tokens, reading};
        return with_storage(storage, [&](auto chosen) { return call(chosen, model, numbers..., options); });
      },
      "model"_a, names..., nb::kw_only(), "storage"_a = "f16", "block_size"_a = usual.block_size,
      "rewind"_a = usual.rewind, "sequences"_a = usual.sequences, "max_tokens"_a = usual.tokens,
      "reading"_a = usual.reading, doc);
}

}  // namespace

void bind_sizing(nb::module_& module) {
  using number = std::uint64_t;
  record<context_size>(module, "ContextSize", "The memory of one sequence.")
      .field("bytes_per_token", &context_size::bytes_per_token)
      .field("bytes", &context_size::bytes)
      .field("pool_bytes", &context_size::pool_bytes)
      .field("index_bytes", &context_size::index_bytes)
      .field("state_bytes", &context_size::state_bytes)
      .field("summary_bytes", &context_size::summary_bytes);
  def_sizing<number>(
      module, "size_of_context", "The memory of one sequence of that length.",
      []<class Storage>(Storage, const auto&... arguments) { return size_of_context<Storage>(arguments...); },
      "tokens"_a);
  def_sizing<number, number>(
      module, "sequences_that_fit", "How many sequences of that length a pool holds, if they share no prefix.",
      []<class Storage>(Storage, const auto&... arguments) { return sequences_that_fit<Storage>(arguments...); },
      "tokens"_a, "pool_bytes"_a);
  def_sizing<number>(
      module, "bookkeeping_bytes", "What a cache allocates besides its pool.",
      []<class Storage>(Storage, const auto&... arguments) { return bookkeeping_bytes<Storage>(arguments...); },
      "pool_bytes"_a);
  def_sizing<number>(
      module, "pool_that_fits", "The `pool_bytes` to ask for, so that the pool and its bookkeeping fit.",
      []<class Storage>(Storage, const auto&... arguments) { return pool_that_fits<Storage>(arguments...); },
      "memory_bytes"_a);
}

}  // namespace kvcache::python
