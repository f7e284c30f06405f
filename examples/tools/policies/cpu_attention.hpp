#pragma once

#include <kvcache/kvcache.hpp>

#include "llm/llama.hpp"

namespace policies {

/// One layer of the model's attention.
template <class Storage>
struct cpu_kernels {
  using layer_type = typename kvcache::cache<Storage>::view_type::layer_type;
  static void run(kvcache::cpu_context& cpu, const layer_type& layer, const kvcache::batch_view& batch,
                  const llm::attention_tensors& tensors);
};

template <class Storage>
void cpu_kernels<Storage>::run(kvcache::cpu_context& cpu, const layer_type& layer, const kvcache::batch_view& batch,
                               const llm::attention_tensors& tensors) {
  kvcache::write(cpu, layer, batch, tensors.keys, tensors.values);
  const kvcache::attend_options options{.sink_queries = tensors.sink_queries};
  kvcache::attend(cpu, layer, batch, tensors.queries, tensors.output, options);
}

// These are compiled once, for all the programs.
extern template struct cpu_kernels<kvcache::kv<kvcache::f32>>;
extern template struct cpu_kernels<kvcache::kv<kvcache::f16>>;
extern template struct cpu_kernels<kvcache::kv<kvcache::bf16>>;
extern template struct cpu_kernels<kvcache::kv<kvcache::int8>>;
extern template struct cpu_kernels<kvcache::kv<kvcache::fp8_e4m3>>;
extern template struct cpu_kernels<kvcache::kv<kvcache::fp8_e5m2>>;
extern template struct cpu_kernels<kvcache::kv<kvcache::int4>>;

struct cpu_attention {
  using backend = kvcache::cpu_backend;
  kvcache::cpu_context& cpu;

  static kvcache::batch_view prepare(auto& cache) { return cache.prepare(); }
  static std::shared_ptr<std::byte> host_memory(std::size_t /*bytes*/) { return {}; }
  static void finish(auto& /*cache*/) {}

  template <class Layer>
  void operator()(const Layer& layer, const kvcache::batch_view& batch, const llm::attention_tensors& tensors) const {
    cpu_kernels<typename Layer::storage>::run(cpu, layer, batch, tensors);
  }
};

}  // namespace policies
