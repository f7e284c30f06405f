#pragma once

#include <kvcache/core/step_plan.hpp>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "llm/llama.hpp"
#include "policies/flags.hpp"

namespace quality {

using token_span = std::span<const kvcache::token_id>;

/// The library's formats, one mixture, and the baselines of examples/formats.
[[nodiscard]] std::vector<std::string> storage_names();

/// The policies of one cache.
struct contender {
  std::string storage;
  policies::eviction_choice eviction{};

  /// Masks act on tokens, so any chunk reads as decoding would. But a budget drops blocks only between steps,
  /// and watches only the last 16 tokens of one.
  [[nodiscard]] std::size_t chunk() const { return eviction.is_budget() ? 16 : 128; }
};

/// One sequence in a cache of its own.
class reader {
 public:
  virtual ~reader() = default;

  virtual const kvcache::step_plan& prepare(std::size_t tokens) = 0;
  virtual void attend(int layer, const llm::attention_tensors& tensors) = 0;
  virtual void commit(token_span ids) = 0;

  /// What is read between these two is forgotten.
  virtual void digress() = 0;
  virtual void resume() = 0;

  /// Every byte of the blocks that it holds.
  [[nodiscard]] virtual std::size_t held_bytes() const = 0;
  /// The most that its queries have needed: under a mask, room for one new token, and under a budget, for a chunk.
  [[nodiscard]] virtual std::size_t peak_bytes() const = 0;
};

/// For a sequence of up to `tokens`.
[[nodiscard]] std::unique_ptr<reader> make_reader(const llm::llama_config& model, kvcache::cpu_context& cpu,
                                                  const contender& chosen, std::size_t tokens);

}  // namespace quality
