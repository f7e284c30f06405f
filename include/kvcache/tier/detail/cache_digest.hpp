#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "kvcache/tier/digest.hpp"
#include "kvcache/view/detail/pool_description.hpp"

namespace kvcache::detail {

/// The oldest version of the stored format that can describe the pool's layers.
[[nodiscard]] inline std::uint32_t format_version_for(const pool_description& pool) noexcept {
  const bool has_only_keys = std::all_of(pool.layers.begin(), pool.layers.end(), [](const layer_description& layer) {
    return layer.place.index_keys.width == 0 && !layer.place.has_states();
  });
  return has_only_keys ? 1 : 2;
}

/// A field that has no effect, such as the format of a plane of width 0, does not change the digest.
inline void add_index_and_states(digest_of& fields, const layer_place& place) {
  constexpr std::string_view format_names[] = {"f16", "bf16", "f32", "fp8-e4m3"};
  const index_shape& index = place.index_keys;
  fields.add(index.width);
  if (index.width != 0) fields.add(index.tokens).add(format_names[static_cast<std::size_t>(index.format)]);
  for (const state_shape& state : {place.recurrent, place.convolution})
    fields.add(state.rows).add(state.rows != 0 ? state.row_bytes : 0);
}

/// Of the identity, and of all else that decides what a block's bytes mean. A model whose layers differ in no more than
/// their windows has one digest, whether or not it is described layer by layer. Other kinds of model have other first
/// fields, so they never meet.
[[nodiscard]] inline block_digest cache_digest(const pool_description& pool, std::span<const layer_kind> kinds,
                                               const model_identity& identity) {
  require(!identity.model.empty(), "stored blocks need a model identity, which tells one model's from another's");
  require_between("shards", identity.shards, 1, max_heads);
  require_between("shard", identity.shard, 0, identity.shards - 1);
  require(!pool.first_format.empty() && !pool.second_format.empty(),
          "to be stored, a format needs `static constexpr std::string_view name`");
  const auto keeps = [&](const layer_place& place) {
    return place.stores_tokens() || place.keys_from >= 0 ? kinds[static_cast<std::size_t>(place.kind)].keeps
                                                         : keep_rule();
  };
  const head_shape first = pool.layers.front().place.heads;
  const bool is_version_1 = format_version_for(pool) == 1;
  const bool is_uniform =
      is_version_1 && std::all_of(pool.layers.begin(), pool.layers.end(), [&](const layer_description& layer) {
        return layer.place.heads == first && layer.place.keys_from < 0 && is_window_or_all(keeps(layer.place));
      });
  const std::string_view mixed = is_version_1 ? "cache of mixed layers" : "cache with index planes or states";
  digest_of fields;
  fields.add(is_uniform ? "cache" : mixed).add(identity.model).add(identity.shard).add(identity.shards);
  fields.add(pool.first_format).add(pool.second_format).add(pool.is_latent ? 1 : 0).add(pool.layers.front().block_size);
  const auto add_heads = [&](const head_shape& heads) {
    fields.add(heads.kv_heads).add(heads.head_size).add(heads.value_size);
  };
  add_heads(first);
  for (const layer_description& layer : pool.layers) {
    fields.add(keeps(layer.place).tokens());
    if (is_uniform) continue;
    fields.add(keeps(layer.place).name()).add(layer.place.keys_from);
    add_heads(layer.place.heads);
    if (!is_version_1) add_index_and_states(fields, layer.place);
  }
  return fields.finish();
}

}  // namespace kvcache::detail
