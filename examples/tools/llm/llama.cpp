#include "llm/llama.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace llm {
namespace {

std::span<float> row_of(std::span<float> values, std::size_t row, std::size_t width) {
  return values.subspan(row * width, width);
}

}  // namespace

llama::llama(const model_files& files, llama_config config, const kvcache::cpu_context& cpu, rounding mode)
    : config_(std::move(config)),
      cpu_(&cpu),
      rounding_(mode),
      tensors_(files),
      embeddings_(tensors_.get_matrix("model.embed_tokens.weight", config_.vocabulary, config_.hidden_size)),
      final_norm_(tensors_.get_vector("model.norm.weight", config_.hidden_size)),
      head_(config_.ties_embeddings ? embeddings_
                                    : tensors_.get_matrix("lm_head.weight", config_.vocabulary, config_.hidden_size)) {
  for (int index = 0; index < config_.attention.layers; ++index) layers_.push_back(load_layer(index));
}

llama::layer llama::load_layer(int index) const {
  const std::string prefix = "model.layers." + std::to_string(index) + ".";
  const auto load = [&](const std::string& name, std::size_t rows, std::size_t columns) {
    const std::string bias = prefix + name + ".bias";
    return linear{tensors_.get_matrix(prefix + name + ".weight", rows, columns),
                  tensors_.contains(bias) ? tensors_.get_vector(bias, rows) : std::vector<float>()};
  };
  const kvcache::model_shape& shape = config_.attention;
  const std::size_t hidden = config_.hidden_size;
  const std::size_t inner = config_.intermediate_size;
  const auto queries = static_cast<std::size_t>(shape.query_heads) * static_cast<std::size_t>(shape.head_size);
  const auto keys = static_cast<std::size_t>(shape.kv_heads) * static_cast<std::size_t>(shape.head_size);
  return {.attention_norm = tensors_.get_vector(prefix + "input_layernorm.weight", hidden),
          .query = load("self_attn.q_proj", queries, hidden),
          .key = load("self_attn.k_proj", keys, hidden),
          .value = load("self_attn.v_proj", keys, hidden),
          .output = load("self_attn.o_proj", hidden, queries),
          .feed_forward_norm = tensors_.get_vector(prefix + "post_attention_layernorm.weight", hidden),
          .gate = load("mlp.gate_proj", inner, hidden),
          .up = load("mlp.up_proj", inner, hidden),
          .down = load("mlp.down_proj", hidden, inner)};
}

void llama::forward(std::span<const kvcache::token_id> tokens, std::span<const std::int32_t> positions,
                    std::span<const std::int32_t> sink_positions, const attention& attend) {
  hidden_.resize(tokens.size() * config_.hidden_size);
  for (std::size_t token = 0; token < tokens.size(); ++token) {
    const auto id = static_cast<std::size_t>(tokens[token]);
    if (id >= config_.vocabulary)
      throw std::runtime_error("the tokenizer made token " + std::to_string(id) + ", which the model does not have");
    embeddings_.read_rows(id, row_of(hidden_, token, config_.hidden_size));
  }

  const bool needs_sink_queries = !std::equal(positions.begin(), positions.end(), sink_positions.begin());
  sink_queries_.clear();
  int index = 0;
  for (const layer& weights : layers_) {
    normalise(hidden_, weights.attention_norm);
    project(weights.query, normalised_, queries_);
    project(weights.key, normalised_, keys_);
    project(weights.value, normalised_, values_);
    if (needs_sink_queries) {
      sink_queries_ = queries_;
      rotate(sink_queries_, sink_positions);
    }
    rotate(queries_, positions);
    rotate(keys_, positions);

    attended_.resize(queries_.size());
    attend(index++,
           {.queries = queries_, .sink_queries = sink_queries_, .keys = keys_, .values = values_, .output = attended_});
    add_to_hidden(weights.output, attended_);
    feed_forward(weights);
  }
}

std::span<const float> llama::logits(std::span<const std::size_t> chosen) {
  projected_.clear();
  for (const std::size_t token : chosen) {
    const auto row = row_of(hidden_, token, config_.hidden_size);
    projected_.insert(projected_.end(), row.begin(), row.end());
  }
  normalise(projected_, final_norm_);
  head_.multiply(*cpu_, normalised_, projected_, rounding_);
  return projected_;
}

void llama::feed_forward(const layer& weights) {
  normalise(hidden_, weights.feed_forward_norm);
  project(weights.gate, normalised_, gates_);
  project(weights.up, normalised_, ups_);
  const std::size_t width = config_.intermediate_size;
  cpu_->parallel_for(static_cast<int>(gates_.size() / width), [&](int token) {
    const std::size_t first = static_cast<std::size_t>(token) * width;
    for (std::size_t i = first; i < first + width; ++i) gates_[i] = gates_[i] / (1 + std::exp(-gates_[i])) * ups_[i];
  });
  add_to_hidden(weights.down, gates_);
}

void llama::project(const linear& projection, std::span<const float> input, std::vector<float>& output) const {
  projection.weights.multiply(*cpu_, input, output, rounding_);
  if (projection.bias.empty()) return;
  for (std::size_t i = 0; i < output.size(); ++i) output[i] += projection.bias[i % projection.bias.size()];
}

void llama::add_to_hidden(const linear& projection, std::span<const float> input) {
  project(projection, input, projected_);
  std::transform(hidden_.begin(), hidden_.end(), projected_.begin(), hidden_.begin(), std::plus<>());
}

void llama::normalise(std::span<const float> input, std::span<const float> gains) {
  normalised_.assign(input.begin(), input.end());
  for (std::size_t token = 0; token < input.size() / gains.size(); ++token) {
    const auto row = row_of(normalised_, token, gains.size());
    double squares = 0;
    for (const double value : row) squares += value * value;
    const auto factor =
        static_cast<float>(1 / std::sqrt(squares / static_cast<double>(row.size()) + config_.norm_epsilon));
    for (std::size_t i = 0; i < row.size(); ++i) row[i] = row[i] * factor * gains[i];
  }
}

void llama::rotate(std::span<float> heads, std::span<const std::int32_t> positions) const {
  for (std::size_t token = 0; token < positions.size(); ++token) {
    config_.rope.apply(row_of(heads, token, heads.size() / positions.size()), config_.attention.head_size,
                       positions[token]);
  }
}

}  // namespace llm
