#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/tier/block_store.hpp"

namespace kvcache {

/// Counters for one store. Here one block covers a block's worth of tokens in all the layers that have the same window.
/// A checkpoint counts as one too.
struct tier_statistics {
  std::string name;
  std::uint64_t loaded_blocks = 0;
  std::uint64_t stored_blocks = 0;
  std::uint64_t errors = 0;
  std::string last_error{};
  std::uint64_t lost_blocks = 0;  ///< Blocks that left the pool before they could be copied to the store.
};

namespace detail {

/// One store's statistics, calls in progress and back-off state, safe to use from any thread. The store's callbacks
/// share ownership of this object, because they may outlive the transfer that started them.
class tier_health {
 public:
  using clock = std::chrono::steady_clock;

  tier_health(std::string name, std::chrono::milliseconds cooldown) : totals_{std::move(name)}, cooldown_(cooldown) {}

  [[nodiscard]] tier_statistics statistics() const {
    const std::scoped_lock lock(mutex_);
    return totals_;
  }

  void count(std::uint64_t tier_statistics::* total, std::uint64_t blocks) {
    const std::scoped_lock lock(mutex_);
    totals_.*total += blocks;
  }

  /// Which calls are suspended for the cooldown after a failure. Without a pause, an unreachable store would cost every
  /// request a timeout.
  enum class pause : std::uint8_t { none, writes, all };

  void report(const std::string& error, pause kind) {
    if (error.empty()) return;
    const std::scoped_lock lock(mutex_);
    ++totals_.errors;
    totals_.last_error = error;
    if (kind != pause::none) writes_from_ = clock::now() + cooldown_;
    if (kind == pause::all) reads_from_ = writes_from_;
  }

  void report_silence(std::chrono::milliseconds timeout) {
    report("no answer in " + std::to_string(timeout.count()) + " ms", pause::all);
  }

  /// Records that the store answered a call. That restarts the timeout of all other calls, which may only be queued
  /// behind it.
  void hear() noexcept { last_heard_ = clock::now(); }
  /// When the timeout starts for a call made at `asked`: then, or at the store's latest answer if that is later.
  [[nodiscard]] clock::time_point silent_from(clock::time_point asked) const noexcept {
    return std::max<clock::time_point>(asked, last_heard_);
  }

  [[nodiscard]] bool may_read() const {
    const std::scoped_lock lock(mutex_);
    return clock::now() >= reads_from_;
  }
  [[nodiscard]] bool may_write() const {
    const std::scoped_lock lock(mutex_);
    return !is_closed_ && clock::now() >= writes_from_;
  }

  /// `start_call` and `end_call` count the writer's calls that are still in progress.
  void start_call() {
    const std::scoped_lock lock(mutex_);
    ++calls_;
  }
  void end_call() {
    const std::scoped_lock lock(mutex_);
    --calls_;
    hear();
    ended_.notify_all();
  }
  [[nodiscard]] int calls() const {
    const std::scoped_lock lock(mutex_);
    return calls_;
  }
  /// Wakes every thread in `wait_for_calls`, and makes `may_write` false from now on.
  void close() {
    const std::scoped_lock lock(mutex_);
    is_closed_ = true;
    ended_.notify_all();
  }
  /// Waits until at most `max_calls` calls are in progress. Returns false if the store answers nothing for `timeout`.
  [[nodiscard]] bool wait_for_calls(int max_calls, std::chrono::milliseconds timeout) {
    std::unique_lock lock(mutex_);
    for (const auto asked = clock::now(); calls_ > max_calls && !is_closed_;
         ended_.wait_until(lock, silent_from(asked) + timeout)) {
      if (clock::now() >= silent_from(asked) + timeout) return false;
    }
    return true;
  }

 private:
  mutable std::mutex mutex_;
  std::condition_variable ended_;
  tier_statistics totals_;
  std::chrono::milliseconds cooldown_;
  clock::time_point reads_from_{};
  clock::time_point writes_from_{};
  std::atomic<clock::time_point> last_heard_{};
  int calls_ = 0;
  bool is_closed_ = false;
};

/// A type-erased `block_store`, with its health.
struct tier {
  template <block_store Store>
  tier(Store given, std::chrono::milliseconds cooldown)
      : health(std::make_shared<tier_health>(given.name(), cooldown)) {
    const auto store = std::make_shared<Store>(std::move(given));
    put = [store](auto... arguments) { store->put(std::move(arguments)...); };
    get = [store](auto... arguments) { store->get(std::move(arguments)...); };
    contains = [store](auto... arguments) { store->contains(std::move(arguments)...); };
    if constexpr (requires { Store::is_trusted; }) is_trusted = Store::is_trusted;
  }

  std::shared_ptr<tier_health> health;
  std::function<void(std::vector<store_value>, store_done)> put;
  std::function<void(std::vector<store_key>, store_reader, store_done)> get;
  std::function<void(std::vector<store_key>, store_found, store_done)> contains;
  bool is_trusted = false;
};

}  // namespace detail
}  // namespace kvcache
