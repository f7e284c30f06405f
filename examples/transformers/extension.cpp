// A PyTorch extension over one cache, whose policies are named at run time. paged_cache.py drives it.

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <kvcache/kvcache.hpp>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace {

using tokens = std::vector<kvcache::token_id>;

/// Runs the kernels on PyTorch's own threads.
struct torch_threads {
  static int threads() { return at::get_num_threads(); }
  static void parallel_for(int count, kvcache::task_ref task) {
    at::parallel_for(0, count, 1, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t index = begin; index < end; ++index) task(static_cast<int>(index));
    });
  }
};

kvcache::output_tensor tensor_of(const at::Tensor& values) {
  TORCH_CHECK(values.is_cpu() && values.is_contiguous(), "the cache takes contiguous tensors on the CPU");
  const auto size = static_cast<std::size_t>(values.numel());
  if (values.scalar_type() == at::kHalf) return std::span(static_cast<kvcache::half*>(values.data_ptr()), size);
  if (values.scalar_type() == at::kBFloat16) return std::span(static_cast<kvcache::bfloat16*>(values.data_ptr()), size);
  return std::span(values.data_ptr<float>(), size);
}

template <class... Evictions>
using any_cache_with = std::variant<
    kvcache::cache<kvcache::kv<kvcache::f32>, Evictions>..., kvcache::cache<kvcache::kv<kvcache::f16>, Evictions>...,
    kvcache::cache<kvcache::kv<kvcache::bf16>, Evictions>..., kvcache::cache<kvcache::kv<kvcache::int8>, Evictions>...,
    kvcache::cache<kvcache::kv<kvcache::fp8_e4m3>, Evictions>...,
    kvcache::cache<kvcache::kv<kvcache::int4>, Evictions>...>;
using any_cache = any_cache_with<kvcache::lru, kvcache::lfu, kvcache::fifo, kvcache::sink_window<>>;

template <class Eviction>
any_cache make_cache(const kvcache::cache_config& config, const std::string& storage, Eviction eviction) {
  const auto make = [&]<class Format>(Format) -> any_cache {
    return kvcache::cache<kvcache::kv<Format>, Eviction>(config, std::move(eviction));
  };
  if (storage == "f32") return make(kvcache::f32());
  if (storage == "f16") return make(kvcache::f16());
  if (storage == "bf16") return make(kvcache::bf16());
  if (storage == "int8") return make(kvcache::int8());
  if (storage == "fp8") return make(kvcache::fp8_e4m3());
  if (storage == "int4") return make(kvcache::int4());
  throw kvcache::usage_error("storage (" + storage + ") must be f32, f16, bf16, int8, fp8 or int4");
}

any_cache make_cache(const kvcache::cache_config& config, const std::string& storage, const std::string& eviction,
                     kvcache::token_retention retention) {
  if (eviction == "lru") return make_cache(config, storage, kvcache::lru());
  if (eviction == "lfu") return make_cache(config, storage, kvcache::lfu());
  if (eviction == "fifo") return make_cache(config, storage, kvcache::fifo());
  if (eviction == "sink-window") return make_cache(config, storage, kvcache::sink_window<>(retention));
  throw kvcache::usage_error("eviction (" + eviction + ") must be lru, lfu, fifo or sink-window");
}

struct pool {
  any_cache cache;
  torch_threads threads{};
  kvcache::cpu_context cpu{threads};
  kvcache::batch_view batch{};

  /// Tensors are [token][head][channel].
  at::Tensor attend(int layer_index, const at::Tensor& queries, const std::optional<at::Tensor>& sink_queries,
                    const at::Tensor& keys, const at::Tensor& values, float scale, float soft_cap,
                    const std::vector<float>& sink_logits) {
    at::Tensor output = at::empty({queries.size(0), queries.size(1), values.size(2)}, queries.options());
    kvcache::attend_options options{.scale = scale, .soft_cap = soft_cap, .sink_logits = sink_logits};
    if (sink_queries) options.sink_queries = tensor_of(*sink_queries);
    std::visit(
        [&](const auto& chosen) {
          const auto layer = chosen.view().layer(layer_index);
          kvcache::write(cpu, layer, batch, tensor_of(keys), tensor_of(values));
          kvcache::attend(cpu, layer, batch, tensor_of(queries), tensor_of(output), options);
        },
        cache);
    return output;
  }
};

/// A method of `pool` that passes its `Arguments` to `call`, after the cache.
template <class... Arguments>
auto on_cache(auto call) {
  return [call](pool& self, const Arguments&... arguments) {
    return std::visit([&](auto& cache) { return call(cache, arguments...); }, self.cache);
  };
}

}  // namespace

PYBIND11_MODULE(kvcache_extension, module) {
  namespace py = pybind11;
  using kvcache::sequence_id;
  const py::class_<sequence_id> opaque(module, "SequenceId");
  py::class_<kvcache::admission>(module, "Admission")
      .def_readonly("id", &kvcache::admission::id)
      .def_readonly("cached_tokens", &kvcache::admission::cached_tokens);

  py::class_<pool>(module, "Pool")
      .def(py::init([](int layers, int query_heads, int kv_heads, int head_size, const std::vector<int>& windows,
                       std::size_t bytes, const std::string& storage, const std::string& eviction, int sinks,
                       int window) {
        const kvcache::model_shape model{.layers = layers,
                                         .query_heads = query_heads,
                                         .kv_heads = kv_heads,
                                         .head_size = head_size,
                                         .windows = windows};
        return std::make_unique<pool>(
            make_cache({.model = model, .pool_bytes = bytes}, storage, eviction, {sinks, window}));
      }))
      .def("admit", on_cache<tokens, std::string>([](auto& cache, const tokens& prompt, const std::string& salt) {
             return cache.admit(prompt, {.salt = salt});
           }))
      .def("reserve", on_cache<sequence_id, std::size_t>(
                          [](auto& cache, auto id, auto count) { return cache.reserve(id, count); }))
      .def("commit",
           on_cache<sequence_id, tokens>([](auto& cache, auto id, const auto& ids) { cache.commit(id, ids); }))
      .def("fork", on_cache<sequence_id>([](auto& cache, auto id) { return cache.fork(id); }))
      .def("length", on_cache<sequence_id>([](auto& cache, auto id) { return cache.length(id); }))
      .def("truncate", on_cache<sequence_id, std::size_t>(
                           [](auto& cache, auto id, auto length) { return cache.truncate(id, length); }))
      .def("release", on_cache<sequence_id>([](auto& cache, auto id) { cache.release(id); }))
      .def("used_bytes", on_cache<>([](auto& cache) { return cache.statistics().used_blocks * cache.block_bytes(); }))
      .def("positions",
           on_cache<>([](auto& cache) { return std::pair(cache.plan().positions, cache.plan().sink_positions); }))
      .def("prepare",
           [](pool& self) { self.batch = std::visit([](auto& cache) { return cache.prepare(); }, self.cache); })
      .def("attend", &pool::attend);
}
