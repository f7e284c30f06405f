#include "quality/reader.hpp"

#include <memory>
#include <numeric>

#include "formats/ggml_formats.hpp"
#include "formats/rotated.hpp"
#include "policies/by_name.hpp"
#include "policies/cpu_attention.hpp"

namespace quality {
namespace {

void with_storage(const std::string& name, const auto& use) {
  using kvcache::kv;
  policies::with_storage(name, use);
  if (name == "int8-int4") use(kv<kvcache::int8, kvcache::int4>());
  if (name == "q8_0") use(kv<formats::q8_0>());
  if (name == "q4_0") use(kv<formats::q4_0>());
  if (name == "q8_0-rotated") use(kv<formats::rotated<formats::q8_0>>());
  if (name == "q4_0-rotated") use(kv<formats::rotated<formats::q4_0>>());
}

/// A query reads its own chunk through the cache, exactly as it would in decoding: the kernels' results do
/// not depend on how a sequence is cut into chunks.
template <class Storage>
reader reader_for(llm::llama& model, kvcache::cpu_context& cpu, const auto& make_eviction, std::size_t tokens,
                  std::size_t chunk) {
  using cache_type = kvcache::cache<Storage, decltype(make_eviction())>;
  kvcache::cache_config config{.model = model.config().attention, .limits = {.sequences = 1}};
  std::shared_ptr<cache_type> cache;
  for (std::size_t blocks = 4 * static_cast<std::size_t>(config.model.layers); !cache || !cache->fits(tokens, chunk);
       blocks *= 2) {
    config.pool_bytes = blocks * cache_type::block_bytes(config);
    cache = std::make_shared<cache_type>(config, make_eviction());
  }
  const kvcache::sequence_id id = cache->admit({}).value().id;

  const auto feed = [&model, &cpu, cache, id](std::span<const kvcache::token_id> ids) {
    if (!cache->reserve(id, ids.size())) throw std::logic_error("the pool is too small");
    const kvcache::batch_view batch = cache->prepare();
    model.forward(ids, cache->plan().positions, cache->plan().sink_positions,
                  [&](int layer, const llm::attention_tensors& tensors) {
                    policies::cpu_kernels<Storage>::run(cpu, cache->view().layer(layer), batch, tensors);
                  });
    cache->commit(id, ids);
    std::vector<std::size_t> all(ids.size());
    std::iota(all.begin(), all.end(), 0);
    return model.logits(all);
  };
  return {feed, [cache] { return cache->statistics().used_blocks * cache->block_bytes(); }};
}

}  // namespace

std::vector<std::string> storage_names() {
  std::vector<std::string> names = policies::storage_names;
  names.insert(names.end(), {"int8-int4", "q8_0", "q4_0", "q8_0-rotated", "q4_0-rotated"});
  return names;
}

reader make_reader(llm::llama& model, kvcache::cpu_context& cpu, const std::string& storage,
                   const policies::eviction_choice& eviction, std::size_t tokens, std::size_t chunk) {
  reader made;
  with_storage(storage, [&]<class Storage>(Storage) {
    // With one sequence, nothing is ever reclaimed, so the orders are all alike.
    const auto streaming = [&] { return kvcache::sink_window<>(eviction.retention()); };
    made = eviction.streams() ? reader_for<Storage>(model, cpu, streaming, tokens, chunk)
                              : reader_for<Storage>(model, cpu, [] { return kvcache::lru(); }, tokens, chunk);
  });
  return made;
}

}  // namespace quality
