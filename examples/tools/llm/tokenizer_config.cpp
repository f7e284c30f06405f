#include "llm/tokenizer_config.hpp"

namespace llm {
namespace {

using nlohmann::json;

void read_special_tokens(const json& file, tokenizer_config& config) {
  const auto add_named = [&](const std::string& name, const json& token) {
    config.named_tokens[name] = std::nullopt;
    if (token.is_null()) return;
    config.named_tokens[name] = config.special_tokens.emplace_back(added_token::from(token, true)).content;
  };
  for (const auto& [name, value] : file.items()) {
    if (name.ends_with("_token") && !value.is_boolean()) add_named(name, value);
  }
  for (const char* list : {"additional_special_tokens", "extra_special_tokens"}) {
    const auto tokens = field<json>(file, list, json::array());
    for (const auto& [name, token] : tokens.items()) {
      if (tokens.is_object()) {
        add_named(name, token);
      } else {
        config.special_tokens.push_back(added_token::from(token, true));
      }
    }
  }
}

}  // namespace

added_token added_token::from(const json& token, bool is_special) {
  if (token.is_string()) return {.content = token.get<std::string>(), .is_special = is_special};
  if (field<bool>(token, "single_word", false))
    throw std::runtime_error("single_word is not supported, and the added token " + token.dump() + " has it");
  is_special = is_special || field<bool>(token, "special", false);
  return {.content = field<std::string>(token, "content"),
          .is_special = is_special,
          .is_normalized = field<bool>(token, "normalized", !is_special),
          .strips_left = field<bool>(token, "lstrip", false),
          .strips_right = field<bool>(token, "rstrip", false)};
}

tokenizer_config::tokenizer_config(const model_files& files) {
  const auto read_config = [&](const json& file) {
    for (const char* option : {"split_special_tokens", "fix_mistral_regex"}) {
      if (field<bool>(file, option, false)) throw std::runtime_error(std::string(option) + " is not supported");
    }
    std::map<std::pair<std::size_t, std::string>, added_token> by_id;  // a shorter number is a smaller one
    const auto listed = field<json>(file, "added_tokens_decoder", json::object());
    for (const auto& [id, token] : listed.items()) by_id[{id.size(), id}] = added_token::from(token);
    for (const auto& [id, token] : by_id) added_tokens.push_back(token);
    read_special_tokens(file, *this);
    return file.contains("added_tokens_decoder");
  };
  const bool is_complete = files.find("tokenizer_config.json") && files.read_json("tokenizer_config.json", read_config);
  if (!is_complete && files.find("special_tokens_map.json"))
    files.read_json("special_tokens_map.json", [&](const json& file) { read_special_tokens(file, *this); });
  if (!is_complete && files.find("added_tokens.json")) {
    files.read_json("added_tokens.json", [&](const json& file) {
      for (const auto& [content, id] : file.items()) expected_tokens.push_back(content);
    });
  }
}

}  // namespace llm
