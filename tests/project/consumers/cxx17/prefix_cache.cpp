#include "prefix_cache.hpp"

#include <kvcache/kvcache.hpp>

struct prefix_cache::state {
  kvcache::cache<kvcache::kv<kvcache::f16>> cache{
      {.model = {.layers = 2, .query_heads = 4, .kv_heads = 2, .head_size = 32}, .pool_bytes = 1 << 20}};
};

prefix_cache::prefix_cache() : state_(std::make_unique<state>()) {}
prefix_cache::~prefix_cache() = default;

std::size_t prefix_cache::serve(const std::vector<std::int32_t>& prompt) {
  const kvcache::admission request = state_->cache.admit(prompt).value();
  state_->cache.prepare();
  state_->cache.commit(request.id, std::span(prompt).subspan(request.cached_tokens));
  state_->cache.release(request.id);
  return request.cached_tokens;
}
