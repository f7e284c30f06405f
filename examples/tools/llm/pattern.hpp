#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

struct pcre2_real_code_8;

namespace llm {

/// A Unicode regular expression, on PCRE2. Matching throws if the text is not UTF-8.
class pattern {
 public:
  struct piece {
    std::string_view text;
    bool is_match;
  };

  static constexpr const char* matches_nothing = R"(\A(*FAIL))";

  explicit pattern(const std::string& expression);

  /// The expression that matches exactly `text`.
  [[nodiscard]] static std::string escape(std::string_view text);

  /// Cuts `text` into its matches and the gaps between them. No piece is empty, but an empty match cuts too.
  [[nodiscard]] std::vector<piece> split(std::string_view text) const;
  [[nodiscard]] std::optional<std::string_view> find(std::string_view text) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

/// Replaces every `from`, which is not empty.
[[nodiscard]] std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

}  // namespace llm
