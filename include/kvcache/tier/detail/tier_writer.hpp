#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/tier/detail/offload.hpp"
#include "kvcache/tier/detail/work_queue.hpp"
#include "kvcache/tier/tier.hpp"

namespace kvcache::detail {

/// Copies cached prefixes to one store. Each store has its own writer thread, so that a slow store delays no other. All
/// the prefixes that queued up while the thread was busy are written together as one *round*, so a distant server costs
/// only a few round trips for all of them.
class tier_writer {
  using pause = tier_health::pause;

 public:
  /// `bit` stands for this store in the mask `offload::unfinished`. `max_round_bytes` limits the size of a round,
  /// because all of a round's blocks are pinned in the pool at once.
  tier_writer(tier store, unsigned bit, std::chrono::milliseconds timeout, std::size_t max_round_bytes)
      : store_(std::move(store)), bit_(bit), timeout_(timeout), max_round_bytes_(max_round_bytes) {}

  void push(const std::shared_ptr<offload>& prefix) {
    prefix->unfinished |= bit_;
    thread_.push([this, prefix] { serve(prefix); });
  }

 private:
  static constexpr std::size_t batch_bytes = std::size_t{4} << 20U;
  static constexpr int max_calls = 8;  // calls in progress, which bounds the memory queued for a slow store

  /// The index of each block in one prefix. `may_displace` uses it to stop a later block from evicting an earlier block
  /// of the same prefix, and sets `fills_store` when the store has no other room.
  struct prefix_order {
    std::map<block_digest, std::size_t> places;
    std::atomic<bool> fills_store = false;
  };

  struct job {
    std::shared_ptr<offload> prefix;
    std::vector<store_key> keys{};
    std::vector<std::size_t> missing{};  // the indices in `keys` of the blocks that the store lacks
  };

  struct batch {
    std::vector<store_value> values;
    std::size_t bytes = 0;
    std::shared_ptr<std::atomic<std::size_t>> left_out = std::make_shared<std::atomic<std::size_t>>(0);
  };

  /// While this object lives, the thread that calls `poll` pins the blocks that the round has to copy.
  class pin_request {
   public:
    explicit pin_request(std::span<const job> round) noexcept : round_(round) { add(1); }
    pin_request(const pin_request&) = delete;
    pin_request& operator=(const pin_request&) = delete;
    ~pin_request() { add(-1); }

   private:
    void add(int count) const noexcept {
      for (const job& each : round_) each.prefix->ready_writers += each.missing.empty() ? 0 : count;
    }

    std::span<const job> round_;
  };

  void serve(const std::shared_ptr<offload>& prefix) {
    if (prefix->is_cancelled) {
      lose(prefix->size());
      prefix->unfinished &= ~bit_;
    } else {
      if (round_bytes_ + prefix->bytes() > max_round_bytes_) run_round();
      round_.push_back({prefix});
      round_bytes_ += prefix->bytes();
    }
    if (thread_.size() == 0) run_round();
  }

  void run_round() {
    try {
      if (!round_.empty() && store_.health->may_write() && find_missing() && copy_missing()) touch({});
    } catch (const std::exception& error) {
      store_.health->report(error.what(), pause::none);
    }
    for (const job& each : std::exchange(round_, {})) each.prefix->unfinished &= ~bit_;
    round_bytes_ = 0;
  }

  /// Calls the store's `contains` for every block of the round, which marks the blocks as used. Each prefix is listed
  /// from its last block to its first, so that an LRU store evicts the end of a prefix first.
  void touch(store_found found) {
    std::vector<store_key> keys;
    for (const job& each : round_) keys.insert(keys.end(), each.keys.rbegin(), each.keys.rend());
    if (!found) found = [](std::size_t /*index*/) {};
    store_.health->start_call();
    store_.contains(std::move(keys), std::move(found), [health = store_.health](const std::string& error) {
      health->report(error, pause::all);
      health->end_call();
    });
  }

  /// Asks the store which of the round's blocks it lacks. Returns false if the store fails or already has them all.
  [[nodiscard]] bool find_missing() {
    std::size_t count = 0;
    for (job& each : round_) count += (each.keys = each.prefix->keys()).size();
    const auto has = std::make_shared<std::vector<std::atomic<bool>>>(count);
    touch([has](std::size_t index) { (*has)[index] = true; });
    if (!wait_for_calls(0)) return false;

    for (std::size_t end = 0; job& each : round_) {
      end += each.keys.size();
      for (std::size_t index = 0; index < each.keys.size(); ++index) {
        if (!(*has)[end - 1 - index]) each.missing.push_back(index);
      }
    }
    return std::any_of(round_.begin(), round_.end(), [](const job& each) { return !each.missing.empty(); });
  }

  /// Writes the missing blocks to the store in batches, and returns false if the store fails. A block that several
  /// prefixes share is copied once, from the first prefix that still has it in the pool.
  [[nodiscard]] bool copy_missing() {
    std::optional<pin_request> ready(std::in_place, round_);
    batch next;
    std::set<block_digest> copied;
    std::set<block_digest> lost;
    for (const job& each : round_) {
      const auto order = std::make_shared<prefix_order>();
      for (std::size_t index = 0; index < each.keys.size() && !each.missing.empty(); ++index)
        order->places.emplace(each.keys[index].digest, index);
      for (const std::size_t index : each.missing) {
        if (order->fills_store) break;
        const block_digest& digest = each.keys[index].digest;
        if (!copied.contains(digest)) (add(next, each, index, order) ? copied : lost).insert(digest);
        if (next.bytes < batch_bytes) continue;
        put(std::exchange(next, {}));
        const bool is_behind = store_.health->calls() >= max_calls;
        if (is_behind) ready.reset();
        if (!wait_for_calls(is_behind ? max_calls / 2 : max_calls)) return false;
        if (is_behind) ready.emplace(round_);
      }
    }
    if (!next.values.empty()) put(std::move(next));
    std::erase_if(lost, [&](const block_digest& digest) { return copied.contains(digest); });
    lose(lost.size());
    return true;
  }

  /// Adds one block of a prefix to a batch. Returns false if the block has left the pool.
  static bool add(batch& to, const job& from, std::size_t index, const std::shared_ptr<prefix_order>& order) {
    store_value value{from.keys[index], from.prefix->pack(index, from.keys[index])};
    if (!value.bytes) return false;
    value.key.may_displace = [order, index, left_out = to.left_out](const block_digest& victim) {
      const auto found = order->places.find(victim);
      if (found == order->places.end() || found->second >= index) return true;
      order->fills_store = true;
      ++*left_out;
      return false;
    };
    to.bytes += value.bytes->size();
    to.values.push_back(std::move(value));
    return true;
  }

  void put(batch full) {
    store_done done = [health = store_.health, blocks = full.values.size(),
                       left_out = full.left_out](const std::string& error) {
      health->report(error, pause::writes);
      if (error.empty()) health->count(&tier_statistics::stored_blocks, blocks - lesser(blocks, *left_out));
      health->end_call();
    };
    store_.health->start_call();
    store_.put(std::move(full.values), std::move(done));
  }

  /// Waits until at most `calls` calls are in progress. Returns false if the store times out or has failed.
  [[nodiscard]] bool wait_for_calls(int calls) const {
    if (store_.health->wait_for_calls(calls, timeout_)) return store_.health->may_write();
    store_.health->report_silence(timeout_);
    return false;
  }

  void lose(std::size_t blocks) const { store_.health->count(&tier_statistics::lost_blocks, blocks); }

  tier store_;
  unsigned bit_;
  std::chrono::milliseconds timeout_;
  std::size_t max_round_bytes_;
  std::vector<job> round_;
  std::size_t round_bytes_ = 0;
  work_queue thread_;  // last, so that it stops first
};

}  // namespace kvcache::detail
