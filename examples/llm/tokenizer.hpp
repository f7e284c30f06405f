#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "llm/byte_pairs.hpp"
#include "llm/pattern.hpp"

namespace llm {

/// Reads a tokenizer.json of either kind that Llama-family models have: byte-level (SmolLM2, Llama 3),
/// or in SentencePiece's manner (Llama 2, Mistral). It refuses any step that it does not know.
class tokenizer {
 public:
  explicit tokenizer(const nlohmann::json& file);

  /// `with_start` puts the model's start token first, if it has one. A chat template writes its own.
  [[nodiscard]] std::vector<token_id> encode(std::string_view text, bool with_start) const;
  /// A token's bytes, which may be part of a character. Special tokens have none.
  [[nodiscard]] std::string_view decode(token_id token) const;

 private:
  /// Where the mark that stands for a space is put in front of text.
  enum class space_prefix : std::uint8_t { never, at_start, after_added_tokens_too, even_before_a_space };

  void read_step(const nlohmann::json& step);
  void read_added_tokens(const nlohmann::json& tokens);
  void encode_plain(std::string_view text, bool is_first, std::vector<token_id>& tokens) const;

  byte_pairs pairs_;
  std::vector<pattern> splitters_;
  bool is_byte_level_ = false;
  space_prefix prefix_ = space_prefix::never;
  std::vector<token_id> start_;
  std::unordered_map<std::string, token_id> added_;
  pattern added_pattern_{"(*FAIL)"};
  std::unordered_map<token_id, std::string> bytes_;
};

}  // namespace llm
