#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <list>
#include <memory>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "kvcache/cache.hpp"
#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/tier/detail/load.hpp"
#include "kvcache/tier/detail/offload_queue.hpp"
#include "kvcache/tier/detail/tier_writer.hpp"

namespace kvcache {

struct tiers_config {
  model_identity identity{};
  /// A store that is silent for this long has failed.
  std::chrono::milliseconds timeout{2000};
  /// How long a store that has failed is left alone.
  std::chrono::milliseconds rest{5000};
  /// A load that takes longer ends with what it has.
  std::chrono::milliseconds longest_load{20'000};
};

/// A prefix on its way into the pool. Destroying it cancels that. An empty one is done.
class prefix_load {
 public:
  prefix_load() = default;
  prefix_load(prefix_load&&) noexcept = default;
  prefix_load& operator=(prefix_load other) noexcept {
    load_.swap(other.load_);
    return *this;
  }
  ~prefix_load() {
    if (load_) load_->is_cancelled = true;
  }

  /// After `fetch`, only `tiers::poll` and `tiers::wait` change this.
  [[nodiscard]] bool is_done() const noexcept { return !load_ || load_->is_done; }
  /// Once it is done: the tokens that the cached prefix has gained. Loads that share blocks each count them.
  [[nodiscard]] std::size_t loaded_tokens() const noexcept { return load_ ? load_->loaded_tokens : 0; }

 private:
  friend class tiers;
  explicit prefix_load(std::shared_ptr<detail::load> load) noexcept : load_(std::move(load)) {}

  std::shared_ptr<detail::load> load_;
};

/// Moves a cache's published blocks and checkpoints to and from a chain of stores, in the background. Only the thread
/// that drives the cache may call it, and no call but `wait` waits for a store. A store that fails costs a miss and a
/// counted error.
class tiers {
 public:
  /// The cache must outlive it, and must not be moved.
  template <class Cache>
  tiers(Cache& cache, tiers_config config) : config_(std::move(config)) {
    detail::require_between<std::int64_t>("timeout, in ms,", config_.timeout.count(), 1, 3'600'000);
    detail::require_between<std::int64_t>("rest, in ms,", config_.rest.count(), 0, 86'400'000);
    detail::require_between<std::int64_t>("longest_load, in ms,", config_.longest_load.count(), 1, 86'400'000);
    manager_ = cache.transfers();
    io_ = std::make_shared<detail::pool_io>(cache.pool().describe(), cache.groups(), config_.identity);
    invalidations_ = manager_->invalidations();
    pool_blocks_ = static_cast<std::int64_t>(cache.statistics().blocks);
    max_round_bytes_ = detail::lesser(cache.statistics().blocks * cache.block_bytes() / 8, std::size_t{32} << 20U);
  }
  tiers(const tiers&) = delete;
  tiers& operator=(const tiers&) = delete;

  /// Cancels what is unfinished. Call `wait` first to keep it.
  ~tiers() {  // NOLINT(bugprone-exception-escape): only a clock that throws could
    for (const auto& each : loads_) {
      if (each->close(true)) each->finish(*manager_, false);
    }
    for (const detail::tier& each : stores_) each.health->close();
    offloads_.cancel(*manager_);
  }

  /// Add the fastest first, and all before the first `fetch` or `store`.
  template <block_store Store>
  void add(Store store) {
    detail::require(!has_started_ && stores_.size() < 16,
                    "stores must be added before the first transfer, and be at most 16");
    detail::tier added(std::move(store), config_.rest);
    stores_.reserve(stores_.size() + 1);
    writers_.emplace_back(added, 1U << stores_.size(), config_.timeout, max_round_bytes_);
    stores_.push_back(std::move(added));
  }

  /// Starts to load what the stores have of a prompt and the pool lacks, as far as the pool has room. Admit the prompt
  /// when that is done. A block that another load is reading is not read again.
  [[nodiscard]] prefix_load fetch(std::span<const token_id> prompt, const request_options& options = {}) {
    const auto started = std::make_shared<detail::load>(
        io_, usable(prompt, options), detail::cache_hints{options.time_to_live.count(), options.priority},
        stores_.size());
    prefix_load handle(loads_.emplace_back(started));
    started->itself = started;
    if (!started->start(*manager_, stores_)) end_load(loads_.size() - 1);
    return handle;
  }

  /// Starts to copy what the pool has cached of these tokens to every store that lacks it, and renews the time to live
  /// in the others. Call it after a request's `release`, or after its prompt's `commit`.
  void store(std::span<const token_id> tokens, const request_options& options = {}) {
    const detail::prompt_ref prompt = usable(tokens, options);
    if (options.do_not_cache || stores_.empty()) return;
    const auto started = std::make_shared<detail::offload>(io_, prompt);
    offloads_.start(started, *manager_);
    if (started->size() == 0) return;
    for (detail::tier_writer& each : writers_) each.push(started);
  }

  /// Moves the transfers along, and gives back their blocks. Returns whether any is unfinished. It takes blocks too,
  /// so never call it between a step's `prepare` and its last kernel.
  bool poll() { return advance(false); }

  /// Until every load is done and every block is stored, or their stores have failed.
  void wait() {
    while (advance(true)) std::this_thread::sleep_for(std::chrono::microseconds(100));
    for (const detail::tier& each : stores_) {
      if (each.health->may_read() && !each.health->wait_for_calls(0, config_.timeout))
        each.health->report_silence(config_.timeout);
    }
  }

  /// In the order of `add`.
  [[nodiscard]] std::vector<tier_statistics> statistics() const {
    std::vector<tier_statistics> all;
    all.reserve(stores_.size());
    for (const detail::tier& each : stores_) all.push_back(each.health->statistics());
    return all;
  }

 private:
  [[nodiscard]] bool is_current() const { return manager_->invalidations() == invalidations_; }

  [[nodiscard]] detail::prompt_ref usable(std::span<const token_id> tokens, const request_options& options) {
    detail::require(is_current(), "the cache was invalidated: make new tiers, with the identity of the new weights");
    has_started_ = true;
    detail::prompt_ref prompt =
        detail::prompt_of(tokens.first(static_cast<std::size_t>(manager_->reusable(tokens.size(), options))), options);
    prompt.may_hit_all = options.is_encoder && io_->kinds().back().keeps.is_cached();
    return prompt;
  }

  /// The load leaves the list before it finishes, so that an exception cannot make it finish twice.
  void end_load(std::size_t index) {
    const auto ended = std::move(loads_[index]);
    loads_.erase(loads_.begin() + static_cast<std::ptrdiff_t>(index));
    ended->finish(*manager_, is_current());
  }

  bool advance(bool is_draining) {
    // A slow store gets less time while the pool is short of blocks, since its transfers pin some.
    const bool is_short = std::exchange(shortages_, manager_->shortages()) != manager_->shortages();
    offloads_.advance({.manager = *manager_,
                       .pool_blocks = pool_blocks_,
                       .timeout = config_.timeout,
                       .has_host_first = !stores_.empty() && stores_[0].is_trusted,
                       .is_current = is_current(),
                       .is_short = is_short,
                       .is_draining = is_draining});
    for (std::size_t index = 0; index < loads_.size();) {
      detail::load& each = *loads_[index];
      const auto longest = is_short && each.holds_blocks()
                               ? std::min<std::chrono::milliseconds>(config_.timeout, config_.longest_load)
                               : config_.longest_load;
      if (each.advance({*manager_, stores_, loads_, is_current()}, config_.timeout, longest) && each.close()) {
        end_load(index);
      } else {
        ++index;
      }
    }
    return !loads_.empty() || !offloads_.empty();
  }

  tiers_config config_;
  std::unique_ptr<detail::block_transfers> manager_;
  std::shared_ptr<const detail::pool_io> io_;
  std::uint64_t invalidations_ = 0;
  std::uint64_t shortages_ = 0;  // at the last `poll`
  std::int64_t pool_blocks_ = 0;
  std::size_t max_round_bytes_ = 0;
  bool has_started_ = false;
  std::vector<detail::tier> stores_;
  std::vector<std::shared_ptr<detail::load>> loads_;
  detail::offload_queue offloads_;
  std::list<detail::tier_writer> writers_;
};

}  // namespace kvcache
