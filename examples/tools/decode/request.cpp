#include "decode/request.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace decode {
namespace {

kvcache::token_id sample(std::span<const float> logits, double temperature, std::mt19937& random) {
  const auto best = std::max_element(logits.begin(), logits.end());
  if (!std::isfinite(*best))
    throw std::runtime_error(
        "the logits are not finite: the weights are damaged, or keys or values overflow this --storage");
  if (temperature == 0) return static_cast<kvcache::token_id>(best - logits.begin());

  std::vector<double> weights(logits.size());
  std::transform(logits.begin(), logits.end(), weights.begin(),
                 [&](float logit) { return std::exp((logit - *best) / temperature); });
  return std::discrete_distribution<kvcache::token_id>(weights.begin(), weights.end())(random);
}

double disk_bytes() {
  ::rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return 512 * static_cast<double>(usage.ru_inblock);
}

}  // namespace

double request::ttft_ms() const { return std::chrono::duration<double, std::milli>(first_token - arrival).count(); }

double request::tokens_per_second() const {
  if (answer().size() == 1) return 1e3 / ttft_ms();
  return static_cast<double>(answer().size() - 1) / std::chrono::duration<double>(last_token - first_token).count();
}

double request::attention_share() const {
  return std::chrono::duration<double>(attention_time) / (last_token - (answer().size() == 1 ? arrival : first_token));
}

double request::disk_bytes_per_token() const {
  return (disk_bytes_at_last - disk_bytes_at_first) /
         static_cast<double>(std::max<std::size_t>(answer().size(), 2) - 1);
}

void request::extend(std::span<const float> logits, const options& chosen, const llm::llama_config& model) {
  tokens.push_back(sample(logits, chosen.temperature, random));
  last_token = clock::now();
  disk_bytes_at_last = disk_bytes();
  if (answer().size() == 1) {
    first_token = last_token;
    disk_bytes_at_first = disk_bytes_at_last;
  }

  if (!chosen.ignore_eos && std::count(model.stop_tokens.begin(), model.stop_tokens.end(), tokens.back()) > 0) {
    finish_reason = "stop";
  } else if (answer().size() == chosen.max_tokens) {
    finish_reason = "max_tokens";
  } else if (!chosen.eviction.streams() && tokens.size() > model.longest_context) {
    finish_reason = "context_limit";
  }
  if (answer().size() == 1 && !is_done()) attention_time = {};
}

}  // namespace decode
