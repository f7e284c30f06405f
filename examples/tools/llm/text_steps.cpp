#include "llm/text_steps.hpp"

#include "llm/model_files.hpp"
#include "llm/pattern.hpp"

namespace llm {
namespace {

using nlohmann::json;

void flatten(const json& step, std::vector<json>& steps, int depth) {
  if (step.is_null()) return;
  if (field<std::string>(step, "type") != "Sequence") return steps.push_back(step);
  if (depth == 16) throw std::runtime_error("its steps are nested more than 16 deep");
  for (const json& part : step) {
    if (!part.is_array()) continue;
    for (const json& inner : part) flatten(inner, steps, depth + 1);
  }
}

/// Matches and the gaps between them are all words.
pre_tokenizer isolating(const std::string& expression) {
  return [splitter = pattern(expression)](std::string_view text, bool /*is_first*/, std::vector<std::string>& words) {
    for (const pattern::piece& piece : splitter.split(text)) words.emplace_back(piece.text);
  };
}

pre_tokenizer read_split(const json& step) {
  const json& what = step.at("pattern");
  const std::string expression =
      what.contains("Regex") ? field<std::string>(what, "Regex") : pattern::escape(field<std::string>(what, "String"));
  // `invert` swaps the matches and the gaps, which matters only if one of them is removed.
  const auto behavior = field<std::string>(step, "behavior");
  if (behavior == "Isolated") return isolating(expression);
  if (behavior != "Removed") refuse_step(step);
  return [splitter = pattern(expression), keeps_matches = field<bool>(step, "invert", false)](
             std::string_view text, bool /*is_first*/, std::vector<std::string>& words) {
    for (const pattern::piece& piece : splitter.split(text)) {
      if (piece.is_match == keeps_matches) words.emplace_back(piece.text);
    }
  };
}

pre_tokenizer read_byte_level(const json& step) {
  const char* expression = field<bool>(step, "use_regex", true)
                               ? R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)"
                               : pattern::matches_nothing;
  return [splitter = pattern(expression), adds_space = field<bool>(step, "add_prefix_space")](
             std::string_view text, bool /*is_first*/, std::vector<std::string>& words) {
    std::string spaced = adds_space && !text.starts_with(' ') ? " " : "";
    for (const pattern::piece& piece : splitter.split(spaced.append(text))) {
      std::string& word = words.emplace_back();
      for (const char byte : piece.text) word += byte_letters()[static_cast<unsigned char>(byte)];
    }
  };
}

pre_tokenizer read_metaspace(const json& step) {
  const bool adds_space = field<bool>(step, "add_prefix_space", true);  // the older form of `prepend_scheme`
  const auto scheme = field<std::string>(step, "prepend_scheme", adds_space ? "always" : "never");
  const bool is_known = scheme == "never" || (adds_space && (scheme == "always" || scheme == "first"));
  if (!is_known || step.at("replacement") != space_mark) refuse_step(step);
  return [scheme, split = isolating(field<bool>(step, "split", true) ? "▁[^▁]*" : pattern::matches_nothing)](
             std::string_view text, bool is_first, std::vector<std::string>& words) {
    const bool wants_mark = scheme == "always" || (scheme == "first" && is_first);
    std::string marked(wants_mark && !text.starts_with(' ') && !text.starts_with(space_mark) ? space_mark : "");
    split(marked.append(replace_all(text, " ", space_mark)), is_first, words);
  };
}

}  // namespace

/// A byte is itself if it is printable in Latin-1, and otherwise the next character from U+0100.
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

std::vector<json> steps_of(const json& file, const std::string& stage) {
  std::vector<json> steps;
  if (file.contains(stage)) flatten(file[stage], steps, 0);
  return steps;
}

void refuse_step(const json& step) {
  throw std::runtime_error("the tokenizer step " + step.dump().substr(0, 400) + " is not supported");
}

normalizer read_normalizer(const json& step) {
  if (step["type"] == "Prepend")
    return [start = field<std::string>(step, "prepend")](const std::string& text) {
      return text.empty() ? text : start + text;
    };
  const auto from = step["type"] == "Replace" ? field<std::string>(step.at("pattern"), "String", "") : "";
  if (from.empty()) refuse_step(step);
  return
      [from, to = field<std::string>(step, "content")](const std::string& text) { return replace_all(text, from, to); };
}

pre_tokenizer read_pre_tokenizer(const json& step) {
  const json& type = step["type"];
  if (type == "Split") return read_split(step);
  if (type == "ByteLevel") return read_byte_level(step);
  if (type == "Metaspace") return read_metaspace(step);
  if (type == "Digits") return isolating(field<bool>(step, "individual_digits") ? R"(\p{N})" : R"(\p{N}+)");
  refuse_step(step);
}

}  // namespace llm
