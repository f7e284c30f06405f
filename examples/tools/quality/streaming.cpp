#include <bit>
#include <chrono>
#include <cmath>
#include <numeric>
#include <set>
#include <stdexcept>
#include <utility>

#include "quality/score.hpp"
#include "quality/study.hpp"

namespace quality {
namespace {

constexpr std::size_t stride = 128;

/// Where the sampled strides end: evenly from the first that has a full context to the last of the text.
std::vector<std::size_t> sample_ends(const study& work, std::size_t context) {
  const std::size_t first = (context + stride - 1) / stride + 1;
  const std::size_t last = (work.tokens - 1) / stride;
  if (last < first) {
    throw std::runtime_error("--tokens (" + std::to_string(work.tokens) + ") must be more than " +
                             std::to_string(first * stride) + " to stream past a budget of " + std::to_string(context));
  }
  const std::size_t count = std::min(work.samples, last - first + 1);
  std::vector<std::size_t> ends(count);
  for (std::size_t index = 0; index < count; ++index)
    ends[count - 1 - index] = (last - (last - first) * index / std::max<std::size_t>(1, count - 1)) * stride;
  return ends;
}

/// Reads the `count` tokens of the text that end at `end`, and returns their mean surprise at the next ones.
double read_and_score(const study& work, panel& one, std::size_t end, std::size_t count) {
  const std::size_t vocabulary = work.model.config().vocabulary;
  std::vector<double> surprises(count);
  for (std::size_t done = 0; done < count; done += one.chunk()) {
    const token_span ids = work.text.subspan(end - count + done, std::min(one.chunk(), count - done) + 1);
    one.read(ids.first(ids.size() - 1));
    const std::span<const float> logits = one.logits();
    work.cpu.parallel_for(static_cast<int>(ids.size() - 1), [&](int number) {
      const auto token = static_cast<std::size_t>(number);
      surprises[done + token] = prediction(logits.subspan(token * vocabulary, vocabulary)).surprise(ids[token + 1]);
    });
  }
  return std::accumulate(surprises.begin(), surprises.end(), 0.0) / static_cast<double>(count);
}

/// The figures of the sampled strides.
class course {
 public:
  /// `read()` gets as far as `end`, which takes `tokens` new ones, and returns the stride's mean surprise.
  void add(std::size_t end, std::size_t tokens, const reader& held, const auto& read) {
    const auto start = std::chrono::steady_clock::now();
    const double surprise = read();
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    surprise_ += surprise;
    peak_mib_ = std::max(peak_mib_, mebibytes(held.held_bytes()));
    samples_.push_back({{"position", end},
                        {"perplexity", std::exp(surprise)},
                        {"mib", mebibytes(held.held_bytes())},
                        {"ms_per_token", time.count() / static_cast<double>(tokens)}});
  }

  [[nodiscard]] nlohmann::ordered_json report(nlohmann::ordered_json line) const {
    line["perplexity"] = std::exp(surprise_ / static_cast<double>(samples_.size()));
    line["mib"] = peak_mib_;
    line["samples"] = samples_;
    return line;
  }

 private:
  results samples_;
  double surprise_ = 0;
  double peak_mib_ = 0;
};

nlohmann::ordered_json stream(const study& work, const contender& chosen, const std::vector<std::size_t>& ends) {
  panel one(work.model, work.cpu, {&chosen, 1}, work.tokens);
  course figures;
  std::size_t done = 0;
  for (const std::size_t end : ends) {
    figures.add(end, end - done, one[0], [&] {
      one.read_all(work.text.subspan(done, end - stride - done));
      return read_and_score(work, one, end, stride);
    });
    show_progress(std::exchange(done, end), end, ends.back());
  }
  return figures.report(describe(chosen, work.tokens));
}

/// Each stride ends a new sequence of `context` tokens.
nlohmann::ordered_json read_afresh(const study& work, const std::string& storage, int budget,
                                   const std::vector<std::size_t>& ends) {
  const contender full{.storage = storage};
  const auto context = static_cast<std::size_t>(budget);
  const std::size_t step = std::min(stride, std::max<std::size_t>(1, std::bit_floor(context / 8)));
  course figures;
  for (const std::size_t end : ends) {
    panel one(work.model, work.cpu, {&full, 1}, context);
    figures.add(end, stride, one[0], [&] {
      double surprise = 0;
      for (std::size_t last = end - stride + step; last <= end; last += step) {
        if (last != end) one[0].digress();
        one.read_all(work.text.subspan(last - context, context - step));
        surprise += read_and_score(work, one, last, step);
        if (last != end) one[0].resume();
      }
      return surprise * static_cast<double>(step) / stride;
    });
  }
  return figures.report({{"storage", storage}, {"eviction", "fresh"}, {"budget", budget}, {"tokens", work.tokens}});
}

}  // namespace

results measure_streaming(const study& work) {
  std::set<std::pair<int, std::string>> fresh;
  for (const contender& chosen : work.contenders) {
    if (chosen.eviction.streams()) fresh.emplace(chosen.eviction.budget, chosen.storage);
  }
  if (fresh.empty()) throw std::runtime_error("--mode streaming needs a lossy --eviction, such as sink-window");
  const std::vector<std::size_t> ends = sample_ends(work, static_cast<std::size_t>(fresh.rbegin()->first));
  const panel refuses_bad_budgets_early(work.model, work.cpu, work.contenders, 1);

  results lines;
  for (const contender& chosen : work.contenders) lines.push_back(stream(work, chosen, ends));
  for (const auto& [budget, storage] : fresh) lines.push_back(read_afresh(work, storage, budget, ends));
  return lines;
}

}  // namespace quality
