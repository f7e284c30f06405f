#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "kvcache/tier/record.hpp"
#include "kvcache/tier/tier.hpp"
#include "kvcache/tier/transfer.hpp"

namespace kvcache::detail {

/// Copies the pinned blocks of a prefix to each tier that lacks them. `run` blocks, so it has a thread of its own.
class offload : public transfer {
  using pause = tier_health::pause;

 public:
  using transfer::transfer;

  std::atomic<bool> is_copied = false;  ///< The pool is no longer needed.

  [[nodiscard]] bool is_over() const noexcept { return is_copied || is_cancelled; }

  void run(std::span<const tier> tiers, std::chrono::milliseconds timeout) {
    try {
      std::vector<target> targets;
      for (const tier& each : tiers) targets.push_back({each, timeout});
      if (!is_cancelled) write(targets);
    } catch (const std::exception& error) {
      for (const tier& each : tiers) each.health->report(error.what(), pause::none);
    }
    is_copied = true;
  }

 private:
  static constexpr std::size_t batch_bytes = std::size_t{4} << 20U;
  static constexpr int most_calls = 8;  // which bounds the memory that waits for a slow tier

  struct target {
    const tier& store;
    std::chrono::milliseconds timeout;
    std::shared_ptr<std::vector<std::atomic<bool>>> has{};
    std::vector<store_value> batch{};
    bool is_open = store.health->may_write();
    bool was_written = false;

    [[nodiscard]] store_done start_call(std::size_t blocks, pause on_failure) const {
      store.health->start_call();
      return [health = store.health, blocks, on_failure](const std::string& error) {
        health->report(error, on_failure);
        if (error.empty()) health->count(&tier_statistics::stored_blocks, blocks);
        health->end_call();
      };
    }

    /// Last first, so that a store drops a prefix's tail before its head.
    void touch(const std::vector<store_key>& keys) {
      has = std::make_shared<std::vector<std::atomic<bool>>>(keys.size());
      store.contains(
          {keys.rbegin(), keys.rend()},
          [found = has](std::size_t index) { (*found)[found->size() - 1 - index] = true; }, start_call(0, pause::all));
    }

    /// `is_open` is false from the tier's first failure.
    void wait(int calls) {
      if (!is_open) return;
      is_open = store.health->wait_for_calls(calls, timeout);
      if (!is_open) store.health->report_silence(timeout);
      is_open = is_open && store.health->may_write();
    }

    void flush() {
      if (batch.empty()) return;
      wait(most_calls);
      const std::size_t blocks = batch.size();
      if (is_open) store.put(std::exchange(batch, {}), start_call(blocks, pause::writes));
      was_written = true;
    }
  };

  void write(std::vector<target>& targets) {
    const std::vector<block_digest> prefixes = prefix_digests();
    std::vector<store_key> keys;
    for (const lease& held : pinned) {
      const std::chrono::milliseconds time(std::min(ceil_div(held.time_to_live, 1'000'000), longest_stored_ms));
      keys.push_back(
          {record_digest(prefixes[static_cast<std::size_t>(held.position / io->block_size())], held.window), time});
    }
    for (target& each : targets) {
      if (each.is_open) each.touch(keys);
    }
    for (target& each : targets) each.wait(0);

    for (std::size_t index = 0, bytes = 0; index < keys.size() && !is_cancelled; ++index) {
      std::shared_ptr<const std::vector<std::byte>> record;
      for (target& each : targets) {
        if (!each.is_open || (*each.has)[index]) continue;
        if (!record) record = pack(pinned[index], keys[index]);
        if (record) each.batch.push_back({keys[index], record});
      }
      if (bytes += record ? record->size() : 0; bytes < batch_bytes) continue;
      bytes = 0;
      for (target& each : targets) each.flush();
    }
    for (target& each : targets) {
      each.flush();
      if (each.is_open && each.was_written) each.touch(keys);
    }
  }

  /// Null if the transfer is cancelled.
  std::shared_ptr<const std::vector<std::byte>> pack(const lease& held, const store_key& key) {
    bool is_whole = false;
    const record_header header{.kind = record_kind::block,
                               .payload_bytes = record_bytes(held.window),
                               .time_to_live_ms = key.time_to_live.count(),
                               .digest = key.digest};
    std::vector<std::byte> bytes = make_record(header, [&](std::span<std::byte> payload) {
      is_whole = with_pool([&] { io->pack(after, held.blocks, io->block_size(), payload); });
    });
    return is_whole ? std::make_shared<const std::vector<std::byte>>(std::move(bytes)) : nullptr;
  }
};

}  // namespace kvcache::detail
