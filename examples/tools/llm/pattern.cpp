#include "llm/pattern.hpp"

#include <pcre2.h>

#include <array>
#include <cctype>
#include <cstdint>
#include <stdexcept>

namespace llm {
namespace {

std::string message_of(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

}  // namespace

pattern::pattern(const std::string& expression) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_ = {pcre2_compile(reinterpret_cast<PCRE2_SPTR>(expression.data()), expression.size(),
                         PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &offset, nullptr),
           pcre2_code_free};
  if (!code_) throw std::runtime_error("bad regular expression " + expression + ": " + message_of(error));
}

std::string pattern::escape(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    if (std::ispunct(static_cast<unsigned char>(letter)) != 0) escaped += '\\';
    escaped += letter;
  }
  return escaped;
}

std::vector<pattern::piece> pattern::split(std::string_view text) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                  pcre2_match_data_free);
  std::vector<piece> pieces;
  std::size_t done = 0;
  for (std::uint32_t options = PCRE2_NOTEMPTY_ATSTART; done < text.size(); options |= PCRE2_NO_UTF_CHECK) {
    const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), done, options,
                                   match.get(), nullptr);
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) throw std::runtime_error("the text cannot be read: " + message_of(result));
    const PCRE2_SIZE* span = pcre2_get_ovector_pointer(match.get());
    if (span[0] > done) pieces.push_back({text.substr(done, span[0] - done), false});
    if (span[1] > span[0]) pieces.push_back({text.substr(span[0], span[1] - span[0]), true});
    done = span[1];
  }
  if (done < text.size()) pieces.push_back({text.substr(done), false});
  return pieces;
}

std::optional<std::string_view> pattern::find(std::string_view text) const {
  for (const piece& found : split(text)) {
    if (found.is_match) return found.text;
  }
  return std::nullopt;
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string replaced;
  for (auto at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    replaced.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return replaced.append(text);
}

}  // namespace llm
