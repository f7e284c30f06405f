#include "llm/llama_config.hpp"

#include <algorithm>
#include <numbers>

namespace llm {
namespace {

using nlohmann::json;

int count(const json& config, const std::string& key, std::optional<int> fallback = std::nullopt) {
  constexpr int most = 1 << 30;
  const auto value = field<double>(config, key, fallback);
  if (!(value >= 1 && value <= most) || value != static_cast<int>(value)) {
    throw std::runtime_error(key + " (" + config.value(key, json(value)).dump() +
                             ") must be a whole number from 1 to " + std::to_string(most));
  }
  return static_cast<int>(value);
}

std::size_t size(const json& config, const std::string& key, std::optional<int> fallback = std::nullopt) {
  return static_cast<std::size_t>(count(config, key, fallback));
}

kvcache::model_shape read_attention(const json& config) {
  const int heads = count(config, "num_attention_heads");
  kvcache::model_shape shape{.layers = count(config, "num_hidden_layers"),
                             .query_heads = heads,
                             .kv_heads = count(config, "num_key_value_heads", heads),
                             .head_size = count(config, "head_dim", count(config, "hidden_size") / heads)};
  const bool window_is_off = config.contains("sliding_window") && config["sliding_window"].is_null();
  if (config["model_type"] == "mistral" && !window_is_off) shape.windows = {count(config, "sliding_window", 4096)};
  return shape;
}

kvcache::rope read_rope(const json& config, int head_size) {
  const auto scaling = field<json>(config, "rope_parameters", field<json>(config, "rope_scaling", json::object()));
  const auto type = field<std::string>(scaling, "rope_type", field<std::string>(scaling, "type", "default"));
  kvcache::rope plain(head_size, field<double>(scaling, "rope_theta", field<double>(config, "rope_theta", 10'000)));
  if (type == "default") return plain;
  if (type != "linear" && type != "llama3")
    throw std::runtime_error("the RoPE scaling '" + type + "' is not supported, only linear and llama3");

  std::vector<double> frequencies;
  for (const double frequency : plain.frequencies()) {
    double unscaled = 0;  // Llama 3 slows only the pairs that turn few times within its original context.
    if (type == "llama3") {
      const double turns =
          field<double>(scaling, "original_max_position_embeddings") * frequency / (2 * std::numbers::pi);
      const auto low = field<double>(scaling, "low_freq_factor");
      unscaled = std::clamp((turns - low) / (field<double>(scaling, "high_freq_factor") - low), 0.0, 1.0);
    }
    frequencies.push_back(frequency * (unscaled + (1 - unscaled) / field<double>(scaling, "factor")));
  }
  return kvcache::rope(frequencies);
}

std::vector<kvcache::token_id> read_stop_tokens(const json& config) {
  const std::string key = "eos_token_id";
  if (config.contains(key) && config[key].is_number()) return {field<kvcache::token_id>(config, key)};
  return field(config, key, std::optional(std::vector<kvcache::token_id>()));
}

llama_config read_model(const json& config) {
  if (const auto type = field<std::string>(config, "model_type"); type != "llama" && type != "mistral") {
    throw std::runtime_error("the model type '" + type + "' is not supported, only llama and mistral");
  }
  if (const auto activation = field<std::string>(config, "hidden_act", "silu"); activation != "silu") {
    throw std::runtime_error("the activation '" + activation + "' is not supported, only silu");
  }
  if (!config.value("quantization_config", json()).is_null())
    throw std::runtime_error("quantized weights are not supported");

  const kvcache::model_shape attention = read_attention(config);
  return {.attention = attention,
          .rope = read_rope(config, attention.head_size),
          .hidden_size = size(config, "hidden_size"),
          .intermediate_size = size(config, "intermediate_size"),
          .vocabulary = size(config, "vocab_size"),
          .longest_context = size(config, "max_position_embeddings", 2048),
          .norm_epsilon = field<double>(config, "rms_norm_eps", 1e-6),
          .ties_embeddings = field<bool>(config, "tie_word_embeddings", false),
          .stop_tokens = read_stop_tokens(config)};
}

}  // namespace

llama_config read_config(const model_files& files) {
  llama_config config = files.read_json("config.json", read_model);
  if (files.find("generation_config.json")) {
    if (auto stops = files.read_json("generation_config.json", read_stop_tokens); !stops.empty())
      config.stop_tokens = std::move(stops);
  }
  return config;
}

}  // namespace llm
