#pragma once

#include <cstdint>
#include <kvcache/core/ids.hpp>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace llm {

using kvcache::token_id;

/// Byte-pair encoding of one word, from the `model` part of a tokenizer.json.
class byte_pairs {
 public:
  explicit byte_pairs(const nlohmann::json& model);

  [[nodiscard]] const std::unordered_map<std::string, token_id>& vocabulary() const { return vocabulary_; }
  /// Appends the tokens of `word`, which is in the vocabulary's alphabet.
  void encode(const std::string& word, std::vector<token_id>& tokens) const;

  /// How many bytes the UTF-8 character that starts with `first` has.
  [[nodiscard]] static std::size_t character_size(char first);
  /// The token that stands for a byte which has no other, such as `<0x0A>`.
  [[nodiscard]] static std::string fallback_for(unsigned char byte);

 private:
  struct merge {
    int rank;
    token_id result;
  };

  [[nodiscard]] std::vector<token_id> letters_of(const std::string& word) const;
  [[nodiscard]] token_id id_of(const std::string& token) const;

  std::unordered_map<std::string, token_id> vocabulary_;
  std::unordered_map<std::uint64_t, merge> merges_;
  std::string unknown_;  // or empty
  bool whole_words_first_;
  bool has_byte_fallback_;
  bool fuses_unknown_;
};

}  // namespace llm
