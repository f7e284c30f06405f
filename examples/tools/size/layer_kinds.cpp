#include "size/layer_kinds.hpp"

#include <algorithm>
#include <functional>
#include <map>

namespace size {
namespace {

enum class kind : std::uint8_t { full, window, chunk, recurrent, none };
using kinds = std::vector<kind>;

kinds each_layer(int layers, const std::function<kind(int)>& kind_of) {
  kinds all(static_cast<std::size_t>(layers));
  std::generate(all.begin(), all.end(), [&, layer = 0]() mutable { return kind_of(layer++); });
  return all;
}

/// 0 if there is none, or it is switched off.
int window_of(const config_fields& config) {
  const bool needs_switch = config.model_type().starts_with("qwen") || config.is("smollm3");
  if (!config.flag("use_sliding_window", !needs_switch) || config.is_null("sliding_window")) return 0;
  // This field does not count the query's own token.
  if (const auto earlier = config.is("mimo_v2_flash") ? config.number({"sliding_window_size"}) : std::nullopt)
    return *earlier + 1;
  const int usual = config.known() != nullptr ? config.known()->window : 0;
  return config
      .number({"sliding_window", "attention_window_size", "window_size", "window_length", "sliding_window_size"}, 0)
      .value_or(usual);
}

/// With `repeats`, a short list is a pattern.
std::optional<kinds> named_kinds(const config_fields& config, const std::string& field, int layers,
                                 bool repeats = false) {
  using enum kind;
  static const std::map<std::string, kind> meanings{{"full_attention", full},
                                                    {"attention", full},
                                                    {"global", full},
                                                    {"indexed_attention", full},
                                                    {"deepseek_sparse_attention", full},
                                                    {"qwen_sparse_attention", full},
                                                    {"minimax_m3_sparse", full},
                                                    {"*", full},
                                                    {"G", full},
                                                    {"1", full},
                                                    {"sliding_attention", window},
                                                    {"local", window},
                                                    {"L", window},
                                                    {"chunked_attention", chunk},
                                                    {"linear_attention", recurrent},
                                                    {"mamba", recurrent},
                                                    {"recurrent", recurrent},
                                                    {"conv", recurrent},
                                                    {"dummy", none},
                                                    {"mlp", none},
                                                    {"moe", none},
                                                    {"M", recurrent},
                                                    {"E", none},
                                                    {"-", none},
                                                    {"0", recurrent}};
  const auto names = config.list(field);
  if (!names) return std::nullopt;
  if (names->empty() || (!repeats && std::ssize(*names) != layers))
    config.refuse(field,
                  "has " + std::to_string(names->size()) + " entries, for " + std::to_string(layers) + " layers");
  return each_layer(layers, [&](int layer) {
    const std::string& name = (*names)[static_cast<std::size_t>(layer) % names->size()];
    if (name == "hybrid" && config.known() != nullptr) return full;
    if (name == "hybrid_sliding" && config.known() != nullptr) return window;
    if (name.find("compressed") != std::string::npos && config.is("deepseek_v4")) return window;
    if (field == "hybrid_layer_pattern" && (name == "0" || name == "1")) return name == "1" ? window : full;
    if (name == "attention" && config.is("recurrent_gemma")) return window;
    if (!meanings.contains(name))
      config.refuse(field, "has the entry " + name.substr(0, 40) + ", whose keys and values are not known");
    return meanings.at(name);
  });
}

/// The field lists the layers with attention, counting from `first`.
std::optional<kinds> numbered_kinds(const config_fields& config, const std::string& field, int layers, int first = 0) {
  const auto numbers = config.list(field);
  if (!numbers) return std::nullopt;
  return each_layer(layers, [&](int layer) {
    return std::count(numbers->begin(), numbers->end(), std::to_string(layer + first)) > 0 ? kind::full
                                                                                           : kind::recurrent;
  });
}

std::optional<kinds> listed_kinds(const config_fields& config, int layers) {
  for (const char* field :
       {"layer_types", "layers_block_type", "hybrid_override_pattern", "attention_layers", "attn_type_list"}) {
    if (auto found = named_kinds(config, field, layers)) return found;
  }
  if (const auto local = config.is("inkling") ? numbered_kinds(config, "local_layer_ids", layers) : std::nullopt) {
    return each_layer(layers, [&](int layer) {
      return (*local)[static_cast<std::size_t>(layer)] == kind::full ? kind::window : kind::full;
    });
  }
  if (config.is("mimo_v2_flash")) return named_kinds(config, "hybrid_layer_pattern", layers);
  for (const char* field : {"attn_layer_indices", "full_attn_idxs"}) {
    if (auto found = numbered_kinds(config, field, layers); found && !config.is("falcon_h1")) return found;
  }
  if (auto found = numbered_kinds(config, "linear_attn_config/full_attn_layers", layers, 1)) return found;
  if (const nlohmann::json* pattern = config.find("sliding_window_pattern");
      pattern != nullptr && pattern->is_string() && window_of(config) != 0)
    return named_kinds(config, "sliding_window_pattern", layers, true);
  return named_kinds(config, "block_types", layers, true);
}

/// For a family of `pattern::listed` whose config has no list.
kinds unlisted_kinds(const config_fields& config, int layers) {
  using enum kind;
  if (config.is("jamba")) {
    const int period = config.required({"attn_layer_period"}, 8);
    const int offset = config.number({"attn_layer_offset"}, 0).value_or(4);
    return each_layer(layers, [&](int layer) { return layer % period == offset ? full : recurrent; });
  }
  if (config.is("recurrent_gemma"))
    return each_layer(layers, [](int layer) { return layer % 3 == 2 ? window : recurrent; });
  if (config.is("minimax")) return each_layer(layers, [](int layer) { return layer % 2 == 0 ? full : recurrent; });
  if (config.is("mimo_v2_flash"))
    return each_layer(layers, [](int layer) { return layer == 0 || layer % 6 == 5 ? full : window; });
  if (config.is("lfm2")) return each_layer(layers, [](int /*layer*/) { return full; });
  if (config.is("gpt_neo")) config.refuse("attention_layers", "is missing");
  config.refuse(config.is("bamba") ? "attn_layer_indices" : "layer_types",
                "is missing, so the layers with attention are not known");
}

kinds by_rope(const config_fields& config, int layers) {
  const int interval = config.required({"no_rope_layer_interval"}, config.known()->period);
  const std::vector<std::string> listed = config.list("no_rope_layers").value_or(std::vector<std::string>());
  if (!listed.empty() && std::ssize(listed) < layers)
    config.refuse("no_rope_layers", "has fewer entries than there are layers");
  return each_layer(layers, [&](int layer) {
    const bool has_rope = listed.empty() ? (layer + 1) % interval != 0 : listed[static_cast<std::size_t>(layer)] != "0";
    if (config.is("llama4")) return has_rope && !config.is_null("attention_chunk_size") ? kind::chunk : kind::full;
    return !has_rope && window_of(config) != 0 ? kind::window : kind::full;
  });
}

kinds implied_kinds(const config_fields& config, int layers) {
  using enum kind;
  const bool has_window = window_of(config) != 0;
  if (config.known() == nullptr) {
    if (has_window) config.refuse("layer_types", "is missing, so the layers that have the window are not known");
    return each_layer(layers, [](int /*layer*/) { return full; });
  }
  const family& known = *config.known();
  const auto windows_if = [&](const std::function<bool(int)>& holds) {
    return each_layer(layers, [&](int layer) { return has_window && holds(layer) ? window : full; });
  };
  const auto period = [&](config_fields::names field) { return config.required(field, known.period); };
  const auto window_layers = [&] { return config.number({"max_window_layers"}, 0).value_or(known.period); };
  switch (known.layers_follow) {
    case pattern::all_windows:
      return windows_if([](int /*layer*/) { return true; });
    case pattern::last_full:
      return windows_if([&](int layer) {
        return (layer + 1) %
                   period({"sliding_window_pattern", "_sliding_window_pattern", "global_attn_every_n_layers"}) !=
               0;
      });
    case pattern::first_full:
      return windows_if([&](int layer) { return layer % known.period != 0; });
    case pattern::late_windows:
      return windows_if([&](int layer) { return layer >= window_layers(); });
    case pattern::qwen2_moe:
      return windows_if([&](int layer) { return layer % 2 == 0 && layer < window_layers(); });
    case pattern::without_rope:
      return by_rope(config, layers);
    case pattern::last_attends:
      return each_layer(
          layers, [&](int layer) { return (layer + 1) % period({"full_attention_interval"}) == 0 ? full : recurrent; });
    case pattern::listed:
      return unlisted_kinds(config, layers);
    case pattern::recurrent:
      return each_layer(layers, [](int /*layer*/) { return recurrent; });
    default:
      return windows_if([](int /*layer*/) { return false; });
  }
}

/// What a layer says of itself, in a config that describes layers one by one.
kind own_kind(const config_fields& layer, kind usual, bool is_listed) {
  using enum kind;
  for (const std::string& part : layer.list("skip").value_or(std::vector<std::string>())) {
    if (part == "attention" || part == "self_attn") return none;
    if (part != "mlp") layer.refuse("skip", "has the entry " + part.substr(0, 40) + ", which is not known");
  }
  if (layer.is("nemotron-nas")) {
    if (layer.flag("no_op", false) || layer.flag("replace_with_linear", false)) return none;
    if (layer.find("mamba") != nullptr) return recurrent;
    for (const char* field : {"num_sink_tokens", "llama4"}) {
      if (layer.find(field) != nullptr) layer.refuse(field, "changes which keys are kept, and is not supported");
    }
  }
  const bool has_own_window = layer.is_overridden("sliding_window") || layer.is_overridden("window_length");
  if (is_listed || usual == none || usual == recurrent || !has_own_window) return usual;
  return window_of(layer) != 0 ? window : full;
}

}  // namespace

std::string layer_type(const config_fields& config, int layer) {
  for (const char* field : {"layer_types", "layers_block_type"}) {
    if (auto listed = config.entry(field, layer)) return *listed;
  }
  if (!config.is("deepseek_v4")) return {};
  const std::string rate = config.entry("compress_ratios", layer).value_or(layer > 2 && layer % 2 == 1 ? "4" : "128");
  if (rate != "0" && rate != "4" && rate != "128")
    config.refuse("compress_ratios", "has the entry " + rate.substr(0, 40) + ", which must be 0, 4 or 128");
  if (rate == "0") return "sliding_attention";
  return rate == "4" ? "compressed_sparse_attention" : "heavily_compressed_attention";
}

std::vector<layer_kind> layer_kinds(const config_fields& config, const std::vector<config_fields>& layers) {
  const std::optional<kinds> listed = listed_kinds(config, static_cast<int>(layers.size()));
  kinds all = listed ? *listed : implied_kinds(config, static_cast<int>(layers.size()));
  if (config.is("gemma4")) all.back() = kind::full;

  std::vector<layer_kind> found;
  for (const config_fields& layer : layers) {
    const kind each = own_kind(layer, all[found.size()], listed.has_value());
    int window = 0;
    if (each == kind::chunk)
      window = layer.required({"attention_chunk_size"}, config.is("llama4") ? config.known()->window : 0);
    if (each == kind::window) window = window_of(layer);
    if (each == kind::window && window == 0)
      layer.refuse("sliding_window", "is missing or switched off, but some layers are listed as sliding");
    const bool has_both = config.is("falcon_h1") || config.is("inkling") ||
                          layer_type(config, static_cast<int>(found.size())).starts_with("hybrid");
    found.push_back({each != kind::none && each != kind::recurrent, each == kind::recurrent || has_both, window});
  }
  return found;
}

}  // namespace size
