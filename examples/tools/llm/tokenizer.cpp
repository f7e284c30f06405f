#include "llm/tokenizer.hpp"

#include <algorithm>

namespace llm {
namespace {

using nlohmann::json;

/// The bytes that each token of a vocabulary stands for.
std::unordered_map<token_id, std::string> spell_out(const byte_pairs& pairs, bool is_byte_level) {
  std::unordered_map<std::string, char> bytes;
  for (unsigned byte = 0; byte < 256; ++byte) {
    bytes[is_byte_level ? byte_letters()[byte] : byte_pairs::fallback_for(static_cast<unsigned char>(byte))] =
        static_cast<char>(byte);
  }
  std::unordered_map<token_id, std::string> spelled;
  for (const auto& [token, id] : pairs.vocabulary()) {
    std::string& text = spelled[id];
    for (std::size_t at = 0; at < token.size();) {
      const std::string part = is_byte_level ? token.substr(at, byte_pairs::character_size(token[at])) : token;
      text += bytes.contains(part) ? std::string(1, bytes[part]) : replace_all(part, space_mark, " ");
      at += part.size();
    }
  }
  return spelled;
}

/// Refuses a decoder step that `spell_out` does not stand for. `Strip` acts on a text's start, and an answer continues
/// one.
void check_decoder(const json& step, bool is_byte_level) {
  const json& type = step["type"];
  const bool restores_spaces =
      type == "Metaspace" || (type == "Replace" && field<std::string>(step.at("pattern"), "String", "") == space_mark &&
                              field<std::string>(step, "content") == " ");
  const bool is_known = is_byte_level ? type == "ByteLevel"
                                      : restores_spaces || type == "ByteFallback" || type == "Fuse" || type == "Strip";
  if (!is_known) refuse_step(step);
}

}  // namespace

tokenizer tokenizer::read(const model_files& files) {
  const tokenizer_config config(files);
  return files.read_json("tokenizer.json", [&](const json& file) { return tokenizer(file, config); });
}

tokenizer::tokenizer(const json& file, const tokenizer_config& config) : pairs_(file.at("model")) {
  bool is_byte_level = false;
  for (const json& step : steps_of(file, "normalizer")) normalizers_.push_back(read_normalizer(step));
  for (const json& step : steps_of(file, "pre_tokenizer")) {
    pre_tokenizers_.push_back(read_pre_tokenizer(step));
    is_byte_level = is_byte_level || step["type"] == "ByteLevel";
  }
  for (const json& step : steps_of(file, "post_processor")) read_post_processor(step);
  for (const json& step : steps_of(file, "decoder")) check_decoder(step, is_byte_level);
  bytes_ = spell_out(pairs_, is_byte_level);
  add_tokens(file, config);
}

void tokenizer::read_post_processor(const json& step) {
  if (step["type"] == "ByteLevel") return;  // which only adjusts offsets
  if (step["type"] != "TemplateProcessing" || !start_.empty() || !end_.empty()) refuse_step(step);
  int texts = 0;
  for (const json& part : step.at("single")) {
    if (part.contains("Sequence")) {
      ++texts;
      continue;
    }
    const json& ids = step.at("special_tokens").at(field<std::string>(part.at("SpecialToken"), "id")).at("ids");
    for (const json& id : ids) (texts == 0 ? start_ : end_).push_back(id.get<token_id>());
  }
  if (texts != 1) refuse_step(step);
}

/// As in Hugging Face's tokenizers, a token that is not in the vocabulary takes the next id, whatever id it states.
void tokenizer::add_tokens(const json& file, const tokenizer_config& config) {
  std::unordered_map<std::string, std::pair<token_id, added_token>> all;
  auto next_id = static_cast<token_id>(pairs_.vocabulary().size());
  const auto add = [&](const added_token& token) {
    if (token.content.empty()) return;
    const auto [entry, is_new] = all.try_emplace(token.content);
    const auto known = pairs_.vocabulary().find(token.content);
    if (is_new) entry->second.first = known != pairs_.vocabulary().end() ? known->second : next_id++;
    entry->second.second = token;
  };
  for (const json& token : field<json>(file, "added_tokens", json::array())) add(added_token::from(token));
  for (const added_token& token : config.added_tokens) add(token);
  for (const added_token& token : config.special_tokens) {
    if (!all.contains(token.content)) add(token);
  }
  for (const std::string& content : config.expected_tokens) {
    if (!all.contains(content))
      throw std::runtime_error("a token that only added_tokens.json has is not supported: " + json(content).dump());
  }

  for (const auto& [content, entry] : all) {
    const auto& [id, token] = entry;
    bytes_[id] = token.is_special ? "" : content;
    if (token.is_normalized) {
      after_normalizing_.tokens[normalize(content)] = entry;
    } else {
      before_normalizing_.tokens[content] = entry;
    }
  }
  before_normalizing_.compile();
  after_normalizing_.compile();
}

void tokenizer::token_set::compile() {
  std::vector<std::string> contents;
  contents.reserve(tokens.size());
  for (const auto& [content, entry] : tokens) contents.push_back(content);
  std::sort(contents.begin(), contents.end(), [](const auto& a, const auto& b) { return a.size() > b.size(); });
  std::string expression;
  for (const std::string& content : contents) expression += (expression.empty() ? "" : "|") + pattern::escape(content);
  if (!expression.empty()) any = pattern(expression);
}

std::vector<tokenizer::token_set::piece> tokenizer::token_set::split(std::string_view text) const {
  static const pattern space_at_start(R"(\A\s+)");
  static const pattern space_at_end(R"((?<!\s)\s++\z)");
  const std::vector<pattern::piece> found = any.split(text);
  const auto entry_at = [&](std::size_t index) -> const auto& { return tokens.at(std::string(found[index].text)); };

  std::vector<piece> pieces;
  for (std::size_t index = 0; index < found.size(); ++index) {
    if (found[index].is_match) {
      pieces.push_back({.text = "", .id = entry_at(index).first});
      continue;
    }
    std::string_view between = found[index].text;
    if (index > 0 && entry_at(index - 1).second.strips_right)
      between.remove_prefix(space_at_start.find(between).value_or("").size());
    if (index + 1 < found.size() && entry_at(index + 1).second.strips_left)
      between.remove_suffix(space_at_end.find(between).value_or("").size());
    if (!between.empty()) pieces.push_back({.text = between});
  }
  return pieces;
}

std::string tokenizer::normalize(std::string text) const {
  for (const normalizer& step : normalizers_) text = step(text);
  return text;
}

std::vector<token_id> tokenizer::encode(std::string_view text, bool adds_special_tokens) const {
  std::vector<token_id> tokens = adds_special_tokens ? start_ : std::vector<token_id>();
  for (const token_set::piece& outer : before_normalizing_.split(text)) {
    if (outer.text.empty()) tokens.push_back(outer.id);
    const std::string normalized = normalize(std::string(outer.text));
    for (const token_set::piece& inner : after_normalizing_.split(normalized)) {
      if (inner.text.empty()) {
        tokens.push_back(inner.id);
      } else {
        encode_words(inner.text, outer.text.data() == text.data() && inner.text.data() == normalized.data(), tokens);
      }
    }
  }
  if (adds_special_tokens) tokens.insert(tokens.end(), end_.begin(), end_.end());
  return tokens;
}

void tokenizer::encode_words(std::string_view text, bool is_first, std::vector<token_id>& tokens) const {
  std::vector<std::string> words{std::string(text)};
  for (const pre_tokenizer& step : pre_tokenizers_) {
    std::vector<std::string> smaller;
    for (std::size_t index = 0; index < words.size(); ++index) step(words[index], is_first && index == 0, smaller);
    words = std::move(smaller);
  }
  for (const std::string& word : words) pairs_.encode(word, tokens);
}

std::string_view tokenizer::decode(token_id token) const {
  const auto found = bytes_.find(token);
  return found != bytes_.end() ? found->second : std::string_view();
}

}  // namespace llm
