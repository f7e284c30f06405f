#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/core/model_shape.hpp"

namespace kvcache {

/// Where a layer's keys and values are: part `index` of each block in the tables of `group`.
struct layer_place {
  int group = 0;
  int index = 0;
  int window = 0;
};

namespace detail {

/// Groups that hold and drop the same tokens, so that the manager moves their blocks together, as a
/// *bundle*: those of all layers with one window, unless a budget lets each group choose for itself.
struct layer_family {
  int index = 0;
  int window = 0;
  int layers = 0;
  int first_group = 0;
  int groups = 0;
  bool is_staging = false;  ///< It has no layers, and a query needs only its own block of it.
};

[[nodiscard]] constexpr int groups_with_window(std::span<const layer_family> families, int window) noexcept {
  int groups = 0;
  for (const layer_family& family : families)
    groups += family.window == window && !family.is_staging ? family.groups : 0;
  return groups;
}

}  // namespace detail

/// Cuts a model's layers into groups of equal size, each with one window and one table. A block
/// holds one group's layers, so every block has the same bytes and all groups share one pool.
class layer_groups {
 public:
  /// Each group gets `staging_parts` more, after all the others, for its staged keys. If
  /// `layers_apart` is not 0, a group has at most that many layers, and may hold other tokens than the rest.
  /// A saved sequence records those groups, so another rule for them would need a new version of the stored format.
  [[KVCACHE_COLD]] KVCACHE_CONSTEXPR explicit layer_groups(const model_shape& model, int staging_parts = 0,
                                                           int layers_apart = 0) {
    detail::validate_layers(model);
    for (int layer = 0; layer < model.layers; ++layer) ++family_for(detail::window_of(model, layer)).layers;
    layers_per_group_ = families_.front().layers;
    if (layers_apart > 0) layers_per_group_ = detail::lesser(layers_per_group_, layers_apart);
    while (!padding_is_small()) --layers_per_group_;

    places_.resize(static_cast<std::size_t>(model.layers));
    for (detail::layer_family& family : families_) {
      family.first_group = size_;
      family.groups = detail::ceil_div(family.layers, layers_per_group_);
      size_ += family.groups;
      place_layers(model, family);
    }
    if (layers_apart > 0) separate_groups();
    if (staging_parts > 0) {
      families_.push_back({.window = 1, .first_group = size_, .groups = size_ * staging_parts, .is_staging = true});
      size_ += families_.back().groups;
    }
    for (int index = 0; detail::layer_family& family : families_) family.index = index++;
  }

  [[nodiscard]] constexpr int size() const noexcept { return size_; }
  [[nodiscard]] constexpr int layers_per_group() const noexcept { return layers_per_group_; }
  /// One for each layer.
  [[nodiscard]] KVCACHE_CONSTEXPR std::span<const layer_place> places() const noexcept { return places_; }

  /// Widest window first, so full attention leads.
  friend KVCACHE_CONSTEXPR std::span<const detail::layer_family> families_of(const layer_groups& groups) noexcept {
    return groups.families_;
  }

 private:
  KVCACHE_CONSTEXPR detail::layer_family& family_for(int window) {
    auto family = std::find_if(families_.begin(), families_.end(), [&](const detail::layer_family& other) {
      return window == 0 || (other.window != 0 && other.window <= window);
    });
    if (family == families_.end() || family->window != window) family = families_.insert(family, {.window = window});
    return *family;
  }

  /// Wider windows weigh more as a context grows, so padding stays under 5% at every length if it
  /// does for each leading run of families.
  [[nodiscard]] KVCACHE_CONSTEXPR bool padding_is_small() const noexcept {
    int layers = 0;
    int padded = 0;
    for (const detail::layer_family& family : families_) {
      layers += family.layers;
      padded += detail::round_up(family.layers, layers_per_group_);
      if (20 * (padded - layers) >= layers) return false;
    }
    return true;
  }

  KVCACHE_CONSTEXPR void separate_groups() {
    for (const detail::layer_family& family : std::exchange(families_, {})) {
      for (int group = 0; group < family.groups; ++group)
        families_.push_back({.window = family.window, .first_group = family.first_group + group, .groups = 1});
    }
  }

  KVCACHE_CONSTEXPR void place_layers(const model_shape& model, const detail::layer_family& family) {
    int placed = 0;
    for (int layer = 0; layer < model.layers; ++layer) {
      if (detail::window_of(model, layer) != family.window) continue;
      places_[static_cast<std::size_t>(layer)] = {.group = family.first_group + placed / layers_per_group_,
                                                  .index = placed % layers_per_group_,
                                                  .window = family.window};
      ++placed;
    }
  }

  std::vector<detail::layer_family> families_;
  std::vector<layer_place> places_;
  int layers_per_group_ = 0;
  int size_ = 0;
};

}  // namespace kvcache
