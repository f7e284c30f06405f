#include "size/attention_layers.hpp"

#include <algorithm>

#include "size/layer_heads.hpp"
#include "size/layer_kinds.hpp"

namespace size {
namespace {

using kvcache::model_shape;

/// An unknown family is taken at its word, unless it has a field that would make the usual ones mislead.
void check_supported(const config_fields& config) {
  if (config.flag("is_encoder_decoder", false))
    config.refuse("is_encoder_decoder", "is true, but only decoders are sized");
  if (config.known() != nullptr) {
    if (config.known()->layers_follow == pattern::unsupported)
      config.refuse("model_type", config.model_type() + " keeps its keys in a way that is not supported");
    return;
  }
  const bool is_listed = config.find("layer_types") != nullptr;
  for (const auto& field : config.all().items()) {
    const auto mentions = [&](config_fields::names parts) {
      return std::any_of(parts.begin(), parts.end(),
                         [&](const char* part) { return field.key().find(part) != std::string::npos; });
    };
    if (field.value().is_null() || field.key().starts_with("index")) continue;  // an indexer is not counted
    if (mentions({"swa_", "_per_layer", "block_configs", "kv_source", "kv_cache_mode", "loop", "compress_rat",
                  "global_head", "global_key", "cla_share"}))
      config.refuse(field.key(),
                    "may change the size, and the model_type \"" + config.model_type() + "\" is not known");
    if (!is_listed &&
        mentions({"mamba", "ssm", "linear_", "hybrid", "attn_layer", "attention_interval", "attention_chunk"}))
      config.refuse("layer_types",
                    "is missing, and " + field.key() + " suggests that not all layers have full attention");
  }
}

int layers_of(const config_fields& config) {
  if (config.is("longcat_flash"))
    return 2 * std::min(config.required({"num_layers"}), 4096);  // each has two attentions
  if (const auto listed = config.list("layers_block_type");
      listed && config.find("num_hidden_layers") == nullptr && !listed->empty())
    return static_cast<int>(listed->size());
  return config.required({"num_hidden_layers", "n_layer", "n_layers", "num_layers"}, config.defaults().layers);
}

/// The config as each layer sees it. Most see the model's own.
std::vector<config_fields> each_layer_of(const config_fields& config, int layers) {
  std::vector<config_fields> each(static_cast<std::size_t>(layers), config);
  if (config.is("nemotron-nas")) {
    if (const nlohmann::json* blocks = config.find("block_configs"); blocks == nullptr || blocks->size() != each.size())
      config.refuse("block_configs", "must have an entry for each of the " + std::to_string(layers) + " layers");
    for (std::size_t layer = 0; layer < each.size(); ++layer)
      each[layer] = config.overridden_by("block_configs/" + std::to_string(layer) + "/attention");
  } else if (const nlohmann::json* overrides = config.find("per_layer_config")) {
    for (const auto& entry : overrides->items()) {
      const std::string& key = entry.key();
      const bool is_number = !key.empty() && key.size() < 9 && key.find_first_not_of("0123456789") == std::string::npos;
      if (!is_number || std::stoul(key) >= each.size())
        config.refuse("per_layer_config", "has the key \"" + key.substr(0, 40) + "\", which is no layer's number");
      each[std::stoul(key)] = config.overridden_by("per_layer_config/" + key);
    }
  }
  return each;
}

/// Takes out the layers that read an image, or the keys of other layers, and says what is not counted.
void leave_out(const config_fields& config, std::vector<int>& windows, std::vector<std::string>& notes) {
  if (const auto count = std::count(windows.begin(), windows.end(), no_keys); count > 0 || config.is("falcon_h1"))
    notes.push_back(std::to_string(count) + " layers keep no keys. Recurrent state, which does not grow, is left out.");
  const auto cross = config.list("cross_attention_layers");
  if (!cross && config.is("mllama")) config.refuse("cross_attention_layers", "is missing");
  if (cross)
    notes.emplace_back("The keys of cross-attention, which grow with images and not with tokens, are left out.");
  const int shared = config.number({"num_kv_shared_layers"}, 0).value_or(config.is("gemma3n") ? 15 : 0);
  if (shared >= std::ssize(windows)) config.refuse("num_kv_shared_layers", "must be less than the layers");
  if (shared > 0) notes.push_back("The last " + std::to_string(shared) + " layers read the keys of earlier ones.");
  for (std::size_t layer = 0; layer < windows.size(); ++layer) {
    const bool is_cross = cross && std::count(cross->begin(), cross->end(), std::to_string(layer)) > 0;
    if (is_cross || layer + static_cast<std::size_t>(shared) >= windows.size()) windows[layer] = no_keys;
  }
  const auto modes = config.list("kv_sharing_modes").value_or(std::vector<std::string>());
  for (std::size_t layer = 0; layer < std::min(modes.size(), windows.size()); ++layer) {
    if (modes[layer] == "reuse") windows[layer] = no_keys;
  }
  if (const auto width = config.number({"index_head_dim", "indexer_head_dim"}))
    notes.push_back("The sparse-attention indexer keeps up to " + std::to_string(*width) +
                    " more values a token and layer, which are left out.");
}

}  // namespace

attention_layers read_layers(const config_fields& config) {
  check_supported(config);
  attention_layers found;
  const family usual = config.defaults();
  if (usual.layers_follow == pattern::recurrent)
    return {{}, false, {"This model is recurrent: its state does not grow, and is left out."}};
  if (config.known() == nullptr)
    found.notes.push_back("The model_type \"" + config.model_type() +
                          "\" is not known, so its fields are read in their usual sense.");

  const int layers = layers_of(config);
  if (layers > 4096) config.refuse("num_hidden_layers", "(" + std::to_string(layers) + ") is over the limit of 4096");
  found.is_latent = usual.is_latent || config.find("kv_lora_rank") != nullptr;
  const std::vector<config_fields> each = each_layer_of(config, layers);
  std::vector<int> windows = layer_windows(config, each);
  leave_out(config, windows, found.notes);

  for (int layer = 0; layer < layers; ++layer) {
    const int window = windows[static_cast<std::size_t>(layer)];
    if (window == no_keys) continue;
    const model_shape heads = layer_heads(each[static_cast<std::size_t>(layer)], layer, found.is_latent, window != 0);
    auto shape = std::find_if(found.shapes.begin(), found.shapes.end(), [&](const model_shape& other) {
      return other.kv_heads == heads.kv_heads && other.head_size == heads.head_size &&
             other.value_size == heads.value_size;
    });
    if (shape == found.shapes.end()) shape = found.shapes.insert(shape, heads);
    ++shape->layers;
    shape->windows.push_back(window);
  }
  return found;
}

}  // namespace size
