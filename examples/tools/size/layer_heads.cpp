#include "size/layer_heads.hpp"

#include <algorithm>

namespace size {
namespace {

/// DeciLM and the models searched from it state each layer's own.
int searched_kv_heads(const config_fields& config, int layer, int query_heads) {
  if (config.is("deci")) return config.required({("num_key_value_heads_per_layer/" + std::to_string(layer)).c_str()});
  const int group = config.required({"n_heads_in_group"});
  if (query_heads % group != 0)
    config.refuse("n_heads_in_group", "(" + std::to_string(group) + ") must divide num_attention_heads");
  return query_heads / group;
}

int kv_heads_of(const config_fields& config, int layer, int query_heads) {
  if (config.is("deci") || config.is("nemotron-nas")) return searched_kv_heads(config, layer, query_heads);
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

  int usual = config.defaults().kv_heads;
  if (usual == 0 && (config.known() != nullptr || config.is_null("num_key_value_heads")))
    usual = config.is("dbrx") ? 1 : query_heads;
  return config.required({"num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads", "attn_config/kv_n_heads"},
                         usual);
}

int head_size_of(const config_fields& config, int query_heads) {
  const family usual = config.defaults();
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

bool is_rotated(const config_fields& config, int layer) {
  if (!config.is("mistral_large4")) return true;
  const auto listed = config.entry("no_rope_layers", layer);
  return listed ? *listed != "0" : (layer + 1) % config.required({"no_rope_layer_interval"}, 4) != 0;
}

}  // namespace

kvcache::layer_spec layer_heads(const config_fields& config, int layer, bool is_latent, bool has_window) {
  const int query_heads = config.required({"num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"},
                                          config.defaults().query_heads);
  if (config.is("deepseek_v4")) {  // one vector is both key and value
    const int width = head_size_of(config, query_heads);
    return {query_heads, 1, width, width};
  }
  if (is_latent) {
    const int latent = std::min(config.required({"kv_lora_rank"}), 1 << 20);
    const auto rotary = config.number({"qk_rope_head_dim"}, 0);
    if (!rotary) config.refuse("qk_rope_head_dim", "is missing");
    return {query_heads, 1, latent + (is_rotated(config, layer) ? std::min(*rotary, 1 << 20) : 0), latent};
  }
  kvcache::layer_spec heads{query_heads, kv_heads_of(config, layer, query_heads), head_size_of(config, query_heads),
                            config.number({"v_head_dim"}).value_or(config.is("mimo_v2_flash") ? 128 : 0)};

  if (config.is("gemma4") && !has_window && config.find("per_layer_config") == nullptr) {
    heads.head_size = config.required({"global_head_dim"}, 512);
    if (config.flag("attention_k_eq_v", false))
      heads.kv_heads = config.required({"num_global_key_value_heads"}, heads.kv_heads);
  }
  if (config.is("mimo_v2_flash") && has_window) {
    heads.query_heads = config.required({"swa_num_attention_heads"}, heads.query_heads);
    heads.kv_heads = config.required({"swa_num_key_value_heads"}, 2 * std::min(heads.kv_heads, 1 << 20));
    heads.head_size = config.required({"swa_head_dim"}, heads.head_size);
    heads.value_size = config.required({"swa_v_head_dim"}, heads.value_size);
  }
  if (config.is("inkling") && has_window) {
    heads.query_heads = config.required({"swa_num_attention_heads"}, 64);
    heads.kv_heads = config.required({"swa_num_key_value_heads"}, 16);
    heads.head_size = config.required({"swa_head_dim"}, 128);
  }
  return heads;
}

}  // namespace size
