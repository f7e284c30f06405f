#include "size/layer_indexes.hpp"

#include <algorithm>

#include "size/layer_kinds.hpp"
#include "size/layer_states.hpp"

namespace size {
namespace {

bool is_indexed(const std::string& type) {
  return type == "indexed_attention" || type.find("sparse") != std::string::npos;
}

bool has_indexer(const config_fields& config, int layer) {
  const auto types = config.list("layer_types");
  if (config.is("minimax_m3_vl")) {
    return types ? is_indexed(layer_type(config, layer))
                 : config.entry("sparse_attention_config/sparse_attention_freq", layer).value_or("0") != "0";
  }
  const bool lists_them = config.known() == nullptr && types && std::any_of(types->begin(), types->end(), is_indexed);
  if (lists_them && !is_indexed(layer_type(config, layer))) return false;
  // A "shared" layer reads the keys that an earlier one chose.
  for (const char* field : {"indexer_types", "index_topk_pattern"}) {
    if (const auto type = config.entry(field, layer)) return *type != "shared" && *type != "S";
  }
  const int offset = config.number({"index_skip_topk_offset"}, 0).value_or(2);
  return std::max(layer - offset + 1, 0) % std::max(config.number({"index_topk_freq"}, 0).value_or(1), 1) == 0;
}

int usual_width(const config_fields& config) {
  for (const char* type : {"deepseek_v32", "glm5_next", "glm_moe_dsa", "minimax_m3_vl", "mistral_large4"}) {
    if (config.is(type)) return 128;
  }
  return config.is("qwen4") ? 256 : 0;
}

/// `tail` is the values that it keeps of each token, until the token's entry is complete.
kvcache::layer_spec index_of(int width, int tokens, std::int64_t tail) {
  return {.index = {width, tokens}, .convolution = tokens > 1 ? state_of(tokens, 2 * tail) : kvcache::state_shape()};
}

/// Each token in a tail has a gate for each value. Sparse entries overlap, which doubles both a tail's sides.
std::vector<kvcache::layer_spec> compressed_streams(const config_fields& config, int layer) {
  const std::string type = layer_type(config, layer);
  const int width = config.required({"head_dim"}, 512);
  const auto rate = [&](const char* older, int usual) {
    return config.required({older, ("compress_rates/" + type).c_str()}, usual);
  };
  if (type == "heavily_compressed_attention") return {index_of(width, rate("compress_rate_hca", 128), 2LL * width)};
  if (type != "compressed_sparse_attention") return {};
  const int tokens = rate("compress_rate_csa", 4);
  const int index_width = config.required({"index_head_dim"}, 128);
  return {index_of(width, tokens, 8LL * width), index_of(index_width, tokens, 8LL * index_width)};
}

/// The share of a head's channels that is rotated.
double rotary_share(const config_fields& config) {
  for (const char* field : {"rope_parameters/partial_rotary_factor", "partial_rotary_factor"}) {
    const nlohmann::json* share = config.find(field);
    if (share == nullptr) continue;
    if (!share->is_number() || *share < 0 || *share > 1) config.refuse(field, "must be a number from 0 to 1");
    return share->get<double>();
  }
  return 1;
}

}  // namespace

std::vector<kvcache::layer_spec> layer_indexes(const config_fields& config, int layer) {
  if (config.is("deepseek_v4")) return compressed_streams(config, layer);
  const int width = config.number({"sparse_attention_config/sparse_index_dim", "index_head_dim", "indexer_head_dim"})
                        .value_or(usual_width(config));
  if (width == 0 || !has_indexer(config, layer)) return {};
  if (config.is("qwen4") || config.find("indexer_compress_ratio") != nullptr) {  // with its rotation's cosine and sine
    const auto rotary = static_cast<std::int64_t>(config.required({"head_dim"}, 256) * rotary_share(config));
    return {index_of(width, config.required({"indexer_compress_ratio"}, 4), width + 2 * rotary)};
  }
  return {index_of(width, config.required({"index_kpool"}, config.is("glm5_next") ? 16 : 1), 2LL * width)};
}

}  // namespace size
