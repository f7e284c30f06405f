#pragma once

#include <chrono>
#include <cstddef>
#include <kvcache/core/ids.hpp>
#include <optional>
#include <random>
#include <span>
#include <string_view>
#include <vector>

#include "decode/draft_tree.hpp"
#include "decode/options.hpp"
#include "llm/llama_config.hpp"

namespace decode {

/// One prompt on its way to an answer.
struct request {
  using clock = std::chrono::steady_clock;

  std::vector<kvcache::token_id> tokens;  ///< The prompt, and then the answer so far.
  std::size_t prompt_size = 0;
  std::mt19937 random;  ///< Its own, so that batching does not change what it samples.

  kvcache::sequence_id sequence{};             ///< Its latest, once it has been admitted.
  std::optional<std::size_t> cached_tokens{};  ///< Before its first step.
  int preemptions = 0;
  std::string_view finish_reason{};  ///< Empty until it is done.

  std::size_t loaded_tokens = 0;  ///< From the tiers.

  draft_tree drafts{};  ///< Those of the step that is running.
  std::size_t drafted_tokens = 0;
  std::size_t accepted_tokens = 0;

  clock::time_point arrival{};
  clock::time_point first_token{};
  clock::time_point last_token{};
  clock::duration attention_time{};  ///< In `write` and `attend`, over the steps that `tokens_per_second` counts.
  /// The bytes that the whole process had read from disk by those two tokens.
  double disk_bytes_at_first = 0;
  double disk_bytes_at_last = 0;

  [[nodiscard]] std::span<const kvcache::token_id> prompt() const { return std::span(tokens).first(prompt_size); }
  [[nodiscard]] std::span<const kvcache::token_id> answer() const { return std::span(tokens).subspan(prompt_size); }
  [[nodiscard]] bool is_done() const { return !finish_reason.empty(); }

  /// From its arrival, so waiting for other prompts counts.
  [[nodiscard]] double ttft_ms() const;
  /// After the first token; or, for an answer of one token, that token's own rate.
  [[nodiscard]] double tokens_per_second() const;
  /// Of the time of those same tokens.
  [[nodiscard]] double attention_share() const;
  /// After the first token.
  [[nodiscard]] double disk_bytes_per_token() const;

  /// Samples the next token, and decides whether it is the last.
  void extend(std::span<const float> logits, const options& chosen, const llm::llama_config& model);
};

}  // namespace decode
