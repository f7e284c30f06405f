#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "llm/model_files.hpp"

namespace llm {

/// A token that is matched whole, before the text is cut into words.
struct added_token {
  /// From its text alone, or from an object with its options.
  static added_token from(const nlohmann::json& token, bool is_special = false);

  std::string content;
  bool is_special = false;     ///< It is left out of decoded text.
  bool is_normalized = false;  ///< It is looked for after the normalizer has run.
  bool strips_left = false;    ///< It swallows the white space before it.
  bool strips_right = false;
};

/// What tokenizer_config.json and special_tokens_map.json add to a tokenizer.json, as Transformers reads them.
struct tokenizer_config {
  explicit tokenizer_config(const model_files& files);

  std::vector<added_token> added_tokens;     ///< These replace the tokenizer's own.
  std::vector<added_token> special_tokens;   ///< These are added where it lacks them.
  std::vector<std::string> expected_tokens;  ///< Those of added_tokens.json, which the tokenizer must already have.
  /// Such as `bos_token`. One that is stated to be null has no value.
  std::map<std::string, std::optional<std::string>> named_tokens;
};

}  // namespace llm
