#pragma once

#include <concepts>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/error.hpp"
#include "kvcache/core/visibility.hpp"

namespace kvcache {
namespace detail {
/// Positions are 32-bit. The margin lets kernels round one up without overflow.
inline constexpr int longest_sequence = 2'000'000'000;
}  // namespace detail

/// Says which tokens a layer needs, so that the manager can free the blocks of all others. The type is empty, or has
/// `tokens` as its only member.
///
/// With `static constexpr bool is_cached = false`, the layer's blocks are never given to another request. Its `tokens`
/// must then be 1, and prefix hits end on a block's boundary.
template <class Rule>
concept keep_policy = requires(const Rule rule, std::int32_t position) {
  // Tells rules apart, in stored keys too.
  { Rule::name } -> std::convertible_to<std::string_view>;
  // The most tokens that one query needs, its own included. 0 means that every query needs all.
  { rule.tokens } -> std::convertible_to<std::int32_t>;
  // The first position that the query at `position` needs. It never decreases as `position` grows.
  { rule.first_needed(position) } noexcept -> std::same_as<std::int32_t>;
  // What `attend` reads, which must lie within that.
  { rule.span() } -> std::same_as<attention_span>;
};

/// Full attention: the layer keeps every token.
struct keep_all {
  static constexpr std::string_view name = "all";
  static constexpr std::int32_t tokens = 0;

  [[nodiscard]] static constexpr std::int32_t first_needed(std::int32_t /*position*/) noexcept { return 0; }
  [[nodiscard]] static constexpr attention_span span() noexcept { return {}; }
};
static_assert(keep_policy<keep_all>);

/// Holds any `keep_policy`, as a value.
class keep_rule {
 public:
  /// `keep_all`.
  constexpr keep_rule() = default;

  template <keep_policy Rule>
  constexpr keep_rule(Rule rule)
      : name_(Rule::name), first_needed_(first_needed_by<Rule>), span_(rule.span()), tokens_(rule.tokens) {
    static_assert(std::is_empty_v<Rule> || sizeof(Rule) == sizeof(tokens_), "a keep rule's only member is `tokens`");
    detail::require(std::is_empty_v<Rule> || (0 < tokens_ && tokens_ <= detail::longest_sequence), "a ", name_, " (",
                    tokens_, ") must be between 1 and ", detail::longest_sequence, " tokens");
    if constexpr (requires { Rule::is_cached; }) is_cached_ = Rule::is_cached;
    detail::require(is_cached_ || tokens_ == 1, "the keep rule ", name_, " is not cached, so its tokens (", tokens_,
                    ") must be 1");
  }

  [[nodiscard]] constexpr std::string_view name() const noexcept { return name_; }
  [[nodiscard]] constexpr std::int32_t tokens() const noexcept { return tokens_; }
  [[nodiscard]] constexpr attention_span span() const noexcept { return span_; }
  [[nodiscard]] constexpr bool is_cached() const noexcept { return is_cached_; }
  [[nodiscard]] constexpr std::int32_t first_needed(std::int32_t position) const noexcept {
    return tokens_ == 0 ? 0 : first_needed_(tokens_, position);
  }

  /// The position of the first query that needs no token before `end`, or INT32_MAX if there is none.
  [[nodiscard]] constexpr std::int32_t first_query_past(std::int32_t end) const noexcept {
    if (tokens_ == 0) return INT32_MAX;
    auto high = static_cast<std::int32_t>(detail::lesser(std::int64_t{end} + tokens_ - 1, INT32_MAX));
    // The search starts at the top, where a sliding window's answer is.
    for (std::int32_t low = end, middle = high - 1; low < high; middle = low + (high - low) / 2) {
      if (first_needed(middle) >= end) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return high;
  }

  friend constexpr bool operator==(const keep_rule& a, const keep_rule& b) noexcept {
    return a.tokens_ == b.tokens_ && a.name_ == b.name_;
  }

 private:
  template <class Rule>
  static constexpr std::int32_t first_needed_by([[maybe_unused]] std::int32_t tokens, std::int32_t position) noexcept {
    if constexpr (std::is_empty_v<Rule>) {
      return Rule().first_needed(position);
    } else {
      Rule rule{};
      rule.tokens = tokens;
      return rule.first_needed(position);
    }
  }

  std::string_view name_ = keep_all::name;
  std::int32_t (*first_needed_)(std::int32_t, std::int32_t) noexcept = nullptr;
  attention_span span_;
  std::int32_t tokens_ = 0;
  bool is_cached_ = true;
};

}  // namespace kvcache
