#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "llm/llama.hpp"
#include "policies/flags.hpp"

namespace quality {

/// The library's formats, one mixture, and the baselines of examples/formats.
[[nodiscard]] std::vector<std::string> storage_names();

/// One sequence in a cache of its own.
struct reader {
  /// Runs the model on the next tokens, and returns their logits, [token][vocabulary].
  std::function<std::span<const float>(std::span<const kvcache::token_id>)> feed;
  /// Every byte of the blocks that the sequence holds.
  std::function<std::size_t()> held_bytes;
};

/// For up to `tokens`, fed at most `chunk` at a time.
[[nodiscard]] reader make_reader(llm::llama& model, kvcache::cpu_context& cpu, const std::string& storage,
                                 const policies::eviction_choice& eviction, std::size_t tokens, std::size_t chunk);

}  // namespace quality
