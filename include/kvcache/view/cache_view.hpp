#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kvcache/core/layer_groups.hpp"
#include "kvcache/view/detail/index_layout.hpp"
#include "kvcache/view/detail/layer_layout.hpp"
#include "kvcache/view/layer_view.hpp"

namespace kvcache {
namespace detail {

struct pool_memory {
  std::byte* bytes = nullptr;
  std::int64_t block_bytes = 0;
  block_layout layout = block_layout::head_major;

  /// Gives a view without planes the layer's index plane and states, and its keys and values as if they were at the
  /// start of a block.
  template <class Layer>
  KVCACHE_HOST_DEVICE void shape(Layer& view, const layer_place& place) const noexcept {
    const auto state = [&](state_shape size, state_place at) {
      return state_view{size.rows,   size.row_bytes, at.part,     at.row,    at.block_rows,
                        view.blocks, bytes,          block_bytes, view.space};
    };
    view.recurrent = state(place.recurrent, place.recurrent_at);
    view.convolution = state(place.convolution, place.convolution_at);
    if (place.index_keys.width > 0)
      view.index = index_layout(place.index_keys, view.block_size).view(bytes + place.index_offset, block_bytes);
    if (!place.has_keys()) return;

    const head_shape& heads = place.heads;
    const layer_layout<typename Layer::storage> own(heads, view.block_size, layout);
    view.query_heads = heads.query_heads;
    view.kv_heads = heads.kv_heads;
    view.first = own.first_plane(bytes, block_bytes);
    view.second = own.second_plane(bytes, block_bytes);
    if constexpr (staged_storage<typename Layer::storage>)
      view.staging.keys = own.staged_keys(bytes, block_bytes, view.staging.part_tokens);
  }
};

}  // namespace detail

/// A whole cache, as kernels see it: a few pointers and strides, to be passed by value. It stays valid
/// for the cache's life, and its tables are those of the latest `prepare`.
template <storage_policy Storage, table_view Table>
class cache_view {
 public:
  using layer_type = layer_view<Storage, Table>;

  /// `origin` describes a layer at the start of a block in group 0. Each layer is `offset + index × layer_bytes` past
  /// that. `places` and `kernel_places` are one list, in the host's memory and in the back end's. `mixed` is given if
  /// the layers differ in shape, and then gives each its planes.
  cache_view(const layer_type& origin, std::int64_t layer_bytes, std::span<const layer_place> places,
             const layer_place* kernel_places, detail::pool_memory mixed = {}) noexcept
      : origin_(origin),
        mixed_(mixed),
        layer_bytes_(layer_bytes),
        host_places_(places.data()),
        kernel_places_(kernel_places),
        layers_(static_cast<int>(places.size())) {}

  [[nodiscard]] KVCACHE_HOST_DEVICE int layers() const noexcept { return layers_; }

  [[nodiscard]] KVCACHE_HOST_DEVICE layer_type layer(int index) const {
#ifdef __CUDA_ARCH__
    const layer_place place = kernel_places_[index];
#else
    detail::require_between("layer", index, 0, layers_ - 1);
    const layer_place place = host_places_[index];
#endif
    layer_type view = origin_;
    if (mixed_.bytes != nullptr) mixed_.shape(view, place);
    const std::int64_t offset = place.offset + place.index * layer_bytes_;
    advance(view.first, offset);
    advance(view.second, offset);
    view.table = origin_.table.of_group(place.group);
    view.window = place.window;
    view.chunk = place.chunk;
    view.group = place.group;
    view.is_shared = place.keys_from >= 0;
    if (place.summary_bytes == 0) view.summaries = {};
    if (!view.summaries.empty()) {
      view.summaries.data += place.summary_offset;
      view.summaries.bytes = static_cast<int>(place.summary_bytes);
    }
    if constexpr (detail::staged_storage<Storage>) {
      advance(view.staging.keys, offset);
      view.staging.group += place.group * (view.block_size / view.staging.part_tokens);
    }
    return view;
  }

 private:
  template <class Format>
  KVCACHE_HOST_DEVICE static void advance(plane_view<Format>& plane, std::int64_t bytes) noexcept {
    if (plane.codes != nullptr) plane.codes += bytes / std::int64_t{sizeof(*plane.codes)};
    if (plane.scales != nullptr) plane.scales += bytes / std::int64_t{sizeof(*plane.scales)};
    if (plane.centres != nullptr) plane.centres += bytes / std::int64_t{sizeof(*plane.centres)};
  }

  layer_type origin_;
  detail::pool_memory mixed_;
  std::int64_t layer_bytes_;
  const layer_place* host_places_;
  [[maybe_unused]] const layer_place* kernel_places_;
  int layers_;
};

}  // namespace kvcache
