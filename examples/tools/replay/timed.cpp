#include "replay/timed.hpp"

#include <algorithm>
#include <cmath>
#include <deque>
#include <stdexcept>

#include "replay/named_manager.hpp"

namespace replay {
namespace {

struct job {
  const request* asked;
  std::vector<kvcache::token_id> tokens{};
  std::size_t known = 0;  // the prompt, and the answer so far
  kvcache::sequence_id id{};
  bool has_started = false;
};

int longest_of(const trace& requests) {
  int longest = 1;
  for (const request& next : requests) longest = std::max(longest, next.input_length + next.output_length + 1);
  return longest;
}

class simulation {
 public:
  simulation(const trace& requests, const pool_choice& pool, const cost_model& costs, int reserved_length)
      : pool_(pool),
        costs_(costs),
        reserved_length_(reserved_length),
        manager_(make_manager(pool, costs.max_sequences, longest_of(requests))) {
    const std::size_t room = pool.blocks * static_cast<std::size_t>(pool.block_size);
    const auto longest = static_cast<std::size_t>(std::max(longest_of(requests) - 1, reserved_length));
    if (longest > room) {
      throw std::runtime_error("a request needs " + std::to_string(longest) + " tokens, but " +
                               std::to_string(pool.blocks) + " blocks hold " + std::to_string(room) +
                               ": raise --capacity-blocks");
    }
    if (reserved_length != 0 && std::cmp_greater(longest, reserved_length))
      throw std::runtime_error("--reserve must be at least the longest request, " + std::to_string(longest));
    max_running_ = reserved_length != 0 ? room / longest : SIZE_MAX;
    for (const request& next : requests) waiting_.push_back({&next});
  }

  timed_result run() {
    const double start = now_ms_ = waiting_.front().asked->arrival_ms;
    while (!waiting_.empty() || !running_.empty()) {
      if (running_.empty()) now_ms_ = std::max(now_ms_, waiting_.front().asked->arrival_ms);
      schedule();
      charge(manager_.prepare());
      commit();
    }
    std::sort(waits_.begin(), waits_.end());
    result_.median_ttft_ms = waits_[waits_.size() / 2];
    result_.p99_ttft_ms = waits_[waits_.size() * 99 / 100];
    result_.hit_rate /= std::max(1.0, prompt_tokens_);
    result_.tokens_per_second *= 1e3 / (now_ms_ - start);
    result_.concurrency /= busy_ms_;
    result_.wasted_share /= held_token_ms_;
    return result_;
  }

 private:
  /// Oldest first. When the pool is full, the youngest gives way, and is computed again later.
  void schedule() {
    auto tokens_left = static_cast<std::size_t>(std::max(costs_.step_tokens, costs_.max_sequences));
    bool is_full = false;
    for (std::size_t index = 0; index < running_.size() && tokens_left > 0;) {
      const std::size_t tokens = std::min(tokens_left, running_[index].known - manager_.length(running_[index].id));
      if (manager_.reserve(running_[index].id, tokens)) {
        tokens_left -= tokens;
        ++index;
        continue;
      }
      is_full = true;
      ++result_.preemptions;
      manager_.release(running_.back().id);
      waiting_.push_front(std::move(running_.back()));
      running_.pop_back();
    }
    while (!is_full && tokens_left > 0 && !waiting_.empty() && waiting_.front().asked->arrival_ms <= now_ms_ &&
           running_.size() < max_running_)
      is_full = !admit(tokens_left);
  }

  bool admit(std::size_t& tokens_left) {
    job& next = waiting_.front();
    if (next.tokens.empty()) {
      next.tokens = next.asked->tokens();
      next.known = static_cast<std::size_t>(std::max(1, next.asked->input_length));
      next.tokens.resize(std::max(next.tokens.size(), next.known + 1), -1);  // there is always a first token
    }
    const auto prompt = std::span(next.tokens).first(next.known);
    const kvcache::request_options options{.cache_up_to = next.asked->cacheable_tokens(), .chunk = tokens_left};
    // It waits until all of its prompt fits, or it would be preempted halfway.
    const kvcache::cache_statistics now = manager_.statistics();
    if (!running_.empty() &&
        (now.free_blocks + now.idle_blocks) * static_cast<std::size_t>(pool_.block_size) < next.known)
      return false;
    const auto admitted = manager_.admit(prompt, options);
    if (!admitted) return false;
    if (!std::exchange(next.has_started, true)) {
      result_.hit_rate += static_cast<double>(admitted->cached_tokens);
      prompt_tokens_ += next.asked->input_length;
    }
    next.id = admitted->id;
    tokens_left -= admitted->reserved_tokens;
    running_.push_back(std::move(next));
    waiting_.pop_front();
    return true;
  }

  void charge(const kvcache::step_plan& plan) {
    double bytes = costs_.parameters;
    double operations = 0;
    double unused = 0;
    for (const kvcache::batch_row& row : plan.rows) {
      bytes += row.length * costs_.token_bytes;
      operations += row.tokens * (2 * costs_.parameters + (row.length - row.tokens / 2.0) * costs_.pair_operations);
      unused += reserved_length_ != 0 ? reserved_length_ - row.length
                                      : (pool_.block_size - row.length % pool_.block_size) % pool_.block_size;
    }
    const double ms =
        1e3 * std::max(bytes / costs_.bytes_per_second, operations / costs_.operations_per_second) / costs_.gpus;
    const auto live = static_cast<double>(running_.size());
    now_ms_ += ms;
    busy_ms_ += ms;
    result_.concurrency += ms * live;
    result_.wasted_share += ms * unused;
    held_token_ms_ +=
        ms * (reserved_length_ != 0 ? live * reserved_length_
                                    : static_cast<double>(manager_.statistics().used_blocks) * pool_.block_size);
  }

  /// The plan's rows are the first of `running_`.
  void commit() {
    for (std::size_t index = 0; index < manager_.plan().rows.size(); ++index) {
      const kvcache::batch_row& row = manager_.plan().rows[index];
      job& fed = running_[index];
      manager_.commit(fed.id,
                      std::span(fed.tokens).subspan(manager_.length(fed.id), static_cast<std::size_t>(row.tokens)));
      if (std::cmp_less(row.length, fed.known)) continue;
      if (row.length == std::max(1, fed.asked->input_length)) waits_.push_back(now_ms_ - fed.asked->arrival_ms);
      ++result_.tokens_per_second;
      if (++fed.known == fed.tokens.size()) manager_.release(fed.id);
    }
    std::erase_if(running_, [](const job& fed) { return fed.known == fed.tokens.size(); });
  }

  pool_choice pool_;
  cost_model costs_;
  int reserved_length_;
  named_manager manager_;
  std::size_t max_running_;
  std::deque<job> waiting_;
  std::vector<job> running_;

  double now_ms_ = 0;
  double busy_ms_ = 0;
  double prompt_tokens_ = 0;
  double held_token_ms_ = 0;
  std::vector<double> waits_;
  timed_result result_;  // sums, until the end
};

}  // namespace

timed_result run_timed(const trace& requests, const pool_choice& pool, const cost_model& costs, int reserved_length) {
  return simulation(by_arrival(requests), pool, costs, reserved_length).run();
}

}  // namespace replay
