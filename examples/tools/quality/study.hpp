#pragma once

#include <nlohmann/json.hpp>
#include <vector>

#include "llm/tokenizer.hpp"
#include "quality/panel.hpp"

namespace quality {

/// What every mode works with.
struct study {
  llm::llama& model;
  kvcache::cpu_context& cpu;
  const llm::tokenizer& tokenizer;
  std::vector<contender> contenders;
  token_span text;     ///< At least `tokens` long.
  std::size_t tokens;  ///< In a sequence.
  std::size_t samples;
};

/// With a share to read, divergence is over so many of the last tokens. The rest are a prompt, which is read in full.
inline constexpr std::size_t selective_tokens = 256;

/// A line of results for each contender.
using results = std::vector<nlohmann::ordered_json>;

/// Compares predictions with those from a full f32 cache.
[[nodiscard]] results measure_divergence(const study& work);
/// Follows perplexity, memory and time along a text, beside contexts that are read afresh.
[[nodiscard]] results measure_streaming(const study& work);
/// Buries facts in the text, and asks for them at its end.
[[nodiscard]] results measure_retrieval(const study& work);

/// The fields that begin a contender's line.
[[nodiscard]] nlohmann::ordered_json describe(const contender& chosen, std::size_t tokens);
/// Rewrites one line on a terminal, and otherwise prints a line for each tenth.
void show_progress(std::size_t before, std::size_t done, std::size_t all);

[[nodiscard]] inline double mebibytes(std::size_t bytes) { return static_cast<double>(bytes) / (1U << 20U); }

}  // namespace quality
