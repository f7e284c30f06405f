#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "kvcache/cache.hpp"
#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/tier/detail/layer_codec.hpp"
#include "kvcache/tier/digest.hpp"

namespace kvcache::detail {

/// A point in the engine's work, which a transfer waits for. Empty for host memory.
using fence = std::shared_ptr<void>;

/// Reaches a pool that is not in host memory. The copies block, and may come from any thread.
struct device_link {
  std::function<fence()> mark;
  std::function<void(const fence&, std::byte* to, const std::byte* from, std::size_t bytes)> copy;
};

template <class Backend>
struct link_to {
  static_assert(Backend::space == memory_space::host, "for a cache on CUDA, include <kvcache/tier/cuda.cuh>");
  static device_link make(Backend& /*backend*/) { return {}; }
};

/// Moves a cache's blocks to and from the stored layout. Some layers are given as the blocks of their groups, in order.
class pool_io {
 public:
  template <class Cache>
  pool_io(Cache& cache, const model_identity& identity, const model_shape& model)
      : codec_(model, cache.view().layer(0).block_size, cache_parts::layout(cache),
               typename Cache::view_type::layer_type::storage()),
        link_(link_to<std::remove_cvref_t<decltype(cache_parts::backend(cache))>>::make(cache_parts::backend(cache))),
        pool_(cache_parts::backend(cache).pool()),
        block_bytes_(cache.block_bytes()),
        block_size_(cache.view().layer(0).block_size),
        heads_(model.kv_heads),
        staging_(cache.view().layer(0).staging),
        places_(cache.groups().places().begin(), cache.groups().places().end()) {
    require(!identity.model.empty(), "stored blocks need a model identity, which tells one model's from another's");
    require_between("shards", identity.shards, 1, max_heads);
    require_between("shard", identity.shard, 0, identity.shards - 1);
    using storage = typename Cache::view_type::layer_type::storage;
    digest_of fields;
    fields.add("cache").add(identity.model).add(identity.shard).add(identity.shards);
    fields.add(format_name<typename storage::first_format>)
        .add(format_name<typename storage::second_format>)
        .add(storage::is_latent ? 1 : 0);
    fields.add(block_size_).add(model.kv_heads).add(model.head_size).add(value_size_of(model));
    for (const layer_place& place : places_) fields.add(place.window);
    digest_ = fields.finish();
  }

  /// Of the identity, and of all else that decides what a block's bytes mean.
  [[nodiscard]] const block_digest& digest() const noexcept { return digest_; }
  [[nodiscard]] int block_size() const noexcept { return block_size_; }
  [[nodiscard]] std::span<const layer_place> places() const noexcept { return places_; }
  [[nodiscard]] std::size_t stored_bytes(int layers) const noexcept {
    return codec_.stored_bytes() * static_cast<std::size_t>(layers);
  }
  [[nodiscard]] std::size_t staged_bytes() const noexcept {
    return places_.size() * static_cast<std::size_t>(heads_ * block_size_) * staged_row();
  }

  /// On the thread that drives the cache.
  [[nodiscard]] fence mark() const { return link_.mark ? link_.mark() : fence(); }

  /// `stored` starts as zeros.
  void pack(const fence& after, std::span<const block_id> blocks, int tokens, std::span<std::byte> stored) const {
    std::vector<std::byte> copy;
    for (const block_id block : blocks) {
      const std::byte* own = read(after, block, copy);
      for (std::size_t done = 0; done < block_bytes_ && !stored.empty(); done += codec_.own_bytes()) {
        codec_.pack(own + done, stored.data(), tokens);
        stored = stored.subspan(codec_.stored_bytes());
      }
    }
  }

  void unpack(const fence& after, std::span<const std::byte> stored, std::span<const block_id> blocks) const {
    std::vector<std::byte> copy;
    for (const block_id block : blocks) {
      const std::size_t layers = lesser(block_bytes_ / codec_.own_bytes(), stored.size() / codec_.stored_bytes());
      if (codec_.is_stored_layout()) {
        write(after, block, stored.first(layers * codec_.stored_bytes()));
      } else {
        if (link_.copy) copy.resize(block_bytes_);
        std::byte* const own = link_.copy ? copy.data() : bytes_of(block);
        for (std::size_t layer = 0; layer < layers; ++layer)
          codec_.unpack(&stored[layer * codec_.stored_bytes()], own + layer * codec_.own_bytes());
        if (link_.copy) write(after, block, copy);
      }
      stored = stored.subspan(layers * codec_.stored_bytes());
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
    std::vector<std::byte> own(block_bytes_);
    for (std::size_t index = 0; index < blocks.size(); ++index) {
      for_each_staged_run(index, block_size_, [&](std::size_t in_block, std::size_t in_stored, std::size_t bytes) {
        std::memcpy(&own[in_block], &stored[in_stored], bytes);
      });
      write(after, blocks[index], own);
    }
  }

 private:
  [[nodiscard]] std::byte* bytes_of(block_id block) const noexcept {
    return pool_ + static_cast<std::size_t>(block) * block_bytes_;
  }
  [[nodiscard]] std::size_t staged_row() const noexcept {
    return static_cast<std::size_t>(staging_.keys.width) * sizeof(half);
  }

  [[nodiscard]] const std::byte* read(const fence& after, block_id block, std::vector<std::byte>& copy) const {
    if (!link_.copy) return bytes_of(block);
    copy.resize(block_bytes_);
    link_.copy(after, copy.data(), bytes_of(block), block_bytes_);
    return copy.data();
  }

  void write(const fence& after, block_id block, std::span<const std::byte> bytes) const {
    if (link_.copy) return link_.copy(after, bytes_of(block), bytes.data(), bytes.size());
    std::memcpy(bytes_of(block), bytes.data(), bytes.size());
  }

  /// The staging blocks are [group][part].
  void for_each_staged_run(std::size_t index, int tokens,
                           const std::function<void(std::size_t, std::size_t, std::size_t)>& visit) const {
    const auto part_tokens = static_cast<std::size_t>(staging_.part_tokens);
    const auto whole = static_cast<std::size_t>(block_size_);
    const auto heads = static_cast<std::size_t>(heads_);
    const std::size_t first = index * part_tokens % whole;
    const std::size_t count = std::clamp(static_cast<std::size_t>(tokens), first, first + part_tokens) - first;
    for (std::size_t layer = 0; layer < places_.size(); ++layer) {
      for (std::size_t head = 0; head < heads && std::cmp_equal(places_[layer].group, index * part_tokens / whole);
           ++head) {
        visit(static_cast<std::size_t>(places_[layer].index) * codec_.own_bytes() + head * part_tokens * staged_row(),
              ((layer * heads + head) * whole + first) * staged_row(), count * staged_row());
      }
    }
  }

  layer_codec codec_;
  device_link link_;
  std::byte* pool_;
  std::size_t block_bytes_;
  int block_size_;
  int heads_;
  key_staging staging_;
  std::vector<layer_place> places_;
  block_digest digest_{};
};

}  // namespace kvcache::detail
