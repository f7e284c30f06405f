#pragma once

#include <kvcache/any_cache.hpp>
#include <memory>
#include <optional>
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
  std::optional<double> read_share{};  ///< If it is given, even as 1, only the end of a text is scored.

  /// Masks act on tokens, so any chunk reads as decoding would. But a budget drops blocks only between steps,
  /// and watches only the last 16 tokens of one.
  [[nodiscard]] std::size_t chunk() const { return eviction.is_budget() ? 16 : 128; }
};

/// One sequence in a cache of its own.
class reader {
 public:
  /// For a sequence of up to `tokens`.
  reader(const llm::llama_config& model, kvcache::cpu_context& cpu, const contender& chosen, std::size_t tokens);

  /// The sequence's first `tokens` read all of their context, whatever the share.
  void read_in_full(std::size_t tokens) { cache_->extend_prompt(current_, tokens); }

  const kvcache::step_plan& prepare(std::size_t tokens);
  void attend(int layer, const llm::attention_tensors& tensors);
  /// For tokens whose attention another reader computes.
  void write(int layer, const llm::attention_tensors& tensors);
  void commit(token_span ids);

  /// What is read between these two is forgotten.
  void digress();
  void resume();

  /// Every byte of the blocks that it holds.
  [[nodiscard]] std::size_t held_bytes() const { return cache_->statistics().used_blocks * cache_->block_bytes(); }
  /// The most that its queries have needed: under a mask, room for one new token, and under a budget, for a chunk.
  [[nodiscard]] std::size_t peak_bytes() const { return peak_bytes_; }
  /// The bytes that its next query reads: its share of those held, and every summary.
  [[nodiscard]] std::size_t read_bytes() const;

 private:
  void note_peak();

  kvcache::cpu_context& cpu_;
  const kvcache::model_shape& shape_;
  kvcache::selective_reading reading_;
  bool is_budget_;
  std::unique_ptr<kvcache::any_cache> cache_;
  kvcache::sequence_id current_;
  std::optional<kvcache::sequence_id> parent_;
  kvcache::batch_view batch_;
  std::size_t peak_bytes_ = 0;
};

}  // namespace quality
