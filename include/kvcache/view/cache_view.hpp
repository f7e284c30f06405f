#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kvcache/core/layer_groups.hpp"
#include "kvcache/view/layer_view.hpp"

namespace kvcache {

/// A whole cache, as kernels see it: a few pointers and strides, to be passed by value. It stays valid
/// for the cache's life, and its tables are those of the latest `prepare`.
template <storage_policy Storage, table_view Table>
class cache_view {
 public:
  using layer_type = layer_view<Storage, Table>;

  /// `origin` describes the first part of a block in group 0. `places` is the same list as the host
  /// and the back end's kernels can each read it.
  cache_view(const layer_type& origin, std::int64_t layer_bytes, std::span<const layer_place> places,
             const layer_place* kernel_places) noexcept
      : origin_(origin),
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
    advance(view.first, place.index * layer_bytes_);
    advance(view.second, place.index * layer_bytes_);
    view.table = origin_.table.of_group(place.group);
    view.window = place.window;
    view.group = place.group;
    if constexpr (detail::staged_storage<Storage>) {
      advance(view.staging.keys, place.index * layer_bytes_);
      view.staging.group += place.group * (view.block_size / view.staging.part_tokens);
    }
    return view;
  }

 private:
  template <class Format>
  KVCACHE_HOST_DEVICE static void advance(plane_view<Format>& plane, std::int64_t bytes) noexcept {
    plane.codes += bytes / std::int64_t{sizeof(*plane.codes)};
    if (plane.scales != nullptr) plane.scales += bytes / std::int64_t{sizeof(*plane.scales)};
    if (plane.centres != nullptr) plane.centres += bytes / std::int64_t{sizeof(*plane.centres)};
  }

  layer_type origin_;
  std::int64_t layer_bytes_;
  const layer_place* host_places_;
  [[maybe_unused]] const layer_place* kernel_places_;
  int layers_;
};

}  // namespace kvcache
