#pragma once

// The steps of `write` that the CPU and CUDA back ends share. A step stores one pack and touches no other pack's bytes,
// so different packs can be stored in parallel.

#include <cstring>

#include "kvcache/storage/detail/quantize.hpp"
#include "kvcache/view/batch_view.hpp"
#include "kvcache/view/layer_view.hpp"
#include "kvcache/view/tensor.hpp"

namespace kvcache::detail {

/// The items that one of several workers takes: every `step`th from `first`. The default is all of them.
struct work_share {
  int first = 0;
  int step = 1;
};

/// Encodes and stores one pack of a head. `values` points to all the channels of that token and head, and `scale` is
/// their scale if the format has one.
template <class Format, class T>
KVCACHE_HOST_DEVICE void store_pack(const plane_view<Format>& plane, token_place place, int head, int pack,
                                    const T* values, [[maybe_unused]] float scale) noexcept {
  const auto value = [&](int channel) { return channel < plane.width ? static_cast<float>(values[channel]) : 0.0F; };
  auto* target = plane.pack(place.block, head, place.offset, pack);
  if constexpr (grouped_format<Format>) {
    float group[std::size_t{Format::channels}];
    for (int i = 0; i < Format::channels; ++i) group[i] = value(pack * Format::channels + i);
    const typename Format::code code = Format::encode(group);
    std::memcpy(target, &code, sizeof code);
  } else if constexpr (nibble_format<Format>) {
    *target = join_nibbles(quantize<Format>(value(pack), scale), quantize<Format>(value(pack + plane.packs()), scale));
  } else {
    *target = quantize<Format>(static_cast<float>(values[pack]), scale);
  }
}

template <class Layer>
[[nodiscard]] KVCACHE_HOST_DEVICE token_place place_of_slot(const Layer& layer, std::int64_t slot) noexcept {
  return {static_cast<block_id>(slot / layer.block_size), static_cast<int>(slot % layer.block_size)};
}

/// Finds the f16 staging area of the block that the batch's `token` is written to, and returns the place in it of the
/// block's token at `offset`.
template <class Layer>
[[nodiscard]] KVCACHE_HOST_DEVICE token_place staged_place(const Layer& layer, const batch_view& batch,
                                                           std::int64_t token, int offset) noexcept {
  const int part_tokens = layer.staging.part_tokens;
  const std::int64_t slot = batch.slot(token, layer.staging.group + offset / part_tokens);
  return {static_cast<block_id>(slot / layer.block_size), offset % part_tokens};
}

/// The plane that `write` stores keys in: the f16 staging plane if the format stages its keys, and otherwise the key
/// plane.
template <class Layer>
[[nodiscard]] KVCACHE_HOST_DEVICE decltype(auto) written_key_plane(const Layer& layer) noexcept {
  if constexpr (staged_storage<typename Layer::storage>) {
    const auto& keys = layer.staging.keys;
    return plane_view<saturating_f16>{.codes = keys.codes, .width = keys.width, .strides = keys.strides};
  } else {
    return layer.key_plane();
  }
}

/// Calls `write(plane, place, tensor)` for each plane that a token is written to.
template <class Layer, class Write>
void for_each_plane(const Layer& layer, const batch_view& batch, const plane_tensors<const void>& planes,
                    std::int64_t token, const Write& write) {
  constexpr bool is_latent = Layer::storage::is_latent;
  const token_place place = place_of_slot(layer, batch.slot(token, layer.group));
  write(layer.value_plane(), place, is_latent ? planes.first : planes.second);
  if (is_latent && layer.second.width == 0) return;
  write(written_key_plane(layer),
        staged_storage<typename Layer::storage> ? staged_place(layer, batch, token, place.offset) : place,
        is_latent ? planes.second : planes.first);
}

/// Whether every slot that this layer writes `token` to lies inside the pool. False for a padding token.
template <class Layer>
[[nodiscard]] KVCACHE_HOST_DEVICE bool has_slots(const Layer& layer, const batch_view& batch,
                                                 std::int64_t token) noexcept {
  const auto is_inside = [&](int group) {
    const std::int64_t slot = batch.slot(token, group);
    return 0 <= slot && slot < std::int64_t{layer.blocks} * layer.block_size;
  };
  bool all = is_inside(layer.group);
  if constexpr (staged_storage<typename Layer::storage>) {
    for (int part = 0; part < layer.block_size / layer.staging.part_tokens; ++part)
      all = all && is_inside(layer.staging.group + part);
  }
  return all;
}

/// The running minimum and maximum of one key channel over a block's tokens.
struct key_bounds {
  float min_key = 1e5F;
  float max_key = -1e5F;
  bool are_finite = true;

  KVCACHE_HOST_DEVICE void add(float key) noexcept {
    min_key = lesser(min_key, key);
    max_key = greater(max_key, key);
    are_finite = are_finite && is_finite_rank(magnitude_rank(key));
  }
};

/// Quantizes one pack of a block's staged keys, of which `part_at(offset)` holds the one at that offset. If a
/// truncation later reopens the block, it is quantized again from the f16 keys when it refills.
template <class Layer, class PartAt>
KVCACHE_HOST_DEVICE void seal_pack(const Layer& layer, block_id block, const PartAt& part_at, int head,
                                   int pack) noexcept {
  using format = key_format_of<typename Layer::storage>;
  const plane_view<format>& plane = layer.key_plane();
  const auto& staged = layer.staging.keys;
  for (int channel = pack; channel < plane.width; channel += plane.packs()) {
    const auto for_each_key = [&](const auto& visit) {
      for (int first = 0; first < layer.block_size; first += layer.staging.part_tokens) {
        const half* key = staged.row(part_at(first), head, 0) + channel;
        for (int i = 0; i < layer.staging.part_tokens; ++i)
          visit(first + i, static_cast<float>(key[i * staged.strides.token]));
      }
    };
    key_bounds bounds;
    for_each_key([&](int /*offset*/, float key) { bounds.add(key); });

    const auto range = channel_range<format>::covering(bounds.min_key, bounds.max_key, bounds.are_finite);
    const std::int64_t index = plane.scale_strides.at(block, head, 0) + channel;
    plane.scales[index] = range.step;
    plane.centres[index] = range.centre;
    for_each_key([&](int offset, float key) {
      auto& code = *plane.pack(block, head, offset, pack);
      code = channel == pack ? range.quantize(key) : join_nibbles(code, range.quantize(key));
    });
  }
}

/// The same, for the block whose last token is the batch's `token`.
template <class Layer>
KVCACHE_HOST_DEVICE void seal_pack(const Layer& layer, const batch_view& batch, std::int64_t token, int head,
                                   int pack) noexcept {
  const auto part_at = [&](int offset) { return staged_place(layer, batch, token, offset).block; };
  seal_pack(layer, place_of_slot(layer, batch.slot(token, layer.group)).block, part_at, head, pack);
}

}  // namespace kvcache::detail
