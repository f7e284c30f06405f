#include "any_cache/pools.hpp"
#include "decode/serve.hpp"

namespace decode {
namespace {

struct cpu_attention {
  kvcache::cpu_context& cpu;

  static kvcache::batch_view prepare(kvcache::any_cache& cache) { return cache.prepare(); }
  static std::shared_ptr<std::byte> host_memory(std::size_t /*bytes*/) { return {}; }
  [[nodiscard]] kvcache::cpu_context& context() const { return cpu; }
  static void finish(kvcache::any_cache& /*cache*/) {}

  void operator()(const kvcache::any_layer& layer, const kvcache::batch_view& batch,
                  const llm::attention_tensors& tensors) const {
    kvcache::write(cpu, layer, batch, tensors.keys, tensors.values);
    kvcache::attend(cpu, layer, batch, tensors.queries, tensors.output, {.sink_queries = tensors.sink_queries});
  }
};

}  // namespace

void run_on_cpu(const job& work) {
  cpu_attention attention{work.cpu};
  serve(work, cpu_pools(), attention);
}

}  // namespace decode
