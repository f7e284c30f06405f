#pragma once

// The loop that drives a cache: continuous batching, chunked prefill, preemption and tiers.

#include <algorithm>
#include <deque>
#include <kvcache/kvcache.hpp>
#include <kvcache/tier/tiers.hpp>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "decode/request.hpp"
#include "llm/llama.hpp"

namespace decode {

template <class Cache, class Attention>
class engine {
 public:
  /// Each request's prompt must fit the cache. `attention` calls `write` and `attend`. `tiers` may be null.
  engine(Cache& cache, kvcache::tiers* tiers, Attention& attention, llm::llama& model, const options& chosen,
         std::span<request> requests)
      : cache_(cache), tiers_(tiers), attention_(attention), model_(model), options_(chosen) {
    for (request& next : requests) waiting_.push_back(&next);
  }

  [[nodiscard]] bool is_done() const { return waiting_.empty() && running_.empty(); }

  void step() {
    if (tiers_ != nullptr) tiers_->poll();
    schedule();
    if (running_.empty()) return std::this_thread::sleep_for(std::chrono::microseconds(200));  // for a transfer
    forward();
    sample();
  }

 private:
  /// The tokens that a request has still to feed: the rest of its prompt, or the one sampled last.
  [[nodiscard]] std::span<const kvcache::token_id> unfed(const request& running) const {
    return std::span(running.tokens).subspan(cache_.length(running.sequence));
  }

  /// Reserves room for every running request, oldest first, and then lets one more in.
  void schedule() {
    bool may_admit = !waiting_.empty();
    for (std::size_t index = 0; index < running_.size();) {
      const std::size_t tokens = unfed(*running_[index]).size();
      const bool has_room = cache_.reserve(running_[index]->sequence, std::min(tokens, options_.chunk));
      // Prompts are read one at a time, so that each finds what it shares with the last already cached.
      may_admit = may_admit && has_room && tokens == 1;
      if (has_room) {
        ++index;
      } else {
        preempt_youngest();
      }
    }
    if (!may_admit) return;

    request& next = *waiting_.front();
    if (!is_fetched(next)) return;
    if (const auto admitted = cache_.admit(next.tokens, {.do_not_cache = options_.no_cache, .chunk = options_.chunk})) {
      if (load_) next.loaded_tokens += load_->loaded_tokens();
      load_.reset();
      next.sequence = admitted->id;
      if (!next.cache_read_tokens) next.cache_read_tokens = admitted->cached_tokens;
      running_.push_back(&next);
      waiting_.pop_front();
    }
  }

  /// The running requests go on while the tiers bring the next one's prefix.
  bool is_fetched(const request& next) {
    if (tiers_ != nullptr && !load_) load_ = tiers_->fetch(next.tokens);
    return !load_ || load_->is_done();
  }

  void release(const request& ended) {
    const std::size_t length = cache_.length(ended.sequence);
    cache_.release(ended.sequence);
    if (tiers_ != nullptr) tiers_->store(std::span(ended.tokens).first(length));
  }

  /// Its blocks stay cached, so it later resumes from as many of them as were not reclaimed.
  void preempt_youngest() {
    release(*running_.back());
    load_.reset();
    ++running_.back()->preemptions;
    waiting_.push_front(running_.back());
    running_.pop_back();
  }

  /// Runs the model on the reserved tokens. Rows come in the order of reservation: that of `running_`.
  void forward() {
    const kvcache::batch_view batch = attention_.prepare(cache_);
    const kvcache::step_plan& plan = cache_.plan();
    tokens_.clear();
    for (std::size_t row = 0; row < plan.rows.size(); ++row) {
      std::copy_n(unfed(*running_[row]).begin(), plan.rows[row].tokens, std::back_inserter(tokens_));
    }
    request::clock::duration attention_time{};
    model_.forward(tokens_, plan.positions, plan.sink_positions, [&](int layer, const llm::attention_tensors& tensors) {
      const auto start = request::clock::now();
      attention_(cache_.view().layer(layer), batch, tensors);
      attention_time += request::clock::now() - start;
    });
    for (request* fed : running_) fed->attention_time += attention_time;
    attention_.finish(cache_);
  }

  /// Commits what was fed, extends each request that has fed everything, and releases those that end.
  void sample() {
    std::vector<request*> ready;
    std::vector<std::size_t> last_tokens;
    for (std::size_t index = 0; index < running_.size(); ++index) {
      const kvcache::batch_row row = cache_.plan().rows[index];
      request& fed = *running_[index];
      cache_.commit(fed.sequence, unfed(fed).first(static_cast<std::size_t>(row.tokens)));
      if (!unfed(fed).empty()) continue;
      ready.push_back(&fed);
      last_tokens.push_back(static_cast<std::size_t>(row.first_token + row.tokens - 1));
    }

    std::span<const float> logits = model_.logits(last_tokens);
    for (request* next : ready) {
      next->extend(logits.first(model_.config().vocabulary), options_, model_.config());
      logits = logits.subspan(model_.config().vocabulary);
      if (!next->is_done() && !cache_.fits(next->tokens.size(), options_.chunk)) next->finish_reason = "pool_full";
      if (!next->is_done() && !options_.no_cache) continue;
      release(*next);
      std::erase(running_, next);
      if (!next->is_done()) waiting_.push_front(next);
    }
  }

  Cache& cache_;
  kvcache::tiers* tiers_;
  std::optional<kvcache::prefix_load> load_;  // for the first that waits
  Attention& attention_;
  llm::llama& model_;
  const options& options_;
  std::deque<request*> waiting_;
  std::vector<request*> running_;  // oldest first
  std::vector<kvcache::token_id> tokens_;
};

}  // namespace decode
