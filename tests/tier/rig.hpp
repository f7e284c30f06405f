#pragma once

#include <kvcache/kvcache.hpp>
#include <kvcache/tiers.hpp>
#include <vector>

#include "support/reference.hpp"

namespace test {

inline const kvcache::model_identity identity{.model = "test"};

/// The fixtures were stored with this.
inline kvcache::cache_config small_config(std::vector<int> windows = {}, std::size_t pool_bytes = 1 << 18) {
  return {.model = {.layers = 3, .query_heads = 2, .kv_heads = 2, .head_size = 16, .windows = std::move(windows)},
          .pool_bytes = pool_bytes,
          .block_size = 16,
          .limits = {.sequences = 4, .rewind = 2}};
}

/// A cache, and a stand-in for a model whose keys and values follow from the token, its position and the layer.
template <class Storage = kvcache::kv<kvcache::f16>, class Eviction = kvcache::lru>
struct rig {
  using ids = std::vector<kvcache::token_id>;

  explicit rig(const kvcache::cache_config& config = small_config(), Eviction eviction = {})
      : cache(config, std::move(eviction)),
        row(static_cast<std::size_t>(cache.view().layer(0).kv_heads * cache.view().layer(0).key_size())) {}

  kvcache::cache<Storage, Eviction> cache;
  kvcache::cpu_context cpu{1};
  std::size_t row;

  /// Computes and commits what the sequence has reserved of `all`.
  void step(kvcache::sequence_id id, const ids& all) {
    const kvcache::batch_view batch = cache.prepare();
    for (int layer = 0; layer < cache.view().layers(); ++layer) {
      std::vector<float> values;
      for (const auto position : batch.positions) {
        for (std::size_t i = 0; i < row; ++i) {
          const int number =
              all.at(static_cast<std::size_t>(position)) * 31 + position * 17 + layer * 7 + static_cast<int>(i * i);
          values.push_back(static_cast<float>(number % 257 - 128) / 16);
        }
      }
      const kvcache::input_tensor tensor(values, {.token = static_cast<std::int64_t>(row)});
      write(cpu, cache.view().layer(layer), batch, tensor, tensor);
    }
    for (std::size_t index = 0; std::cmp_less(index, batch.block_mass.size()); ++index)
      batch.block_mass.data()[index] = static_cast<float>(mix(1, static_cast<std::int64_t>(index)) % 100);
    cache.commit(id, std::span(all).subspan(cache.length(id), static_cast<std::size_t>(batch.tokens())));
  }

  kvcache::sequence_id start(const ids& prompt, const kvcache::request_options& options = {}) {
    const kvcache::sequence_id id = cache.admit(prompt, options).value().id;
    step(id, prompt);
    return id;
  }
  void remember(const ids& prompt, const kvcache::request_options& options = {}) {
    cache.release(start(prompt, options));
  }

  /// Every position and value that the sequence holds, from `first` on.
  std::vector<float> contents(kvcache::sequence_id id, int first = 0) {
    cache.prepare();
    std::vector<float> all;
    for (int index = 0; index < cache.view().layers(); ++index) {
      const auto layer = cache.view().layer(index);
      for (int position = layer.window != 0 ? first : 0; std::cmp_less(position, cache.length(id)); ++position) {
        const kvcache::token_place place = layer.find(id.index, position);
        if (!place.is_held()) continue;
        all.push_back(static_cast<float>(position));
        for (int head = 0; head < layer.kv_heads; ++head) {
          for (int i = 0; i < layer.key_size(); ++i) all.push_back(layer.key(place, head, i));
          for (int i = 0; i < layer.value_size(); ++i) all.push_back(layer.value(place, head, i));
        }
      }
    }
    return all;
  }

  /// The same for a request that runs and ends. Of layers with a window, it has the last 20 tokens.
  std::vector<float> answer(const ids& prompt, const kvcache::request_options& options = {}) {
    const kvcache::sequence_id id = start(prompt, options);
    std::vector<float> all = contents(id, static_cast<int>(prompt.size()) - 20);
    cache.release(id);
    return all;
  }
};

}  // namespace test
