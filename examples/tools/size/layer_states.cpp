#include "size/layer_states.hpp"

#include <algorithm>

namespace size {
namespace {

/// Mamba and the delta rules have the same shapes. Each of `heads` × `head_size` channels has a state of `state_size`,
/// and the convolution covers those channels and two vectors of `state_size` for each group, or key head.
struct mixer {
  std::string_view model_type{};
  int state_size = 0;
  int groups = -1;
  int heads = 0;  ///< 0 if the channels are a multiple of the hidden size.
  int head_size = 0;
  int kernel = 4;
};

int hidden_size_of(const config_fields& config) {
  return config.required({"hidden_size", "d_model"}, config.defaults().hidden_size);
}

int query_heads_of(const config_fields& config) {
  return config.required({"num_attention_heads"}, config.defaults().query_heads);
}

/// The defaults of the family's class in Transformers.
mixer usual_mixer(const config_fields& config) {
  static constexpr mixer known[] = {
      {"bamba", 256, 1},
      {"falcon_h1", 256, 1},
      {"falcon_mamba", 16, 0},
      {"glm5_next", 128, 64, 64, 128},
      {"granitemoehybrid", 256, 1},
      {"jamba", 16, 0},
      {"kimi_linear", 128, 32, 32, 128},
      {"mamba", 16, 0},
      {"mamba2", 128, 8, 128, 64},
      {"nemotron_h", 128, 8, 128, 64},
      {"qwen3_5", 128, 16, 32, 128},
      {"qwen3_5_moe", 128, 16, 32, 128},
      {"qwen3_next", 128, 16, 32, 128},
      {"qwen4", 128, 16, 32, 128},
      {"zamba2", 64, 1},
  };
  if (config.is("olmo_hybrid")) {
    const int key_heads = config.required({"linear_num_key_heads"}, query_heads_of(config));
    const int key_size =
        config.number({"linear_key_head_dim"}).value_or(static_cast<int>(0.75 * hidden_size_of(config) / key_heads));
    return {{}, key_size, key_heads, query_heads_of(config), 2 * std::min(key_size, 1 << 24)};
  }
  const auto* found =
      std::find_if(std::begin(known), std::end(known), [&](const mixer& each) { return config.is(each.model_type); });
  return found != std::end(known) ? *found : mixer{.kernel = 0};
}

/// 0 if they are not stated.
std::int64_t channels_of(const config_fields& config, const mixer& usual) {
  const bool is_mamba2 = config.is("mamba2");
  const std::int64_t heads = config
                                 .number({"linear_num_value_heads", "linear_attn_config/num_heads", "linear_num_heads",
                                          is_mamba2 ? "num_heads" : "mamba_num_heads"})
                                 .value_or(usual.heads);
  const int head_size = config
                            .number({"linear_value_head_dim", "linear_attn_config/head_dim", "linear_head_dim",
                                     is_mamba2 ? "head_dim" : "mamba_head_dim"})
                            .value_or(usual.head_size);
  if (heads != 0 && head_size != 0) return heads * head_size;
  const bool is_mamba = config.is("mamba") || config.is("falcon_mamba");
  if (const auto stated = config.number({is_mamba ? "intermediate_size" : "mamba_d_ssm"})) return *stated;
  if (config.is("falcon_h1") && !config.is_null("mamba_d_ssm")) return 1024;
  const std::int64_t expansion = config.number({"mamba_expand", "expand"}).value_or(usual.state_size != 0 ? 2 : 0);
  return expansion != 0 ? expansion * hidden_size_of(config) : 0;
}

std::string add_mixer(const config_fields& config, kvcache::layer_spec& layer) {
  const mixer usual = usual_mixer(config);
  const std::int64_t state_size = config
                                      .number({"linear_key_head_dim", "linear_attn_config/head_dim", "linear_head_dim",
                                               "mamba_d_state", "ssm_state_size", "state_size"})
                                      .value_or(usual.state_size);
  const int groups = config
                         .number({"linear_num_key_heads", "linear_attn_config/num_heads", "linear_num_heads",
                                  "mamba_n_groups", "mamba_ngroups", "n_groups"})
                         .value_or(usual.groups);
  const std::int64_t kernel = config
                                  .number({"linear_attn_config/short_conv_kernel_size", "linear_conv_kernel_dim",
                                           "mamba_d_conv", "conv_kernel"})
                                  .value_or(usual.kernel);
  if (state_size == 0) return "no field such as linear_key_head_dim or mamba_d_state gives its size";
  if (groups < 0) return "no field such as linear_num_key_heads or mamba_n_groups gives its groups";
  if (kernel == 0) return "no field such as linear_conv_kernel_dim or mamba_d_conv gives its convolution";
  const std::int64_t channels = channels_of(config, usual);
  if (channels == 0) return "no field such as linear_num_value_heads or mamba_expand gives its channels";
  layer.recurrent = state_of(channels, 4 * state_size);
  layer.convolution = state_of(channels + 2 * state_size * groups, 2 * kernel);
  return {};
}

}  // namespace

kvcache::state_shape state_of(std::int64_t rows, std::int64_t row_bytes) {
  if (rows > 1 << 24 || row_bytes > 1 << 20) {
    throw std::runtime_error("a layer's state of " + std::to_string(rows) + " rows of " + std::to_string(row_bytes) +
                             " bytes is too large");
  }
  return {static_cast<int>(rows), static_cast<int>(row_bytes)};
}

std::string add_states(const config_fields& config, kvcache::layer_spec& layer) {
  const auto field = [&](config_fields::names names, int usual) { return std::int64_t{config.required(names, usual)}; };
  if (config.is("inkling")) {  // of the keys, the values, and the outputs of both halves, in 32 bits
    const std::int64_t keys = std::int64_t{layer.kv_heads} * layer.head_size;
    layer.convolution =
        state_of(2 * (keys + hidden_size_of(config)), 4 * field({"conv_kernel_size", "sconv_kernel_size"}, 4));
  } else if (config.is("lfm2") || config.is("lfm2_moe") || config.find("conv_L_cache") != nullptr) {
    layer.convolution = state_of(hidden_size_of(config), 2 * field({"conv_L_cache"}, 3));
  } else if (config.is("minimax")) {
    const std::int64_t head_size = field({"head_dim"}, hidden_size_of(config) / query_heads_of(config));
    layer.recurrent = state_of(query_heads_of(config) * head_size, 2 * head_size);  // in 16 bits
  } else if (config.is("recurrent_gemma")) {
    const std::int64_t channels = field({"lru_width"}, hidden_size_of(config));
    layer.recurrent = state_of(channels, 4);
    if (const std::int64_t kept = field({"conv1d_width"}, 4) - 1; kept > 0)
      layer.convolution = state_of(channels, 2 * kept);
  } else {
    return add_mixer(config, layer);
  }
  return {};
}

}  // namespace size
