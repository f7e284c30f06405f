// A model whose layers differ: in their heads, in what they keep, and in whose keys they read.

#include <iostream>
#include <kvcache/kvcache.hpp>
#include <vector>

int main() {
  const kvcache::model_shape model{
      .layer_specs = {
          {.query_heads = 8, .kv_heads = 2, .head_size = 64, .keeps = kvcache::keep_window{128}},
          {.query_heads = 8, .kv_heads = 2, .head_size = 64, .keeps = kvcache::keep_chunk{256}},
          {.query_heads = 8, .kv_heads = 1, .head_size = 128},
          {.query_heads = 4, .kv_heads = 1, .head_size = 128, .keys_from = 2},
      }};
  kvcache::cache<kvcache::kv<kvcache::f16>> cache({.model = model, .pool_bytes = 4 << 20});
  kvcache::cpu_context cpu;

  const std::vector<kvcache::token_id> prompt(1000, 7);
  const kvcache::sequence_id id = cache.admit(prompt).value().id;
  const kvcache::batch_view batch = cache.prepare();
  const std::vector<float> input(prompt.size() * 8 * 128, 0.1F);  // stands in for each layer's queries, keys and values
  std::vector<float> output(input.size());
  for (int index = 0; index < cache.view().layers(); ++index) {
    const auto layer = cache.view().layer(index);
    if (!layer.is_shared) kvcache::write(cpu, layer, batch, input, input);
    kvcache::attend(cpu, layer, batch, input, output);
  }
  cache.commit(id, prompt);

  for (int index = 0; index < cache.view().layers(); ++index) {
    const auto layer = cache.view().layer(index);
    std::cout << "layer " << index << (layer.is_shared ? " shares " : " keeps ")
              << cache.table(layer.group).size(id.index) << " blocks\n";
  }
}
