#pragma once

#include <memory>
#include <span>
#include <vector>

#include "quality/reader.hpp"

namespace quality {

/// Readers of one text, each with its own cache, that go through the model as one batch.
class panel {
 public:
  panel(llm::llama& model, kvcache::cpu_context& cpu, std::span<const contender> contenders, std::size_t tokens);

  [[nodiscard]] std::size_t size() const { return readers_.size(); }
  [[nodiscard]] reader& operator[](std::size_t index) const { return *readers_[index]; }
  /// The most that one call of `read` takes. It divides 128.
  [[nodiscard]] std::size_t chunk() const { return chunk_; }

  void read(token_span ids);
  /// In chunks.
  void read_all(token_span ids);
  /// Begins the text with `ids`, of which every token reads all its context. They have no logits. The model runs only
  /// once for readers that differ in no more than their share.
  void read_prompt(token_span ids);
  /// [reader][token][vocabulary], for the tokens of the latest `read`.
  [[nodiscard]] std::span<const float> logits();

 private:
  /// Each reader takes the keys and values of its leader, which is itself or an earlier one.
  void read(token_span ids, std::span<const std::size_t> leaders);

  llm::llama& model_;
  std::vector<std::unique_ptr<reader>> readers_;
  std::vector<std::size_t> selves_;  // 0, 1, 2, ...
  std::vector<std::size_t> prompt_leaders_;
  std::size_t chunk_ = 128;
  std::size_t prompt_chunk_ = 0;
  std::vector<kvcache::token_id> batch_;
};

}  // namespace quality
