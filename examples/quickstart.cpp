#include <iostream>
#include <kvcache/kvcache.hpp>
#include <numeric>
#include <vector>

int main() {
  const kvcache::model_shape model{.layers = 2, .query_heads = 8, .kv_heads = 2, .head_size = 64};
  kvcache::cache<kvcache::kv<kvcache::f16>, kvcache::lru> cache({.model = model, .pool_bytes = 16 << 20});
  kvcache::cpu_context cpu;  // threads, and the best instruction set

  // Stands in for a model's forward pass over every token reserved since the last step.
  const auto step = [&] {
    const kvcache::batch_view batch = cache.prepare();
    const auto tokens = static_cast<std::size_t>(batch.tokens());
    const std::vector<float> queries(tokens * 8 * 64, 0.1F);
    const std::vector<float> keys(tokens * 2 * 64, 0.2F);
    const std::vector<float> values(keys.size(), 0.3F);
    std::vector<float> output(queries.size());
    for (int index = 0; index < model.layers; ++index) {
      const auto layer = cache.view().layer(index);
      kvcache::write(cpu, layer, batch, keys, values);
      kvcache::attend(cpu, layer, batch, queries, output);
    }
  };

  std::vector<kvcache::token_id> prompt(100);
  std::iota(prompt.begin(), prompt.end(), 0);
  for (const char* tenant : {"a", "a", "b"}) {
    const auto request = cache.admit(prompt, {.salt = tenant});
    if (!request) return 1;  // no room, and nothing changed: an engine would wait or preempt
    step();
    cache.commit(request->id, std::span(prompt).subspan(request->cached_tokens));

    for (kvcache::token_id sampled = 0; sampled < 8 && cache.reserve(request->id, 1); ++sampled) {
      step();
      cache.commit(request->id, {&sampled, 1});
    }
    cache.release(request->id);
    std::cout << "tenant " << tenant << ": " << request->cached_tokens << " prompt tokens were cached\n";
  }
}
