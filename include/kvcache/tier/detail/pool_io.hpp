#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/manager/detail/block_transfers.hpp"
#include "kvcache/tier/detail/cache_digest.hpp"
#include "kvcache/tier/detail/layer_codec.hpp"
#include "kvcache/tier/detail/record.hpp"

namespace kvcache::detail {

/// What one record in a store holds: one position's block of all the layers that have one keep rule, or a checkpoint.
struct record_type {
  keep_rule keeps;
  int kind;  ///< The first that has the rule, as in a `lease`.
  int first_group;
  std::size_t bytes;

  [[nodiscard]] bool is_checkpoint() const noexcept { return kind == lease::checkpoint; }
  [[nodiscard]] record_kind stored_kind() const noexcept {
    return is_checkpoint() ? record_kind::checkpoint : record_kind::block;
  }
  [[nodiscard]] block_digest digest_after(const block_digest& prefix) const {
    return is_checkpoint() ? checkpoint_digest(prefix) : record_digest(prefix, keeps);
  }
};

/// Copies a cache's blocks to and from the stored layout. A call takes the blocks of adjacent groups, from
/// `first_group` on, and their layers are stored one after another.
class pool_io {
 public:
  pool_io(pool_description pool, const layer_groups& groups, const model_identity& identity)
      : pool_(std::move(pool)),
        kinds_(kinds_of(groups).begin(), kinds_of(groups).end()),
        group_layers_(static_cast<std::size_t>(groups.size())),
        digest_(cache_digest(pool_, kinds_, identity)),
        version_(format_version_for(pool_)) {
    require(pool_.space == memory_space::host || static_cast<bool>(pool_.link.copy),
            "tiers cannot reach the memory of this cache's back end");
    for (const layer_description& layer : pool_.layers) {
      if (layer.place.stores_tokens()) group_layers_[static_cast<std::size_t>(layer.place.group)].push_back(&layer);
    }
    for (const layer_kind& kind : cached_kinds(kinds_)) {
      if (!record_types_.empty() && record_types_.back().keeps == kind.keeps) continue;
      const int count = groups_with_rule(kinds_, kind.keeps);
      record_types_.push_back({kind.keeps, kind.index, kind.first_group, stored_bytes(kind.first_group, count)});
    }
    for (const state_run& run : pool_.state_runs) state_bytes_ += static_cast<std::size_t>(run.bytes);
    // A hit needs only the checkpoint of its last block.
    if (state_bytes_ != 0) record_types_.push_back({keep_newest_block(), lease::checkpoint, 0, state_bytes_});
  }
  pool_io(const pool_io&) = delete;
  pool_io& operator=(const pool_io&) = delete;

  [[nodiscard]] const block_digest& digest() const noexcept { return digest_; }
  /// The oldest version of the stored format that can hold this cache's records.
  [[nodiscard]] std::uint32_t version() const noexcept { return version_; }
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
      for (const layer_description* layer : layers_in(group)) bytes += layer_codec(*layer).stored_bytes();
    }
    return bytes;
  }
  [[nodiscard]] std::size_t staged_bytes() const noexcept {
    std::size_t bytes = 0;
    for (const layer_description& layer : pool_.layers) bytes += staged_bytes(layer);
    return bytes;
  }

  [[nodiscard]] std::size_t state_bytes() const noexcept { return state_bytes_; }

  /// Call it on the thread that drives the cache. A copy that is given the result waits for the engine's work so far.
  [[nodiscard]] fence mark() const { return pool_.link.mark ? pool_.link.mark() : fence(); }

  /// Stores the `tokens` that the blocks begin with. `stored` must start as zeros.
  void pack(const fence& after, int first_group, std::span<const block_id> blocks, position_range tokens,
            std::span<std::byte> stored) const {
    std::vector<std::byte> copy;
    for (const block_id block : blocks) {
      const std::byte* own = read(after, block, copy);
      for (const layer_description* layer : layers_in(first_group++)) {
        layer_codec(*layer).pack(own + layer->place.offset, stored.data(), tokens.end - tokens.begin, tokens.begin);
        stored = stored.subspan(layer_codec(*layer).stored_bytes());
      }
    }
  }

  /// Summaries of keys are not stored, but made again from the blocks' first `tokens`.
  void unpack(const fence& after, int first_group, std::span<const std::byte> stored, std::span<const block_id> blocks,
              int tokens) const {
    std::vector<std::byte> copy;
    for (const block_id block : blocks) {
      const int group = first_group++;
      const std::size_t bytes = stored_bytes(group, 1);
      unpack_block(after, group, stored.first(bytes), block, copy);
      if (pool_.summarize) pool_.summarize(after, group, block, tokens);
      stored = stored.subspan(bytes);
    }
  }

  /// The states of all layers are stored row after row, with no gaps, however the pool spreads them over `parts`.
  void pack_state(const fence& after, std::span<const block_id> parts, std::span<std::byte> stored) const {
    for (std::byte* next = stored.data(); const state_run& run : pool_.state_runs) {
      const auto bytes = static_cast<std::size_t>(run.bytes);
      copy_bytes(after, next, bytes_of(parts[static_cast<std::size_t>(run.part)]) + run.offset, bytes);
      next += bytes;
    }
  }

  void unpack_state(const fence& after, std::span<const std::byte> stored, std::span<const block_id> parts) const {
    for (const std::byte* next = stored.data(); const state_run& run : pool_.state_runs) {
      const auto bytes = static_cast<std::size_t>(run.bytes);
      copy_bytes(after, bytes_of(parts[static_cast<std::size_t>(run.part)]) + run.offset, next, bytes);
      next += bytes;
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
    copy_bytes(after, bytes_of(block), bytes.data(), bytes.size());
  }

  void copy_bytes(const fence& after, std::byte* to, const std::byte* from, std::size_t bytes) const {
    if (pool_.link.copy) return pool_.link.copy(after, to, from, bytes);
    std::memcpy(to, from, bytes);
  }

  /// Whether the group's layers and index planes are where the stored layout has them.
  [[nodiscard]] bool is_as_stored(int group) const noexcept {
    std::size_t offset = 0;
    return std::all_of(layers_in(group).begin(), layers_in(group).end(), [&](const layer_description* layer) {
      const layer_codec codec(*layer);
      return std::cmp_equal(layer->place.offset, std::exchange(offset, offset + codec.stored_bytes())) &&
             codec.has_index_as_stored();
    });
  }

  void unpack_block(const fence& after, int group, std::span<const std::byte> layers, block_id block,
                    std::vector<std::byte>& copy) const {
    if (pool_.layout == block_layout::head_major && is_as_stored(group)) return write(after, block, layers);
    if (pool_.link.copy) copy.resize(pool_.block_bytes);
    std::byte* const own = pool_.link.copy ? copy.data() : bytes_of(block);
    for (const std::byte* next = layers.data(); const layer_description* layer : layers_in(group)) {
      const layer_codec codec(*layer);
      codec.unpack(std::exchange(next, next + codec.stored_bytes()), own + layer->place.offset);
    }
    if (pool_.link.copy) write(after, block, copy);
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
  std::vector<std::vector<const layer_description*>> group_layers_;  // [group]: those that store tokens
  std::vector<record_type> record_types_;
  block_digest digest_;
  std::uint32_t version_;
  std::size_t state_bytes_ = 0;
};

}  // namespace kvcache::detail
