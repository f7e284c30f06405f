#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/tier/detail/record.hpp"
#include "kvcache/tier/detail/transfer.hpp"

namespace kvcache::detail {

/// A prefix on its way to the stores, each of which has a `tier_writer`. Its blocks start pinned, but need not stay so
/// while the pool is tight: they are pinned again, if they are still cached, when a writer is ready for them.
class offload : public transfer {
 public:
  using transfer::transfer;

  std::atomic<unsigned> unfinished = 0;  ///< A bit for each tier.
  std::atomic<int> ready_writers = 0;

  // For the thread that drives the cache.

  void start(block_transfers& manager) {
    shortages_ = manager.shortages();
    pin(manager);
    for (const lease& held : pinned) {
      // A checkpoint is of no use without its block, and so a store's first value is never one.
      if (held.kind == lease::checkpoint && (blocks_.empty() || blocks_.back().position != held.position)) continue;
      blocks_.push_back({.position = held.position, .kind = held.kind, .time_to_live = held.time_to_live});
      bytes_ += io->record_type_of(held.kind).bytes;
    }
  }

  [[nodiscard]] bool is_pinned() const noexcept { return is_pinned_; }

  [[nodiscard]] std::int64_t pinned_blocks() const noexcept { return is_pinned_ ? pinned_blocks_ : 0; }
  /// Whether a call has found too little room since the start.
  [[nodiscard]] bool has_seen_shortage(const block_transfers& manager) const {
    return manager.shortages() != shortages_;
  }

  /// Call it again only after `unpin` has succeeded.
  void pin(block_transfers& manager) {
    const std::scoped_lock lock(mutex);
    manager.pin(prompt(), pinned, true);
    after = io->mark();
    pinned_blocks_ = 0;
    for (const lease& held : pinned) pinned_blocks_ += std::ssize(held.blocks);
    is_pinned_ = true;
    changed_.notify_all();
  }

  /// False while a block is still being copied.
  bool unpin(block_transfers& manager) {
    is_pinned_ = false;
    if (pinned.empty()) return true;
    const std::unique_lock lock(mutex, std::try_to_lock);
    if (lock) manager.release(std::exchange(pinned, {}));
    return lock.owns_lock();
  }

  /// Unless it `waits` for a block that is being copied, it may have to be called again.
  void cancel(block_transfers& manager, bool waits = false) {
    is_pinned_ = false;
    if (!close(waits)) return;
    changed_.notify_all();
    manager.release(std::exchange(pinned, {}));
  }

  // For the writers.

  [[nodiscard]] std::size_t size() const noexcept { return blocks_.size(); }
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }

  /// One for each block or checkpoint that was cached at the start, head first.
  [[nodiscard]] std::vector<store_key> keys() const {
    const std::vector<block_digest> prefixes = prefix_digests();
    std::vector<store_key> all;
    all.reserve(blocks_.size());
    for (const lease& block : blocks_) {
      const std::chrono::milliseconds time(lesser(ceil_div(block.time_to_live, 1'000'000), longest_stored_ms));
      const block_digest& prefix = prefixes[static_cast<std::size_t>(block.position / io->block_size())];
      all.push_back({io->record_type_of(block.kind).digest_after(prefix), time});
    }
    return all;
  }

  /// The record of one of those keys. It waits until the prefix is pinned, so the caller counts itself among
  /// `ready_writers` first. Null if the block has left the pool, or the transfer is cancelled.
  [[nodiscard]] std::shared_ptr<const std::vector<std::byte>> pack(std::size_t index, const store_key& key) {
    std::unique_lock lock(mutex);
    changed_.wait(lock, [this] { return is_pinned_ || is_cancelled; });
    const lease* const held = is_cancelled ? nullptr : find(blocks_[index]);
    if (held == nullptr) return nullptr;
    const record_type& type = io->record_type_of(held->kind);
    const record_header header{.version = version_of(*held),
                               .kind = type.stored_kind(),
                               .payload_bytes = type.bytes,
                               .time_to_live_ms = key.time_to_live.count(),
                               .digest = key.digest};
    return std::make_shared<const std::vector<std::byte>>(make_record(header, [&](std::span<std::byte> payload) {
      type.is_checkpoint() ? io->pack_state(after, held->blocks, payload)
                           : io->pack(after, type.first_group, held->blocks, tokens_of(*held), payload);
      lock.unlock();  // before the checksum
    }));
  }

 private:
  [[nodiscard]] const lease* find(const lease& block) const noexcept {
    auto next = std::partition_point(pinned.begin(), pinned.end(),
                                     [&](const lease& held) { return held.position < block.position; });
    for (; next != pinned.end() && next->position == block.position; ++next) {
      if (next->kind == block.kind) return &*next;
    }
    return nullptr;
  }

  std::vector<lease> blocks_;  // what was cached at the start, without the leases' blocks
  std::size_t bytes_ = 0;
  std::int64_t pinned_blocks_ = 0;
  std::uint64_t shortages_ = 0;  // at the start
  std::atomic<bool> is_pinned_ = false;
  std::condition_variable changed_;
};

}  // namespace kvcache::detail
