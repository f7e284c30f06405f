#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "llm/byte_pairs.hpp"
#include "llm/pattern.hpp"
#include "llm/text_steps.hpp"
#include "llm/tokenizer_config.hpp"

namespace llm {

/// A tokenizer.json of either kind that Llama-family models have: byte-level (SmolLM2, Llama 3), or in
/// SentencePiece's manner (Llama 2, Mistral). It refuses any step or option that it does not honour.
class tokenizer {
 public:
  [[nodiscard]] static tokenizer read(const model_files& files);

  /// `adds_special_tokens` puts the model's start and end tokens around the text, if it has any. A chat template
  /// writes its own.
  [[nodiscard]] std::vector<token_id> encode(std::string_view text, bool adds_special_tokens) const;
  /// A token's bytes, which may be part of a character. Special tokens have none.
  [[nodiscard]] std::string_view decode(token_id token) const;

 private:
  /// Added tokens, by the text that is searched for.
  struct token_set {
    struct piece {
      std::string_view text;  ///< Empty for an added token.
      token_id id = 0;
    };

    void compile();
    [[nodiscard]] std::vector<piece> split(std::string_view text) const;

    std::unordered_map<std::string, std::pair<token_id, added_token>> tokens;
    pattern any{pattern::matches_nothing};
  };

  tokenizer(const nlohmann::json& file, const tokenizer_config& config);

  void read_post_processor(const nlohmann::json& step);
  void add_tokens(const nlohmann::json& file, const tokenizer_config& config);
  [[nodiscard]] std::string normalize(std::string text) const;
  void encode_words(std::string_view text, bool is_first, std::vector<token_id>& tokens) const;

  token_set before_normalizing_;
  std::vector<normalizer> normalizers_;
  token_set after_normalizing_;
  std::vector<pre_tokenizer> pre_tokenizers_;
  byte_pairs pairs_;
  std::vector<token_id> start_;
  std::vector<token_id> end_;
  std::unordered_map<token_id, std::string> bytes_;
};

}  // namespace llm
