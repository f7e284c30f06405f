// Chooses the cache's type at run time, as an engine's --cache-type flag would: kvcache-any-cache [STORAGE [EVICTION]]

#include <iostream>
#include <kvcache/cpu/cpu_context.hpp>
#include <vector>

#include "any_cache/pools.hpp"

int main(int argc, char** argv) try {
  const char* storage = argc > 1 ? argv[1] : "int8";
  const char* eviction = argc > 2 ? argv[2] : "lfu";
  const kvcache::model_shape model{.layers = 1, .query_heads = 8, .kv_heads = 2, .head_size = 64};
  kvcache::any_cache cache(cpu_pools(), {.storage = storage, .eviction = eviction},
                           {.model = model, .pool_bytes = 1 << 20});

  // From here on, all is as with a `cache`.
  const std::vector<kvcache::token_id> prompt(100, 7);
  const kvcache::sequence_id id = cache.admit(prompt).value().id;
  const kvcache::batch_view batch = cache.prepare();
  const std::vector<float> queries(prompt.size() * 8 * 64, 0.1F);
  const std::vector<float> keys(prompt.size() * 2 * 64, 0.2F);
  const std::vector<float> values(keys.size(), 0.3F);
  std::vector<float> output(queries.size());
  kvcache::cpu_context cpu;
  kvcache::write(cpu, cache.view().layer(0), batch, keys, values);
  kvcache::attend(cpu, cache.view().layer(0), batch, queries, output);
  cache.commit(id, prompt);
  std::cout << storage << " holds " << prompt.size() << " tokens in "
            << cache.statistics().used_blocks * cache.block_bytes() << " bytes, and gives 0.3 back as " << output.back()
            << '\n';
} catch (const kvcache::usage_error& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
