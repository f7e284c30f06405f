#include "llm/tokenizer.hpp"

#include <algorithm>
#include <array>

#include "llm/model_files.hpp"

namespace llm {
namespace {

using nlohmann::json;

constexpr std::string_view space_mark = "▁";

/// Byte-level vocabularies spell each byte as a printable character: itself if it is one in Latin-1,
/// and otherwise the next one from U+0100.
const std::array<std::string, 256>& byte_letters() {
  static const auto letters = [] {
    std::array<std::string, 256> all;
    for (unsigned byte = 0, spare = 0x100; byte < all.size(); ++byte) {
      const bool is_printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      const unsigned point = is_printable ? byte : spare++;
      if (point >= 0x80) all[byte] += static_cast<char>(0xC0U | (point >> 6U));
      all[byte] += static_cast<char>(point < 0x80 ? point : 0x80U | (point & 0x3FU));
    }
    return all;
  }();
  return letters;
}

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

}  // namespace

tokenizer::tokenizer(const json& file) : pairs_(file.at("model")) {
  for (const char* stage : {"normalizer", "pre_tokenizer", "post_processor"}) {
    if (file.contains(stage)) read_step(file[stage]);
  }
  bytes_ = spell_out(pairs_, is_byte_level_);
  read_added_tokens(file.value("added_tokens", json::array()));
}

void tokenizer::read_step(const json& step) {
  if (step.is_null()) return;
  const auto type = field<std::string>(step, "type");
  // As a post-processor it only adjusts offsets.
  if (type == "ByteLevel" && is_byte_level_) return;
  // Implied by a vocabulary that is not byte-level.
  if (type == "Replace" && step.at("pattern").value("String", "") == " " && step.at("content") == space_mark) return;

  if (type == "Sequence") {
    for (const json& part : step) {
      if (!part.is_array()) continue;
      for (const json& inner : part) read_step(inner);
    }
  } else if (type == "Digits") {
    splitters_.emplace_back(field<bool>(step, "individual_digits") ? R"(\p{N})" : R"(\p{N}+)");
  } else if (type == "Split" && step.at("behavior") == "Isolated" && step.at("pattern").contains("Regex")) {
    splitters_.emplace_back(step["pattern"]["Regex"].get<std::string>());
  } else if (type == "ByteLevel" && !field<bool>(step, "add_prefix_space", false)) {
    is_byte_level_ = true;
    if (field<bool>(step, "use_regex", true))
      splitters_.emplace_back(R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)");
  } else if (type == "Prepend" && step.at("prepend") == space_mark) {
    prefix_ = space_prefix::even_before_a_space;
  } else if (type == "Metaspace" && step.at("replacement") == space_mark && !field<bool>(step, "split", true)) {
    const auto scheme = field<std::string>(step, "prepend_scheme", "always");
    if (scheme != "never") prefix_ = scheme == "first" ? space_prefix::at_start : space_prefix::after_added_tokens_too;
  } else if (type == "TemplateProcessing") {
    for (const json& part : step.at("single")) {
      if (!part.contains("SpecialToken")) break;
      const json& ids = step.at("special_tokens").at(part["SpecialToken"].at("id").get<std::string>()).at("ids");
      start_.insert(start_.end(), ids.begin(), ids.end());
    }
  } else {
    throw std::runtime_error("the tokenizer step " + step.dump() + " is not supported");
  }
}

void tokenizer::read_added_tokens(const json& tokens) {
  std::vector<std::string> contents;
  for (const json& token : tokens) {
    const auto& content = contents.emplace_back(field<std::string>(token, "content"));
    const auto id = added_[content] = field<token_id>(token, "id");
    bytes_[id] = field<bool>(token, "special", false) ? "" : content;
    for (const char* option : {"lstrip", "rstrip", "single_word"}) {
      if (field<bool>(token, option, false))
        throw std::runtime_error("the added token " + token.dump() + " is not supported");
    }
  }
  std::sort(contents.begin(), contents.end(), [](const auto& a, const auto& b) { return a.size() > b.size(); });
  std::string any = "(*FAIL)";
  for (const std::string& content : contents) any += '|' + pattern::escape(content);
  added_pattern_ = pattern(any);
}

std::vector<token_id> tokenizer::encode(std::string_view text, bool with_start) const {
  std::vector<token_id> tokens = with_start ? start_ : std::vector<token_id>();
  for (const auto& [piece, is_added] : added_pattern_.split(text)) {
    if (is_added) {
      tokens.push_back(added_.at(std::string(piece)));
    } else {
      encode_plain(piece, piece.data() == text.data(), tokens);
    }
  }
  return tokens;
}

void tokenizer::encode_plain(std::string_view text, bool is_first, std::vector<token_id>& tokens) const {
  const bool wants_prefix =
      prefix_ == space_prefix::after_added_tokens_too || (prefix_ == space_prefix::at_start && is_first);
  const bool has_prefix = text.starts_with(' ') || text.starts_with(space_mark);
  std::string prefixed(text);
  if (prefix_ == space_prefix::even_before_a_space || (wants_prefix && !has_prefix)) prefixed.insert(0, 1, ' ');

  std::vector<std::string_view> words{prefixed};
  for (const pattern& splitter : splitters_) {
    std::vector<std::string_view> smaller;
    for (const std::string_view word : words) {
      for (const pattern::piece& piece : splitter.split(word)) smaller.push_back(piece.text);
    }
    words = std::move(smaller);
  }

  for (const std::string_view word : words) {
    std::string spelled;
    for (const char byte : word) {
      if (is_byte_level_) {
        spelled += byte_letters()[static_cast<unsigned char>(byte)];
      } else {
        spelled += byte == ' ' ? space_mark : std::string_view(&byte, 1);
      }
    }
    pairs_.encode(spelled, tokens);
  }
}

std::string_view tokenizer::decode(token_id token) const {
  const auto found = bytes_.find(token);
  return found != bytes_.end() ? found->second : std::string_view();
}

}  // namespace llm
