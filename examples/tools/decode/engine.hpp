#pragma once

// The loop that drives a cache: continuous batching, chunked prefill, preemption, drafts and tiers.

#include <algorithm>
#include <deque>
#include <kvcache/tier/tiers.hpp>
#include <optional>
#include <span>
#include <thread>
#include <utility>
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
    while (!waiting_.empty() && admit_next()) {
    }
    for (choose_batch(); !cache_.reserve(reservations_); choose_batch()) preempt();
    if (running_.empty()) return std::this_thread::sleep_for(std::chrono::microseconds(200));  // for a transfer
    for (request* each : batch_) reserve_drafts(*each);
    forward();
    sample();
  }

 private:
  /// A request is let in only if all that run can grow by so many tokens. Waiting until every answer could reach
  /// `max_tokens` would never preempt, but would leave most of the pool unused.
  static constexpr std::size_t lookahead = 32;

  /// The tokens that a request has still to feed: the rest of its prompt, or the one sampled last.
  [[nodiscard]] std::span<const kvcache::token_id> unfed(const request& running) const {
    return std::span(running.tokens).subspan(cache_.length(running.sequence));
  }

  [[nodiscard]] std::size_t next_chunk(const request& running) const {
    return std::min(unfed(running).size(), options_.chunk);
  }

  [[nodiscard]] std::size_t expected_length(const request& growing) const {
    return std::min(growing.tokens.size() + lookahead, growing.prompt_size + options_.max_tokens) - 1;
  }

  [[nodiscard]] bool has_room_for(const request& next, const kvcache::request_options& asked) const {
    std::size_t needed = cache_.blocks_needed(next.tokens, expected_length(next), asked);
    for (const request* each : running_)
      needed += cache_.blocks_needed(each->sequence, expected_length(*each), next_chunk(*each));
    const kvcache::cache_statistics pool = cache_.statistics();
    return needed <= pool.free_blocks + pool.idle_blocks;
  }

  /// The request holds its hit from now on, and reserves nothing until it is scheduled.
  bool admit_next() {
    request& next = *waiting_.front();
    const kvcache::request_options asked{.do_not_cache = options_.no_cache,
                                         .chunk = options_.chunk,
                                         .is_resumed = next.sequence != kvcache::sequence_id{},
                                         .is_deferred = true,
                                         .full_read_tokens = next.prompt_size};
    if ((!running_.empty() && !has_room_for(next, asked)) || !is_fetched(next)) return false;
    const auto admitted = cache_.admit(next.tokens, asked);
    if (!admitted) return false;
    if (load_) next.loaded_tokens += load_->loaded_tokens();
    load_.reset();
    next.sequence = admitted->id;
    running_.insert(std::upper_bound(running_.begin(), running_.end(), &next), &next);
    waiting_.pop_front();
    return true;
  }

  /// A token of each request that decodes, and a chunk of the oldest prompt. The other prompts wait, and take up what
  /// they share with that one as it is cached.
  void choose_batch() {
    batch_.clear();
    reservations_.clear();
    bool has_chunk = false;
    for (request* each : running_) {
      if (unfed(*each).size() > 1) cache_.catch_up(each->sequence, each->tokens);
      if (unfed(*each).size() > 1 && std::exchange(has_chunk, true)) continue;
      batch_.push_back(each);
      reservations_.push_back({each->sequence, next_chunk(*each)});
    }
  }

  /// The running requests go on while the tiers bring the next one's prefix.
  bool is_fetched(const request& next) {
    if (tiers_ != nullptr && !load_) load_ = tiers_->fetch(next.tokens);
    return !load_ || load_->is_done();
  }

  /// Releases a request. Unless it is done, it waits again.
  void stop(request* stopped) {
    const std::size_t length = cache_.length(stopped->sequence);
    cache_.release(stopped->sequence);
    if (tiers_ != nullptr) tiers_->store(std::span(stopped->tokens).first(length));
    std::erase(running_, stopped);
    if (stopped->is_done()) return;
    load_.reset();
    waiting_.insert(std::upper_bound(waiting_.begin(), waiting_.end(), stopped), stopped);
  }

  /// Takes the youngest request whose release frees anything. Its blocks stay cached, so it later resumes from as many
  /// of them as were not reclaimed.
  void preempt() {
    const auto oldest = running_.rend() - 1;
    const auto found = std::find_if(running_.rbegin(), oldest,
                                    [&](const request* each) { return cache_.blocks_freed_by(each->sequence) > 0; });
    request* const victim = found != oldest ? *found : running_.back();
    ++victim->preemptions;
    stop(victim);
  }

  /// Adds a tree of drafts to the row of a request that will sample in this step, if the pool has room.
  void reserve_drafts(request& each) {
    each.drafts = {};
    if (options_.drafts == 0 || unfed(each).size() > options_.chunk) return;
    // int8 and int4 quantize a block's keys together, so past the block's end a draft would see rejected ones mixed in.
    const auto block_size = static_cast<std::size_t>(cache_.view().layer(0).block_size);
    const std::size_t room =
        options_.storage.starts_with("int") ? block_size - 1 - (each.tokens.size() - 1) % block_size : SIZE_MAX;
    draft_tree found =
        look_up_drafts(each.tokens, std::min(options_.drafts, room), options_.max_tokens - each.answer().size() - 1);
    if (found.tokens.empty() || !cache_.reserve_drafts(each.sequence, found.parents)) return;
    each.drafted_tokens += found.tokens.size();
    each.drafts = std::move(found);
  }

  /// Runs the model on the reserved tokens. Rows come in the order of reservation: that of `batch_`.
  void forward() {
    const kvcache::batch_view batch = attention_.prepare(cache_);
    const kvcache::step_plan& plan = cache_.plan();
    tokens_.clear();
    for (std::size_t row = 0; row < plan.rows.size(); ++row) {
      request& fed = *batch_[row];
      if (!fed.cached_tokens) fed.cached_tokens = cache_.length(fed.sequence);
      std::copy_n(unfed(fed).begin(), reservations_[row].tokens, std::back_inserter(tokens_));
      tokens_.insert(tokens_.end(), fed.drafts.tokens.begin(), fed.drafts.tokens.end());
    }
    request::clock::duration attention_time{};
    model_.forward(tokens_, plan.positions, plan.sink_positions, [&](int layer, const llm::attention_tensors& tensors) {
      const auto start = request::clock::now();
      attention_(cache_.view().layer(layer), batch, tensors);
      attention_time += request::clock::now() - start;
    });
    for (request* fed : batch_) fed->attention_time += attention_time;
    attention_.finish(cache_);
  }

  /// Samples from the first of `logits`, and on from each draft that turns out to be the token sampled. So the answer
  /// is the one that it would be without drafts, but for rounding.
  void extend(request& next, std::span<const float> logits) {
    const std::size_t vocabulary = model_.config().vocabulary;
    std::vector<std::int32_t> path;
    for (std::int32_t draft = -1;; path.push_back(draft)) {
      next.extend(logits.subspan(static_cast<std::size_t>(draft + 1) * vocabulary, vocabulary), options_,
                  model_.config());
      if (!next.is_done() && !cache_.fits(next.tokens.size(), options_.chunk)) next.finish_reason = "pool_full";
      draft = next.drafts.child(draft, next.tokens.back());
      if (next.is_done() || draft < 0) break;
    }
    if (!next.drafts.tokens.empty()) cache_.accept(attention_.context(), next.sequence, path);
    next.accepted_tokens += path.size();
  }

  /// Extends each request that has fed everything, commits what was fed and kept, and releases those that end.
  void sample() {
    std::vector<std::size_t> predicting;  // the last token of each such request, and its drafts
    for (std::size_t index = 0; index < batch_.size(); ++index) {
      const kvcache::batch_row row = cache_.plan().rows[index];
      if (reservations_[index].tokens < unfed(*batch_[index]).size()) continue;
      for (int token = row.tokens - row.tree.count - 1; token < row.tokens; ++token)
        predicting.push_back(static_cast<std::size_t>(row.first_token + token));
    }

    std::vector<request*> ended;
    std::span<const float> logits = model_.logits(predicting);
    for (std::size_t index = 0; index < batch_.size(); ++index) {
      request& fed = *batch_[index];
      std::size_t kept = reservations_[index].tokens;
      if (kept == unfed(fed).size()) {
        extend(fed, logits);
        logits = logits.subspan((1 + fed.drafts.tokens.size()) * model_.config().vocabulary);
        kept = unfed(fed).size() - 1;
        if (fed.is_done() || options_.no_cache) ended.push_back(&fed);
      }
      cache_.commit(fed.sequence, unfed(fed).first(kept));
    }
    for (request* each : ended) stop(each);
  }

  Cache& cache_;
  kvcache::tiers* tiers_;
  std::optional<kvcache::prefix_load> load_;  // for the first that waits
  Attention& attention_;
  llm::llama& model_;
  const options& options_;
  // These three are in the order of arrival, which is that of the requests' addresses.
  std::deque<request*> waiting_;
  std::vector<request*> running_;
  std::vector<request*> batch_;  // those that run in this step
  std::vector<kvcache::reservation> reservations_;
  std::vector<kvcache::token_id> tokens_;
};

}  // namespace decode
