#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "llm/llama_config.hpp"
#include "llm/safetensors.hpp"

namespace llm {

/// One layer's tensors, each [token][head][channel], with queries and keys already rotated.
struct attention_tensors {
  std::span<const float> queries;
  std::span<const float> sink_queries;  ///< Empty while they would equal the queries.
  std::span<const float> keys;
  std::span<const float> values;
  std::span<float> output;
};

/// A Llama decoder in float32, all but its attention, which the caller supplies.
class llama {
 public:
  using attention = std::function<void(int layer, const attention_tensors&)>;

  llama(const model_files& files, llama_config config, const kvcache::cpu_context& cpu, rounding mode);

  [[nodiscard]] const llama_config& config() const { return config_; }

  /// Runs a batch of tokens, which may belong to any sequences.
  void forward(std::span<const kvcache::token_id> tokens, std::span<const std::int32_t> positions,
               std::span<const std::int32_t> sink_positions, const attention& attend);

  /// [chosen token][vocabulary], for tokens of the latest batch.
  [[nodiscard]] std::span<const float> logits(std::span<const std::size_t> chosen);

 private:
  struct linear {
    matrix weights;
    std::vector<float> bias;  // may be empty
  };

  struct layer {
    std::vector<float> attention_norm;
    linear query, key, value, output;
    std::vector<float> feed_forward_norm;
    linear gate, up, down;
  };

  [[nodiscard]] layer load_layer(int index) const;
  void project(const linear& projection, std::span<const float> input, std::vector<float>& output) const;
  void add_to_hidden(const linear& projection, std::span<const float> input);
  void normalise(std::span<const float> input, std::span<const float> gains);
  void rotate(std::span<float> heads, std::span<const std::int32_t> positions) const;
  void feed_forward(const layer& weights);

  llama_config config_;
  const kvcache::cpu_context* cpu_;
  rounding rounding_;
  safetensors tensors_;
  matrix embeddings_;
  std::vector<layer> layers_;
  std::vector<float> final_norm_;
  matrix head_;

  // Activations, each [token][channel].
  std::vector<float> hidden_, normalised_, queries_, sink_queries_, keys_, values_, attended_, gates_, ups_, projected_;
};

}  // namespace llm
