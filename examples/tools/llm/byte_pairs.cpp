#include "llm/byte_pairs.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <queue>
#include <tuple>
#include <utility>

#include "llm/model_files.hpp"

namespace llm {
namespace {

constexpr token_id merged_away = -1;

std::uint64_t pair_key(token_id left, token_id right) {
  return (static_cast<std::uint64_t>(left) << 32U) | static_cast<std::uint32_t>(right);
}

}  // namespace

byte_pairs::byte_pairs(const nlohmann::json& model)
    : unknown_(field<std::string>(model, "unk_token", "")),
      whole_words_first_(field<bool>(model, "ignore_merges", false)),
      has_byte_fallback_(field<bool>(model, "byte_fallback", false)),
      fuses_unknown_(field<bool>(model, "fuse_unk", false)) {
  if (const auto type = field<std::string>(model, "type", "BPE"); type != "BPE") {
    throw std::runtime_error("the tokenizer type " + type + " is not supported, only BPE");
  }
  if (field<double>(model, "dropout", 0) != 0) throw std::runtime_error("dropout is not supported");
  for (const std::string affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!field<std::string>(model, affix, "").empty()) throw std::runtime_error(affix + " is not supported");
  }
  model.at("vocab").get_to(vocabulary_);
  int rank = 0;
  for (const nlohmann::json& entry : model.at("merges")) {
    const auto joined = entry.is_string() ? entry.get<std::string>() : "";
    const auto left = entry.is_string() ? joined.substr(0, joined.find(' ')) : entry.at(0).get<std::string>();
    const auto right = entry.is_string() ? joined.substr(joined.find(' ') + 1) : entry.at(1).get<std::string>();
    merges_[pair_key(id_of(left), id_of(right))] = {rank++, id_of(left + right)};
  }
}

std::size_t byte_pairs::character_size(char first) {
  return static_cast<std::size_t>(std::max(1, std::countl_one(static_cast<unsigned char>(first))));
}

std::string byte_pairs::fallback_for(unsigned char byte) {
  constexpr std::string_view digits = "0123456789ABCDEF";
  return std::string("<0x") + digits[byte / 16U] + digits[byte % 16U] + '>';
}

token_id byte_pairs::id_of(const std::string& token) const {
  const auto found = vocabulary_.find(token);
  if (found == vocabulary_.end())
    throw std::runtime_error("the tokenizer uses '" + token + "', which is not in its vocabulary");
  return found->second;
}

/// As in Hugging Face's tokenizers: a letter that has no token falls back to its bytes, then to `unk_token`, and
/// otherwise is left out. An unknown letter takes its place only when the next known or unknown one comes.
std::vector<token_id> byte_pairs::letters_of(const std::string& word) const {
  const auto has_token = [&](char byte) {
    return vocabulary_.contains(fallback_for(static_cast<unsigned char>(byte)));
  };
  std::vector<token_id> letters;
  bool is_unknown = false;
  for (std::size_t at = 0; at < word.size(); at += character_size(word[at])) {
    const std::string letter = word.substr(at, character_size(word[at]));
    if (const auto found = vocabulary_.find(letter); found != vocabulary_.end()) {
      if (std::exchange(is_unknown, false)) letters.push_back(id_of(unknown_));
      letters.push_back(found->second);
    } else if (has_byte_fallback_ && std::all_of(letter.begin(), letter.end(), has_token)) {
      for (const char byte : letter) letters.push_back(id_of(fallback_for(static_cast<unsigned char>(byte))));
    } else if (!unknown_.empty()) {
      if (std::exchange(is_unknown, true) && !fuses_unknown_) letters.push_back(id_of(unknown_));
    }
  }
  if (is_unknown) letters.push_back(id_of(unknown_));
  return letters;
}

void byte_pairs::encode(const std::string& word, std::vector<token_id>& tokens) const {
  if (const auto whole = vocabulary_.find(word); whole_words_first_ && whole != vocabulary_.end()) {
    tokens.push_back(whole->second);
    return;
  }

  // Candidates wait by rank, and then leftmost first. One whose parts have since changed is dropped.
  std::vector<token_id> parts = letters_of(word);
  using candidate = std::tuple<int, std::size_t, std::size_t, std::uint64_t>;
  std::priority_queue<candidate, std::vector<candidate>, std::greater<>> candidates;
  const auto consider = [&](std::size_t left) {
    std::size_t right = left + 1;
    while (right < parts.size() && parts[right] == merged_away) ++right;
    if (right == parts.size()) return;
    const auto found = merges_.find(pair_key(parts[left], parts[right]));
    if (found != merges_.end()) candidates.emplace(found->second.rank, left, right, found->first);
  };
  for (std::size_t left = 0; left < parts.size(); ++left) consider(left);

  while (!candidates.empty()) {
    auto [rank, left, right, key] = candidates.top();
    candidates.pop();
    if (pair_key(parts[left], parts[right]) != key) continue;
    parts[left] = merges_.at(key).result;
    parts[right] = merged_away;
    consider(left);
    while (left > 0 && parts[left - 1] == merged_away) --left;
    if (left > 0) consider(left - 1);
  }
  std::erase(parts, merged_away);
  tokens.insert(tokens.end(), parts.begin(), parts.end());
}

}  // namespace llm
