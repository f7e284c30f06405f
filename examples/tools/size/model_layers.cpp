#include "size/model_layers.hpp"

#include <algorithm>
#include <map>

#include "size/layer_heads.hpp"
#include "size/layer_indexes.hpp"
#include "size/layer_kinds.hpp"
#include "size/layer_states.hpp"

namespace size {
namespace {

using kvcache::layer_spec;

/// An unknown family is taken at its word, unless it has a field that would make the usual ones mislead.
void check_supported(const config_fields& config) {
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
    if (field.value().is_null() || field.key().starts_with("index")) continue;  // see layer_indexes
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

/// The decoder of a model whose every layer also reads an encoder.
void read_decoder(const config_fields& config, model_layers& found) {
  const bool is_t5 = config.is("t5");
  if (config.known() == nullptr && config.find("decoder_layers") == nullptr)
    config.refuse("is_encoder_decoder", "is true, but no decoder_layers describes the decoder");
  const int layers =
      is_t5 ? config.required({"num_decoder_layers", "num_layers"}) : config.required({"decoder_layers"});
  if (layers > 4096) config.refuse(is_t5 ? "num_decoder_layers" : "decoder_layers", "is over the limit of 4096");
  const int heads = config.required({is_t5 ? "num_heads" : "decoder_attention_heads"});
  const int head_size = is_t5 ? config.required({"d_kv"}, config.defaults().head_size)
                              : config.required({"d_model", "hidden_size"}) / heads;
  found.layers.assign(static_cast<std::size_t>(layers), {heads, heads, head_size});
  if (config.flag("is_encoder_decoder", true)) found.cross = found.layers;
  found.encoder_tokens = config.number({"max_source_positions"}).value_or(0);
}

/// Whether each layer reads the keys of an earlier one.
std::vector<bool> sharing_layers(const config_fields& config, int layers, std::vector<std::string>& notes) {
  const int last = config.number({"num_kv_shared_layers"}, 0).value_or(config.is("gemma3n") ? 15 : 0);
  if (last >= layers) config.refuse("num_kv_shared_layers", "must be less than the layers");
  const auto modes = config.list("kv_sharing_modes").value_or(std::vector<std::string>());
  std::vector<bool> shares;
  for (int layer = 0; layer < layers; ++layer) {
    const std::string own = std::to_string(layer);
    shares.push_back(layer + last >= layers || config.entry("kv_source_layers", layer).value_or(own) != own ||
                     (layer < std::ssize(modes) && modes[shares.size()].starts_with("reuse")));
  }
  if (const auto count = std::count(shares.begin(), shares.end(), true); count > 0)
    notes.push_back(std::to_string(count) + " layers read the keys of earlier ones.");
  return shares;
}

void name_the_rest(const config_fields& config, model_layers& found) {
  if (!config.is("inkling") && config.number({"number_of_conv_states"}, 0).value_or(1) > 1)
    found.left_out.emplace_back("the further convolutions of number_of_conv_states, whose shapes are not known");
  const int drafting =
      config.number({"num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers"}, 0).value_or(0);
  if (drafting > 0)
    found.notes.push_back("Multi-token prediction layers (" + std::to_string(drafting) +
                          ") are left out: only drafting runs them.");
}

void read_each_layer(const config_fields& config, model_layers& found) {
  const int layers = layers_of(config);
  if (layers > 4096) config.refuse("num_hidden_layers", "(" + std::to_string(layers) + ") is over the limit of 4096");
  found.is_latent = config.defaults().is_latent || config.find("kv_lora_rank") != nullptr;
  const std::vector<config_fields> each = each_layer_of(config, layers);
  const std::vector<layer_kind> all_kinds = layer_kinds(config, each);
  const std::vector<bool> shares = sharing_layers(config, layers, found.notes);
  const auto cross = config.list("cross_attention_layers");
  if (!cross && config.is("mllama")) config.refuse("cross_attention_layers", "is missing");

  std::map<std::string, int> unknown_states;  // the layers, by cause
  for (std::size_t at = 0; at < each.size(); ++at) {
    const auto layer = static_cast<int>(at);
    const auto [has_keys, has_state, window] = all_kinds[at];
    layer_spec own;
    if (has_keys && !shares[at]) own = layer_heads(each[at], layer, found.is_latent, window != 0);
    const bool is_cross = cross && std::count(cross->begin(), cross->end(), std::to_string(layer)) > 0;
    if (own.kv_heads != 0 && (is_cross || config.flag("add_cross_attention", false))) found.cross.push_back(own);
    if (is_cross) continue;
    if (own.kv_heads != 0 && window != 0) own.keeps = kvcache::keep_window{window};
    if (const std::string cause = has_state ? add_states(each[at], own) : ""; !cause.empty()) ++unknown_states[cause];
    if (own.kv_heads != 0 || own.recurrent.rows != 0 || own.convolution.rows != 0) found.layers.push_back(own);
    for (const layer_spec& index : has_keys ? layer_indexes(each[at], layer) : std::vector<layer_spec>())
      found.layers.push_back(index);
  }
  for (const auto& [cause, count] : unknown_states)
    found.left_out.push_back("the recurrent state of " + std::to_string(count) + " layers, since " + cause);
}

}  // namespace

model_layers read_layers(const config_fields& config) {
  check_supported(config);
  model_layers found;
  const pattern layers_follow = config.defaults().layers_follow;
  if (config.known() == nullptr)
    found.notes.push_back("The model_type \"" + config.model_type() +
                          "\" is not known, so its fields are read in their usual sense.");
  if (layers_follow == pattern::with_encoder || config.flag("is_encoder_decoder", false)) {
    if (config.known() != nullptr && layers_follow != pattern::with_encoder)
      config.refuse("is_encoder_decoder", "is true, but " + config.model_type() + " has no encoder");
    read_decoder(config, found);
  } else if (config.is("rwkv") || config.is("xlstm")) {
    found.left_out.emplace_back("the recurrent state of every layer, whose shape is not known");
  } else {
    read_each_layer(config, found);
  }
  name_the_rest(config, found);
  return found;
}

}  // namespace size
