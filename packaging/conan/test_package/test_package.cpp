#include <kvcache/kvcache.hpp>

int main() {
  kvcache::cache<kvcache::kv<kvcache::f16>> cache(
      {.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = 16}, .pool_bytes = 4096});
  const kvcache::token_id prompt[] = {1, 2, 3};
  return cache.admit(prompt) && cache.prepare().tokens() == 3 ? 0 : 1;
}
