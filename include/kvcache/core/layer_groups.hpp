#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/core/keep_newest_block.hpp"
#include "kvcache/core/model_shape.hpp"

namespace kvcache {

namespace detail {

/// Where a state's first row is: which of a sequence's state blocks, and which of the `block_rows` rows of that.
struct state_place {
  int part = 0;
  int row = 0;
  int block_rows = 1;
};

}  // namespace detail

/// Where a layer's keys, values and index plane are: part `index` of each block in the tables of `group`. A layer with
/// only states is in no group, and those two are then 0.
struct layer_place {
  int group = 0;
  int index = 0;
  int window = 0;
  int chunk = 0;
  int keys_from = -1;  ///< The layer that owns the keys and values, or −1 for this one.

  // These are for the library. A pool sets the offsets, in bytes from the start of a block.
  int kind = 0;
  detail::head_shape heads{};
  std::int64_t offset = 0;
  index_shape index_keys{};
  state_shape recurrent{};
  state_shape convolution{};
  detail::state_place recurrent_at{};
  detail::state_place convolution_at{};
  std::int64_t index_offset = 0;
  std::int64_t summary_offset = 0;  ///< From the start of a block's summaries.
  std::int64_t summary_bytes = 0;   ///< Of one summary, or 0 if the layer would have none.
  bool has_value_size = false;      ///< The model gives one.

  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr bool has_states() const noexcept {
    return recurrent.rows > 0 || convolution.rows > 0;
  }
  /// Its own, or those of `keys_from`.
  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr bool has_keys() const noexcept {
    return keys_from >= 0 || detail::has_keys(heads, index_keys, has_states());
  }
  /// Whether it takes a part of its group's blocks.
  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr bool stores_tokens() const noexcept {
    return keys_from < 0 && (has_keys() || index_keys.width > 0);
  }
};

namespace detail {

/// Adjacent groups that always hold the same positions of a sequence, so that the manager decides once for all of them.
/// They are all the groups with one keep rule, unless a budget lets each group choose for itself.
struct layer_kind {
  keep_rule keeps{};
  int index = 0;
  int layers = 0;  ///< Those that store tokens. It is 0 for staged keys.
  int first_group = 0;
  int groups = 0;
  std::int64_t weight = 0;  ///< The channels of all its layers, while groups are being packed.
};

[[nodiscard]] constexpr int groups_with_rule(std::span<const layer_kind> kinds, const keep_rule& keeps) noexcept {
  int groups = 0;
  for (const layer_kind& kind : kinds) groups += kind.keeps == keeps ? kind.groups : 0;
  return groups;
}

/// The leading kinds, whose blocks enter the prefix cache.
[[nodiscard]] constexpr std::span<const layer_kind> cached_kinds(std::span<const layer_kind> kinds) noexcept {
  while (!kinds.empty() && !kinds.back().keeps.is_cached()) kinds = kinds.first(kinds.size() - 1);
  return kinds;
}

}  // namespace detail

/// Packs a model's layers into groups of about equal bytes, each with one keep rule and one block table. A block holds
/// one group's layers, so every block has the same size and all groups share one pool.
class layer_groups {
 public:
  /// Each group gets `staging_parts` more, after all the others, for its staged keys. If `layers_apart` is not 0, a
  /// group has at most that many layers, and may hold other tokens than the rest. `interleaves` is as in
  /// `manager_config`. A saved sequence records these groups, so packing them differently needs a new stored format.
  KVCACHE_CONSTEXPR explicit layer_groups(const model_shape& model, int staging_parts = 0, int layers_apart = 0,
                                          bool interleaves = false) {
    sort_into_kinds(detail::layers_of(model));
    const int max_layers = layers_apart > 0 ? layers_apart : detail::max_layers;
    pack(best_capacity(max_layers), max_layers);
    for (const detail::layer_kind& kind : kinds_) {
      if (interleaves) interleave(kind);
    }
    if (layers_apart > 0) make_each_group_a_kind();
    for (layer_place& place : places_) {
      if (place.keys_from >= 0) share(place, places_[static_cast<std::size_t>(place.keys_from)]);
      layers_per_group_ = detail::greater(layers_per_group_, place.index + 1);
    }
    if (staging_parts > 0)
      add_kind({.keeps = keep_newest_block(), .first_group = size(), .groups = size() * staging_parts});
  }

  [[nodiscard]] KVCACHE_CONSTEXPR int size() const noexcept { return kinds_.back().first_group + kinds_.back().groups; }
  /// The most layers in any group.
  [[nodiscard]] constexpr int layers_per_group() const noexcept { return layers_per_group_; }
  /// One for each layer.
  [[nodiscard]] KVCACHE_CONSTEXPR std::span<const layer_place> places() const noexcept { return places_; }

  /// The kind that keeps the most tokens comes first, and those that are not cached last.
  friend KVCACHE_CONSTEXPR std::span<const detail::layer_kind> kinds_of(const layer_groups& groups) noexcept {
    return groups.kinds_;
  }

 private:
  /// A layer's size in channels, so that groups are the same in every storage format.
  [[nodiscard]] static constexpr std::int64_t weight_of(const layer_place& place) noexcept {
    const auto valid = [](int number) {
      return std::clamp<std::int64_t>(number, 0, detail::widest_head);
    };  // a pool checks
    const index_shape index = place.index_keys;  // its channels count as so many of 16 bits
    return detail::greater(
        valid(place.heads.kv_heads) * (valid(place.heads.head_size) + valid(place.heads.value_size)) +
            detail::ceil_div(index.width * detail::code_bytes(index.format), 2 * index.tokens),
        1);
  }

  [[nodiscard]] static constexpr std::int64_t tokens_kept(const keep_rule& keeps, std::int64_t context) noexcept {
    return keeps.tokens() == 0 ? context : detail::lesser(context, keeps.tokens());
  }

  KVCACHE_CONSTEXPR void add_kind(const detail::layer_kind& kind) {
    kinds_.push_back(kind);
    kinds_.back().index = static_cast<int>(kinds_.size()) - 1;
  }

  KVCACHE_CONSTEXPR void sort_into_kinds(const std::vector<layer_spec>& layers) {
    const auto rank = [](const keep_rule& keeps) { return keeps.is_cached() ? tokens_kept(keeps, INT32_MAX) : 0; };
    std::vector<keep_rule> rules;
    for (const layer_spec& layer : layers) {
      const auto [window, chunk] = layer.keeps.span();
      places_.push_back({0, 0, window, chunk, layer.keys_from, 0, detail::heads_of(layer), 0, layer.index,
                         layer.recurrent, layer.convolution});
      places_.back().has_value_size = layer.value_size != 0;
      if (!places_.back().stores_tokens() || std::find(rules.begin(), rules.end(), layer.keeps) != rules.end())
        continue;
      const auto is_ahead = [&](const keep_rule& other) { return rank(other) >= rank(layer.keeps); };
      rules.insert(std::partition_point(rules.begin(), rules.end(), is_ahead), layer.keeps);
    }
    detail::require(!rules.empty(),
                    "a model needs a layer with keys and values or an index plane, and not states alone");
    detail::require(rules.front().is_cached(), "a model needs a layer whose keep rule is cached");
    for (const keep_rule& keeps : rules) add_kind({.keeps = keeps});
    for (std::size_t index = 0; index < layers.size(); ++index) {
      layer_place& place = places_[index];
      if (!place.stores_tokens()) continue;
      place.kind = static_cast<int>(std::find(rules.begin(), rules.end(), layers[index].keeps) - rules.begin());
      ++kinds_[static_cast<std::size_t>(place.kind)].layers;
      kinds_[static_cast<std::size_t>(place.kind)].weight += weight_of(place);
    }
  }

  /// Fills each kind's groups with its layers in order, up to a weight of `capacity`. Returns the heaviest group's.
  KVCACHE_CONSTEXPR std::int64_t pack(std::int64_t capacity, int max_layers) {
    struct open_group {
      std::int64_t weight = 0;
      int layers = 0;
    };
    std::vector<open_group> open(kinds_.size());
    std::int64_t heaviest = 0;
    for (detail::layer_kind& kind : kinds_) kind.groups = 1;
    for (layer_place& place : places_) {
      if (!place.stores_tokens()) continue;
      int& groups = kinds_[static_cast<std::size_t>(place.kind)].groups;
      open_group& group = open[static_cast<std::size_t>(place.kind)];
      if (group.weight + weight_of(place) > capacity || group.layers == max_layers) {
        group = {};
        ++groups;
      }
      place.group = groups - 1;
      place.index = group.layers++;
      heaviest = detail::greater(heaviest, group.weight += weight_of(place));
    }
    for (int next = 0; detail::layer_kind& kind : kinds_) kind.first_group = std::exchange(next, next + kind.groups);
    for (layer_place& place : places_) place.group += kinds_[static_cast<std::size_t>(place.kind)].first_group;
    return heaviest;
  }

  /// The largest capacity at which padding is under 5% for a context of any length. Kinds that keep more tokens count
  /// for more as a context grows, so that holds if it does for each leading run of kinds. Layers of different sizes may
  /// allow no such capacity, and then get the one that pads a long context least.
  [[nodiscard]] KVCACHE_CONSTEXPR std::int64_t best_capacity(int max_layers) {
    constexpr std::int64_t long_context = 32'768;
    std::int64_t heaviest_layer = 0;
    for (const layer_place& place : places_) heaviest_layer = detail::greater(heaviest_layer, weight_of(place));
    std::int64_t best = 0;
    double best_size = 0;
    for (std::int64_t capacity = detail::greater(kinds_.front().weight, heaviest_layer); capacity >= heaviest_layer;
         --capacity) {
      capacity = pack(capacity, max_layers);
      std::int64_t used = 0;
      std::int64_t padded = 0;
      bool is_tight = true;
      double size = 0;
      for (const detail::layer_kind& kind : kinds_) {
        used += kind.weight;
        padded += kind.groups * capacity;
        is_tight = is_tight && 20 * (padded - used) < used;
        size +=
            static_cast<double>(kind.groups * capacity) * static_cast<double>(tokens_kept(kind.keeps, long_context));
      }
      if (is_tight) return capacity;
      if (best != 0 && size >= best_size) continue;
      best = capacity;
      best_size = size;
    }
    return best;
  }

  KVCACHE_CONSTEXPR void make_each_group_a_kind() {
    for (const detail::layer_kind& kind : std::exchange(kinds_, {})) {
      for (int group = 0; group < kind.groups; ++group)
        add_kind({.keeps = kind.keeps, .first_group = kind.first_group + group, .groups = 1});
    }
    for (layer_place& place : places_) {
      if (place.stores_tokens()) ++kinds_[static_cast<std::size_t>(place.kind = place.group)].layers;
    }
  }

  /// Deals the kind's layers out to its groups like cards, unless they differ in size and might then not fit.
  KVCACHE_CONSTEXPR void interleave(const detail::layer_kind& kind) {
    std::vector<layer_place*> layers;
    for (layer_place& place : places_) {
      if (place.kind != kind.index || !place.stores_tokens()) continue;
      if (!layers.empty() && weight_of(place) != weight_of(*layers.front())) return;
      layers.push_back(&place);
    }
    for (int dealt = 0; layer_place* place : layers) {
      place->group = kind.first_group + dealt % kind.groups;
      place->index = dealt++ / kind.groups;
    }
  }

  static constexpr void share(layer_place& place, const layer_place& source) noexcept {
    place.group = source.group;
    place.index = source.index;
    place.kind = source.kind;
    if (source.keys_from >= 0) place.keys_from = source.keys_from;
  }

  std::vector<detail::layer_kind> kinds_;
  std::vector<layer_place> places_;
  int layers_per_group_ = 0;
};

}  // namespace kvcache
