#include "size/attention_layers.hpp"

#include <algorithm>

#include "size/layer_kinds.hpp"

namespace size {
namespace {

using kvcache::model_shape;

/// The defaults that the config leaves to its class.
family defaults_of(const config_fields& config) {
  family usual = config.known() != nullptr ? *config.known() : family{"", pattern::all_full};
  if (!config.is_nested()) usual.layers = usual.query_heads = usual.hidden_size = 0;
  if (config.is_null("num_key_value_heads")) usual.kv_heads = 0;
  if (config.is_null("head_dim")) usual.head_size = 0;
  return usual;
}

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
    if (field.value().is_null()) continue;
    if (mentions({"swa_", "_per_layer", "per_layer_config", "block_configs", "kv_source", "kv_cache_mode", "loop",
                  "compress_rat", "global_head", "global_key", "cla_share"}))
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
  return config.required({"num_hidden_layers", "n_layer", "n_layers", "num_layers"}, defaults_of(config).layers);
}

int kv_heads_of(const config_fields& config, int query_heads) {
  const bool is_falcon = config.is("falcon");
  if (is_falcon && (config.flag("new_decoder_architecture", false) || config.find("n_head_kv") != nullptr))
    return config.required({"num_kv_heads", "n_head_kv"}, query_heads);
  if (config.flag("multi_query", is_falcon || config.is("gpt_bigcode"))) return 1;
  if (is_falcon || config.is("gpt_bigcode")) return query_heads;
  if (config.is("chatglm"))
    return config.flag("multi_query_attention", false) ? config.required({"multi_query_group_num"}) : query_heads;
  if (const nlohmann::json* type = config.find("attn_config/attn_type");
      type != nullptr && *type != "grouped_query_attention")
    return *type == "multiquery_attention" ? 1 : query_heads;

  int usual = defaults_of(config).kv_heads;
  if (usual == 0 && (config.known() != nullptr || config.is_null("num_key_value_heads")))
    usual = config.is("dbrx") ? 1 : query_heads;
  return config.required({"num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads", "attn_config/kv_n_heads"},
                         usual);
}

int head_size_of(const config_fields& config, int query_heads) {
  const family usual = defaults_of(config);
  const bool is_zamba = config.is("zamba2");  // whose attention reads two hidden states side by side
  if (const auto stated = is_zamba ? config.number({"attention_head_dim"})
                                   : config.number({"head_dim", "attention_head_dim", "kv_channels"}))
    return *stated;
  if (usual.head_size != 0) return usual.head_size;
  const int hidden = config.required({"hidden_size", "n_embd", "d_model", "n_embed"}, usual.hidden_size);
  if (hidden < query_heads || (config.known() == nullptr && hidden % query_heads != 0))
    config.refuse("head_dim", "is missing, and the hidden size is no multiple of the heads");
  return std::min(hidden / query_heads, 1 << 20) * (is_zamba ? 2 : 1);
}

/// Without layers.
model_shape heads_of(const config_fields& config, bool is_latent) {
  const int query_heads = config.required({"num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"},
                                          defaults_of(config).query_heads);
  if (is_latent) {
    const int latent = std::min(config.required({"kv_lora_rank"}), 1 << 20);
    return {0, query_heads, 1, latent + std::min(config.required({"qk_rope_head_dim"}), 1 << 20), latent};
  }
  return {0, query_heads, kv_heads_of(config, query_heads), head_size_of(config, query_heads),
          config.number({"v_head_dim"}).value_or(0)};
}

/// Gemma 4's full layers have heads of their own.
model_shape gemma4_heads(const config_fields& config, model_shape heads, int layer, int window) {
  if (const nlohmann::json* overrides = config.find("per_layer_config")) {
    for (const auto& each : overrides->items()) {
      if (std::strtol(each.key().c_str(), nullptr, 10) != layer || !each.value().is_object()) continue;
      heads.head_size = each.value().value("head_dim", heads.head_size);
      heads.kv_heads = each.value().value("num_key_value_heads", heads.kv_heads);
    }
  } else if (window == 0) {
    heads.head_size = config.required({"global_head_dim"}, 512);
    if (config.flag("attention_k_eq_v", false))
      heads.kv_heads = config.required({"num_global_key_value_heads"}, heads.kv_heads);
  }
  return heads;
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
  if (const auto width = config.number({"index_head_dim", "indexer_head_dim"}))
    notes.push_back("The sparse-attention indexer keeps up to " + std::to_string(*width) +
                    " more values a token and layer, which are left out.");
}

}  // namespace

attention_layers read_layers(const config_fields& config) {
  check_supported(config);
  attention_layers found;
  const family usual = defaults_of(config);
  if (usual.layers_follow == pattern::recurrent)
    return {{}, false, {"This model is recurrent: its state does not grow, and is left out."}};
  if (config.known() == nullptr)
    found.notes.push_back("The model_type \"" + config.model_type() +
                          "\" is not known, so its fields are read in their usual sense.");

  const int layers = layers_of(config);
  if (layers > 4096) config.refuse("num_hidden_layers", "(" + std::to_string(layers) + ") is over the limit of 4096");
  found.is_latent = usual.is_latent || config.find("kv_lora_rank") != nullptr;
  const model_shape usual_heads = heads_of(config, found.is_latent);
  std::vector<int> windows = layer_windows(config, layers);
  leave_out(config, windows, found.notes);

  for (int layer = 0; layer < layers; ++layer) {
    const int window = windows[static_cast<std::size_t>(layer)];
    if (window == no_keys) continue;
    const model_shape heads = config.is("gemma4") ? gemma4_heads(config, usual_heads, layer, window) : usual_heads;
    auto shape = std::find_if(found.shapes.begin(), found.shapes.end(), [&](const model_shape& other) {
      return other.kv_heads == heads.kv_heads && other.head_size == heads.head_size;
    });
    if (shape == found.shapes.end()) shape = found.shapes.insert(shape, heads);
    ++shape->layers;
    shape->windows.push_back(window);
  }
  return found;
}

}  // namespace size
