#include "decode/report.hpp"

#include <cmath>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>
#include <vector>

namespace decode {
namespace {

double seconds_between(request::clock::time_point start, request::clock::time_point end) {
  return std::chrono::duration<double>(end - start).count();
}

/// From its arrival, so waiting for other prompts counts.
double ttft_ms(const request& done) { return 1e3 * seconds_between(done.arrival, done.first_token); }

/// After the first token; or, for an answer of one token, that token's own rate.
double tokens_per_second(const request& done) {
  if (done.answer().size() == 1) return 1e3 / ttft_ms(done);
  return static_cast<double>(done.answer().size() - 1) / seconds_between(done.first_token, done.last_token);
}

double to_hundredths(double value) { return std::round(value * 100) / 100; }

void print_figures(const request& done) {
  std::cout << std::fixed << std::setprecision(0) << "\n[first token " << ttft_ms(done) << " ms | "
            << done.answer().size() << " tokens at " << std::setprecision(1) << tokens_per_second(done) << "/s | "
            << done.cache_read_tokens.value_or(0) << " of " << done.prompt_size << " prompt tokens from the cache";
  if (done.preemptions > 0) std::cout << " | preempted " << done.preemptions << "x";
  std::cout << "]\n\n";
}

}  // namespace

void report::update() {
  for (; current_ < requests_.size(); ++current_, printed_tokens_ = 0) {
    const request& current = requests_[current_];
    if (!options_->json) stream(current);
    if (!current.is_done()) break;
    if (options_->json) {
      print_json(current);
    } else {
      print_figures(current);
    }
    if (current.finish_reason == "pool_full")
      std::cerr << "warning: answer " << current_ + 1 << " filled the whole pool and was cut short: raise --pool-mib\n";
    if (current.finish_reason == "context_limit")
      std::cerr << "warning: answer " << current_ + 1 << " was cut short at the model's longest context\n";
  }
  std::cout.flush();
}

void report::finish(const kvcache::cache_statistics& statistics) const {
  if (options_->json) return;
  std::cout << "Cache: " << options_->storage << ", " << options_->eviction.name << "; " << statistics.cached_tokens
            << " of " << statistics.prompt_tokens << " prompt tokens reused; " << statistics.idle_blocks << " of "
            << statistics.blocks << " blocks hold prefixes.\n";
}

std::string report::text_of(std::span<const kvcache::token_id> tokens) const {
  std::string text;
  for (const kvcache::token_id token : tokens) text += tokenizer_->decode(token);
  return text;
}

void report::stream(const request& current) {
  if (printed_tokens_ == 0 && !current.answer().empty()) std::cout << "> " << options_->prompts[current_] << '\n';
  std::cout << text_of(current.answer().subspan(printed_tokens_));
  printed_tokens_ = current.answer().size();
}

void report::print_json(const request& done) const {
  const nlohmann::ordered_json line{{"prompt_ids", std::vector(done.prompt().begin(), done.prompt().end())},
                                    {"output_ids", std::vector(done.answer().begin(), done.answer().end())},
                                    {"text", text_of(done.answer())},
                                    {"cache_read_tokens", done.cache_read_tokens.value_or(0)},
                                    {"ttft_ms", to_hundredths(ttft_ms(done))},
                                    {"tokens_per_s", to_hundredths(tokens_per_second(done))},
                                    {"preemptions", done.preemptions},
                                    {"finish_reason", done.finish_reason}};
  // An answer can be cut in the middle of a character.
  std::cout << line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) << '\n';
}

}  // namespace decode
