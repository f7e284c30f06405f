#pragma once

#include <algorithm>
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

/// Index planes beside keys and alone, whose entries do not line up with blocks, and states of several blocks. The
/// fixtures of version 2 were stored with this.
inline kvcache::cache_config hybrid_config(int block_size = 4, kvcache::keep_rule second_rule = {}) {
  using enum kvcache::index_format;
  std::vector<kvcache::layer_spec> layers{{2, 2, 16}, {}, {2, 2, 16, 0, second_rule}, {}};
  layers[0].index = {.width = 5, .format = fp8};
  layers[1].recurrent = {.rows = 30, .row_bytes = 44};
  layers[1].convolution = {.rows = 3, .row_bytes = 4};
  layers[2].index = {.width = 6, .tokens = 3};
  layers[2].recurrent = {.rows = 2, .row_bytes = 12};
  layers[3].index = {.width = 3, .tokens = 8, .format = f32};
  return {.model = {.layer_specs = layers},
          .pool_bytes = 1 << 18,
          .block_size = block_size,
          .limits = {.sequences = 4, .rewind = 2}};
}

/// And with this.
inline kvcache::cache_config selective_config() {
  kvcache::cache_config config = small_config();
  config.model.layers = 1;
  config.reading = {.share = 0.25F, .min_tokens = 16};
  return config;
}

/// A cache, and a stand-in for a model whose keys, values and index keys follow from the token, its position and the
/// layer. Word i of a recurrent state goes from s to 3s + token + i, and a convolution keeps the last tokens.
template <class Storage = kvcache::kv<kvcache::f16>, class Eviction = kvcache::lru>
struct rig {
  using ids = std::vector<kvcache::token_id>;

  explicit rig(const kvcache::cache_config& config = small_config(), Eviction eviction = {})
      : cache(config, std::move(eviction)),
        row(static_cast<std::size_t>(cache.view().layer(0).kv_heads * cache.view().layer(0).key_size())) {}

  kvcache::cache<Storage, Eviction> cache;
  kvcache::cpu_context cpu{1};
  std::size_t row;
  std::vector<std::uint32_t> states;  ///< Those of all layers, after the latest step.

  /// Computes and commits what the sequence has reserved of `all`.
  void step(kvcache::sequence_id id, const ids& all) {
    const kvcache::batch_view batch = cache.prepare();
    const auto added = std::span(all).subspan(cache.length(id), static_cast<std::size_t>(batch.tokens()));
    states.clear();
    for (int layer = 0; layer < cache.view().layers(); ++layer) {
      const auto view = cache.view().layer(layer);
      std::vector<float> values;
      for (const auto position : batch.positions) {
        for (std::size_t i = 0; i < row; ++i) {
          const int number =
              all.at(static_cast<std::size_t>(position)) * 31 + position * 17 + layer * 7 + static_cast<int>(i * i);
          values.push_back(static_cast<float>(number % 257 - 128) / 16);
        }
      }
      const kvcache::input_tensor tensor(values, {.token = static_cast<std::int64_t>(row)});
      if (view.has_keys()) write(cpu, view, batch, tensor, tensor);
      if (!view.index.empty()) write_index(cpu, view, batch, tensor);
      update(view.recurrent, batch, added, [](std::span<std::uint32_t> words, std::uint32_t token) {
        for (std::uint32_t& word : words) word = 3 * word + token++;
      });
      update(view.convolution, batch, added, [](std::span<std::uint32_t> words, std::uint32_t token) {
        *std::shift_left(words.begin(), words.end(), 1) = token;
      });
    }
    for (std::size_t index = 0; std::cmp_less(index, batch.block_mass.size()); ++index)
      batch.block_mass.data()[index] = static_cast<float>(mix(1, static_cast<std::int64_t>(index)) % 100);
    cache.commit(id, added);
  }

  /// Computes the rest of `all`, in the chunks that the cache asks for.
  void run(kvcache::sequence_id id, const ids& all) {
    while (cache.length(id) < all.size() && cache.reserve(id, cache.next_chunk(id, all.size() - cache.length(id))))
      step(id, all);
  }

  kvcache::sequence_id start(const ids& prompt, const kvcache::request_options& options = {}) {
    const kvcache::sequence_id id = cache.admit(prompt, options).value().id;
    step(id, prompt);
    if (options.chunk == SIZE_MAX) run(id, prompt);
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
      if (!layer.has_keys() && layer.index.empty()) continue;
      for (int position = layer.window != 0 ? first : 0; std::cmp_less(position, cache.length(id)); ++position) {
        const kvcache::token_place place = layer.find(id.index, position);
        if (!place.is_held()) continue;
        all.push_back(static_cast<float>(position));
        for (int head = 0; head < layer.kv_heads; ++head) {
          for (int i = 0; i < layer.key_size(); ++i) all.push_back(layer.key(place, head, i));
          for (int i = 0; i < layer.value_size(); ++i) all.push_back(layer.value(place, head, i));
        }
        for (int i = 0; i < layer.index.width && (position + 1) % layer.index.tokens == 0; ++i)
          all.push_back(layer.index.read(place.block, place.offset, i));
        if (!layer.summaries.empty() && position % 16 == 15) add_summaries(layer, place, all);
      }
    }
    return all;
  }

  /// The same for a request that runs and ends. Of layers with a window, it has the last 20 tokens.
  std::vector<float> answer(const ids& prompt, const kvcache::request_options& options = {}) {
    const kvcache::sequence_id id = start(prompt, options);
    std::vector<float> all = contents(id, static_cast<int>(prompt.size()) - 20);
    cache.release(id);
    for (const std::uint32_t word : states) {
      all.push_back(static_cast<float>(word >> 16U));
      all.push_back(static_cast<float>(word & 0xffffU));
    }
    return all;
  }

 private:
  static void add_summaries(const auto& layer, kvcache::token_place last, std::vector<float>& all) {
    for (int head = 0; head < layer.kv_heads; ++head) {
      const std::byte* summary = layer.summaries.at(last.block, head, last.offset / 16);
      for (int i = 0; i < layer.summaries.bytes; ++i) all.push_back(std::to_integer<std::uint8_t>(summary[i]));
    }
  }

  void update(const kvcache::state_view& state, const kvcache::batch_view& batch,
              std::span<const kvcache::token_id> added, void (*feed)(std::span<std::uint32_t>, std::uint32_t)) {
    if (state.empty() || added.empty()) return;
    std::vector<std::uint32_t> words(static_cast<std::size_t>(state.bytes()) / sizeof(std::uint32_t));
    read_state(cpu, state, batch, std::as_writable_bytes(std::span(words)));
    for (const kvcache::token_id token : added) feed(words, static_cast<std::uint32_t>(token));
    write_state(cpu, state, batch, std::as_bytes(std::span(words)));
    states.insert(states.end(), words.begin(), words.end());
  }
};

}  // namespace test
