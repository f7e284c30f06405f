#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/tier/detail/layer_codec.hpp"
#include "kvcache/tier/digest.hpp"

namespace kvcache::detail {

/// The layers that have one keep rule. A record in a store is one position's block of all of them.
struct record_type {
  keep_rule keeps;
  int kind;  ///< The first that has the rule, as in a `lease`.
  int first_group;
  int groups;
  std::size_t bytes;
};

/// Copies a cache's blocks to and from the stored layout. A call takes the blocks of adjacent groups, from
/// `first_group` on, and their layers are stored one after another.
class pool_io {
 public:
  pool_io(pool_description pool, const layer_groups& groups, const model_identity& identity)
      : pool_(std::move(pool)),
        kinds_(kinds_of(groups).begin(), kinds_of(groups).end()),
        group_layers_(static_cast<std::size_t>(groups.size())),
        digest_(digest_for(identity)) {
    require(pool_.space == memory_space::host || static_cast<bool>(pool_.link.copy),
            "tiers cannot reach the memory of this cache's back end");
    for (const layer_description& layer : pool_.layers) {
      if (layer.place.keys_from < 0) group_layers_[static_cast<std::size_t>(layer.place.group)].push_back(&layer);
    }
    for (const layer_kind& kind : cached_kinds(kinds_)) {
      if (!record_types_.empty() && record_types_.back().keeps == kind.keeps) continue;
      const int count = groups_with_rule(kinds_, kind.keeps);
      record_types_.push_back({kind.keeps, kind.index, kind.first_group, count, stored_bytes(kind.first_group, count)});
    }
  }
  pool_io(const pool_io&) = delete;
  pool_io& operator=(const pool_io&) = delete;

  /// Of the identity, and of all else that decides what a block's bytes mean.
  [[nodiscard]] const block_digest& digest() const noexcept { return digest_; }
  [[nodiscard]] int block_size() const noexcept { return pool_.layers.front().block_size; }
  [[nodiscard]] std::span<const layer_kind> kinds() const noexcept { return kinds_; }
  [[nodiscard]] std::span<const record_type> record_types() const noexcept { return record_types_; }
  [[nodiscard]] const record_type& record_type_of(int kind) const noexcept {
    return *std::find_if(record_types_.begin(), record_types_.end(),
                         [&](const record_type& type) { return type.kind == kind; });
  }

  [[nodiscard]] std::size_t stored_bytes(int first_group, int groups) const noexcept {
    std::size_t bytes = 0;
    for (int group = first_group; group < first_group + groups; ++group) {
      for (const layer_description* layer : layers_in(group)) bytes += layer->stored_bytes;
    }
    return bytes;
  }
  [[nodiscard]] std::size_t staged_bytes() const noexcept {
    std::size_t bytes = 0;
    for (const layer_description& layer : pool_.layers) bytes += staged_bytes(layer);
    return bytes;
  }

  /// Call it on the thread that drives the cache. A copy that is given the result waits for the engine's work so far.
  [[nodiscard]] fence mark() const { return pool_.link.mark ? pool_.link.mark() : fence(); }

  /// Stores the blocks' first `tokens`. `stored` must start as zeros.
  void pack(const fence& after, int first_group, std::span<const block_id> blocks, int tokens,
            std::span<std::byte> stored) const {
    std::vector<std::byte> copy;
    for (const block_id block : blocks) {
      const std::byte* own = read(after, block, copy);
      for (const layer_description* layer : layers_in(first_group++)) {
        layer_codec(*layer).pack(own + layer->place.offset, stored.data(), tokens);
        stored = stored.subspan(layer->stored_bytes);
      }
    }
  }

  void unpack(const fence& after, int first_group, std::span<const std::byte> stored,
              std::span<const block_id> blocks) const {
    std::vector<std::byte> copy;
    for (const block_id block : blocks) {
      const int group = first_group++;
      const std::span<const std::byte> layers = stored.first(stored_bytes(group, 1));
      stored = stored.subspan(layers.size());
      if (pool_.layout == block_layout::head_major) {
        write(after, block, layers);
        continue;
      }
      if (pool_.link.copy) copy.resize(pool_.block_bytes);
      std::byte* const own = pool_.link.copy ? copy.data() : bytes_of(block);
      for (const std::byte* next = layers.data(); const layer_description* layer : layers_in(group))
        layer_codec(*layer).unpack(std::exchange(next, next + layer->stored_bytes), own + layer->place.offset);
      if (pool_.link.copy) write(after, block, copy);
    }
  }

  /// The staged keys of all layers are stored as [layer][head][token][channel].
  void pack_staged(const fence& after, std::span<const block_id> blocks, int tokens,
                   std::span<std::byte> stored) const {
    std::vector<std::byte> copy;
    for (std::size_t index = 0; index < blocks.size(); ++index) {
      const std::byte* own = read(after, blocks[index], copy);
      for_each_staged_run(index, tokens, [&](std::size_t in_block, std::size_t in_stored, std::size_t bytes) {
        std::memcpy(&stored[in_stored], own + in_block, bytes);
      });
    }
  }

  void unpack_staged(const fence& after, std::span<const std::byte> stored, std::span<const block_id> blocks) const {
    std::vector<std::byte> own(pool_.block_bytes);
    for (std::size_t index = 0; index < blocks.size(); ++index) {
      for_each_staged_run(index, block_size(), [&](std::size_t in_block, std::size_t in_stored, std::size_t bytes) {
        std::memcpy(&own[in_block], &stored[in_stored], bytes);
      });
      write(after, blocks[index], own);
    }
  }

 private:
  /// A model whose layers differ in no more than their windows has one digest, whether or not it is described layer by
  /// layer. Any other model's has a different first field, so the two never meet.
  [[nodiscard]] block_digest digest_for(const model_identity& identity) const {
    require(!identity.model.empty(), "stored blocks need a model identity, which tells one model's from another's");
    require_between("shards", identity.shards, 1, max_heads);
    require_between("shard", identity.shard, 0, identity.shards - 1);
    require(!pool_.first_format.empty() && !pool_.second_format.empty(),
            "to be stored, a format needs `static constexpr std::string_view name`");
    const auto keeps = [&](const layer_place& place) { return kinds_[static_cast<std::size_t>(place.kind)].keeps; };
    const head_shape first = pool_.layers.front().place.heads;
    const bool is_uniform = std::all_of(pool_.layers.begin(), pool_.layers.end(), [&](const layer_description& layer) {
      return layer.place.heads == first && layer.place.keys_from < 0 && is_window_or_all(keeps(layer.place));
    });
    digest_of fields;
    fields.add(is_uniform ? "cache" : "cache of mixed layers")
        .add(identity.model)
        .add(identity.shard)
        .add(identity.shards);
    fields.add(pool_.first_format).add(pool_.second_format).add(pool_.is_latent ? 1 : 0).add(block_size());
    const auto add_heads = [&](const head_shape& heads) {
      fields.add(heads.kv_heads).add(heads.head_size).add(heads.value_size);
    };
    add_heads(first);
    for (const layer_description& layer : pool_.layers) {
      fields.add(keeps(layer.place).tokens());
      if (is_uniform) continue;
      fields.add(keeps(layer.place).name()).add(layer.place.keys_from);
      add_heads(layer.place.heads);
    }
    return fields.finish();
  }

  [[nodiscard]] std::span<const layer_description* const> layers_in(int group) const noexcept {
    return group_layers_[static_cast<std::size_t>(group)];
  }
  [[nodiscard]] std::byte* bytes_of(block_id block) const noexcept {
    return pool_.bytes + static_cast<std::size_t>(block) * pool_.block_bytes;
  }
  [[nodiscard]] static std::size_t staged_bytes(const layer_description& layer) noexcept {
    const auto heads = static_cast<std::size_t>(layer.place.keys_from < 0 ? layer.place.heads.kv_heads : 0);
    return heads * static_cast<std::size_t>(layer.block_size * layer.key_width) * sizeof(half);
  }

  [[nodiscard]] const std::byte* read(const fence& after, block_id block, std::vector<std::byte>& copy) const {
    if (!pool_.link.copy) return bytes_of(block);
    copy.resize(pool_.block_bytes);
    pool_.link.copy(after, copy.data(), bytes_of(block), pool_.block_bytes);
    return copy.data();
  }

  void write(const fence& after, block_id block, std::span<const std::byte> bytes) const {
    if (pool_.link.copy) return pool_.link.copy(after, bytes_of(block), bytes.data(), bytes.size());
    std::memcpy(bytes_of(block), bytes.data(), bytes.size());
  }

  /// Calls `visit(offset in the block, offset in the stored keys, bytes)` for each head of the block of staged keys
  /// that has this `index`. Those blocks are [group][part].
  void for_each_staged_run(std::size_t index, int tokens,
                           const std::function<void(std::size_t, std::size_t, std::size_t)>& visit) const {
    const auto parts = static_cast<std::size_t>(kinds_.back().groups / kinds_.back().first_group);
    const auto whole = static_cast<std::size_t>(block_size());
    const std::size_t part_tokens = whole / parts;
    const std::size_t first = index % parts * part_tokens;
    const std::size_t count = std::clamp(static_cast<std::size_t>(tokens), first, first + part_tokens) - first;
    for (std::size_t start = 0; const layer_description& layer : pool_.layers) {
      const std::size_t row = static_cast<std::size_t>(layer.key_width) * sizeof(half);
      const bool is_here = layer.place.keys_from < 0 && std::cmp_equal(layer.place.group, index / parts);
      for (std::size_t head = 0; is_here && std::cmp_less(head, layer.place.heads.kv_heads); ++head) {
        visit(static_cast<std::size_t>(layer.place.offset) + head * part_tokens * row,
              start + (head * whole + first) * row, count * row);
      }
      start += staged_bytes(layer);
    }
  }

  pool_description pool_;
  std::vector<layer_kind> kinds_;
  std::vector<std::vector<const layer_description*>> group_layers_;  // [group]: those that own keys and values
  std::vector<record_type> record_types_;
  block_digest digest_;
};

}  // namespace kvcache::detail
