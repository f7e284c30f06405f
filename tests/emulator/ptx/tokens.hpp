#pragma once

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <string_view>

#include "emulator/machine/fault.hpp"

namespace emulator {

/// Reads PTX as words and single marks. A word includes its dots, as in `ld.global.f32` or `%tid.x`.
class tokens {
 public:
  explicit tokens(std::string_view text) : rest_(text) { advance(); }

  /// Empty at the end.
  [[nodiscard]] std::string_view peek() const { return next_; }

  std::string_view take() {
    const std::string_view taken = next_;
    if (taken.empty()) fail("the PTX ends too soon");
    advance();
    return taken;
  }

  bool take_if(std::string_view wanted) {
    if (next_ != wanted) return false;
    advance();
    return true;
  }

  void expect(std::string_view wanted) {
    if (!take_if(wanted)) fail("expected '", wanted, "', and found '", next_, "'");
  }

  /// The text from the next token to `end`, which is not consumed.
  [[nodiscard]] std::string_view up_to(char end) const {
    const std::string_view all(next_.data(), next_.size() + rest_.size());
    return all.substr(0, all.find(end));
  }

  void skip_past(char end) {
    rest_.remove_prefix(std::min(rest_.find(end), rest_.size() - 1) + 1);
    advance();
  }

  [[nodiscard]] bool is_at_number() const { return next_ == "-" || (!next_.empty() && std::isdigit(next_[0]) != 0); }

  /// An integer, or the bits of a float such as 0f3F800000.
  std::uint64_t take_number() {
    const bool is_negative = take_if("-");
    const std::string_view word = take();
    std::string_view digits = word.substr(0, word.size() - (word.ends_with('U') ? 1 : 0));
    int base = digits.starts_with('0') ? 8 : 10;
    if (base == 8 && digits.size() > 2 && std::string_view("xXfFdDbB").find(digits[1]) != std::string_view::npos) {
      base = std::tolower(digits[1]) == 'b' ? 2 : 16;
      digits.remove_prefix(2);
    }
    std::uint64_t value = 0;
    const std::from_chars_result read = std::from_chars(digits.data(), digits.data() + digits.size(), value, base);
    if (read.ptr != digits.data() + digits.size()) fail("unknown form of number: ", word);
    return is_negative ? -value : value;
  }

 private:
  static bool is_in_word(char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '.' || letter == '%' || letter == '$';
  }

  void skip_blanks_and_comments() {
    while (true) {
      rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
      if (!rest_.starts_with("//") && !rest_.starts_with("/*")) return;
      const std::string_view end = rest_[1] == '/' ? "\n" : "*/";
      rest_.remove_prefix(std::min(rest_.find(end, 2), rest_.size() - end.size()) + end.size());
    }
  }

  void advance() {
    skip_blanks_and_comments();
    std::size_t size = 0;
    while (size < rest_.size() && is_in_word(rest_[size])) size += rest_.substr(size + 1).starts_with("::") ? 3U : 1U;
    next_ = rest_.substr(0, std::max<std::size_t>(size, 1));
    rest_.remove_prefix(next_.size());
  }

  std::string_view next_;
  std::string_view rest_;
};

}  // namespace emulator
