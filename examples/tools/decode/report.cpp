#include "decode/report.hpp"

#include <cmath>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>
#include <vector>

namespace decode {
namespace {

double to_hundredths(double value) { return std::round(value * 100) / 100; }

void print_figures(const request& done) {
  std::cout << std::fixed << std::setprecision(0) << "\n[first token " << done.ttft_ms() << " ms | "
            << done.answer().size() << " tokens at " << std::setprecision(1) << done.tokens_per_second() << "/s | "
            << done.cached_tokens.value_or(0) << " of " << done.prompt_size << " prompt tokens from the cache";
  if (done.loaded_tokens > 0) std::cout << ", " << done.loaded_tokens << " by way of a tier";
  if (done.drafted_tokens > 0)
    std::cout << " | " << done.accepted_tokens << " of " << done.drafted_tokens << " drafts accepted";
  if (const double mib = done.disk_bytes_per_token() / (1 << 20); mib >= 0.05)
    std::cout << " | " << mib << " MiB a token from disk";
  if (done.preemptions > 0) std::cout << " | preempted " << done.preemptions << "x";
  std::cout << "]\n\n";
}

}  // namespace

void report::update() {
  if (!options_->sweep.empty()) return;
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

void report::finish(const kvcache::cache_statistics& statistics,
                    std::span<const kvcache::tier_statistics> tiers) const {
  for (const kvcache::tier_statistics& tier : tiers) {
    if (tier.errors > 0)
      std::cerr << "warning: the " << tier.name << " tier had " << tier.errors
                << " errors. The last: " << tier.last_error << '\n';
  }
  if (!options_->sweep.empty()) return print_swept(requests_.front());
  if (options_->json) return;
  std::cout << "Cache: " << options_->storage << ", " << options_->eviction.name << "; " << statistics.cached_tokens
            << " of " << statistics.prompt_tokens << " prompt tokens reused; " << statistics.idle_blocks << " of "
            << statistics.blocks << " blocks hold prefixes.\n";
  if (options_->slow_mib > 0) std::cout << statistics.moved_blocks << " blocks moved between fast and slow memory.\n";
  for (const kvcache::tier_statistics& tier : tiers)
    std::cout << "The " << tier.name << " tier: " << tier.loaded_blocks << " blocks loaded, " << tier.stored_blocks
              << " stored.\n";
}

void report::print_swept(const request& done) const {
  if (options_->json) {
    std::cout << nlohmann::ordered_json{{"storage", options_->storage},
                                        {"context", done.prompt_size},
                                        {"ttft_ms", to_hundredths(done.ttft_ms())},
                                        {"tokens_per_s", to_hundredths(done.tokens_per_second())},
                                        {"attention_share", std::round(done.attention_share() * 1e4) / 1e4}}
              << '\n';
  } else {
    std::cout << std::setw(8) << done.prompt_size << std::setw(10) << options_->storage << std::fixed
              << std::setprecision(0) << std::setw(17) << done.ttft_ms() << std::setprecision(2) << std::setw(10)
              << done.tokens_per_second() << std::setprecision(0) << std::setw(20) << 100 * done.attention_share()
              << "%\n";
  }
  std::cout.flush();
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
                                    {"cached_tokens", done.cached_tokens.value_or(0)},
                                    {"cache_read_tokens", done.cached_tokens.value_or(0)},  // its older name
                                    {"loaded_tokens", done.loaded_tokens},
                                    {"ttft_ms", to_hundredths(done.ttft_ms())},
                                    {"tokens_per_s", to_hundredths(done.tokens_per_second())},
                                    {"disk_bytes_per_token", std::llround(done.disk_bytes_per_token())},
                                    {"drafted_tokens", done.drafted_tokens},
                                    {"accepted_tokens", done.accepted_tokens},
                                    {"preemptions", done.preemptions},
                                    {"finish_reason", done.finish_reason}};
  // An answer can be cut in the middle of a character.
  std::cout << line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) << '\n';
}

}  // namespace decode
