#pragma once

// The steps of a tokenizer.json that come before byte-pair encoding. Each is honoured with all its options, or refused.

#include <array>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace llm {

/// How a vocabulary in SentencePiece's manner spells a space.
inline constexpr std::string_view space_mark = "▁";

/// How a byte-level vocabulary spells each byte.
[[nodiscard]] const std::array<std::string, 256>& byte_letters();

/// The steps of one stage, such as "normalizer", with every `Sequence` flattened.
[[nodiscard]] std::vector<nlohmann::json> steps_of(const nlohmann::json& file, const std::string& stage);

[[noreturn]] void refuse_step(const nlohmann::json& step);

using normalizer = std::function<std::string(const std::string& text)>;
[[nodiscard]] normalizer read_normalizer(const nlohmann::json& step);

/// Appends the words that it makes of `text`, which is not empty. `is_first` if nothing precedes it in the prompt.
using pre_tokenizer = std::function<void(std::string_view text, bool is_first, std::vector<std::string>& words)>;
[[nodiscard]] pre_tokenizer read_pre_tokenizer(const nlohmann::json& step);

}  // namespace llm
