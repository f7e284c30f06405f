#pragma once

#include <concepts>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include "kvcache/core/detail/compiler.hpp"

namespace kvcache {

/// A call broke a rule that the message names. The call changed nothing. A build without exceptions prints
/// the message and aborts.
class usage_error : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

namespace detail {

/// Throws `error`. In a build without exceptions, prints its message and aborts.
template <class Error>
[[noreturn]] void throw_or_abort(const Error& error) {
#ifdef __cpp_exceptions
  throw error;
#else
  std::fprintf(stderr, "kvcache: %s\n", error.what());
  std::abort();
#endif
}

[[KVCACHE_NOINLINE]] inline void append(std::string& message, std::string_view text) { message += text; }
[[KVCACHE_NOINLINE]] inline void append_number(std::string& message, bool is_negative, unsigned long long bits) {
  if (is_negative) append(message, "-");
  append(message, std::to_string(is_negative ? 0 - bits : bits));
}
template <std::integral Number>
void append(std::string& message, Number number) {
  append_number(message, std::is_signed_v<Number> && static_cast<long long>(number) < 0,
                static_cast<unsigned long long>(number));
}

/// The names, with commas between them.
[[nodiscard]] std::string joined(const auto& names) {
  std::string list;
  for (const std::string_view name : names) list.append(list.empty() ? "" : ", ").append(name);
  return list;
}

template <class Error = usage_error, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::string message;
  (append(message, parts), ...);
  throw_or_abort(Error(message));
}

/// Unless `holds`, throws an `Error` whose message is `parts` joined together. A check that passes allocates nothing.
template <class Error = usage_error, class... Parts>
constexpr void require(bool holds, Parts... parts) {  // NOLINT(performance-unnecessary-value-param): mostly numbers
  if (!holds) [[unlikely]] {
    fail<Error>(parts...);
  }
}

template <std::integral Number>
constexpr void require_between(const char* name, Number value, std::type_identity_t<Number> min_value,
                               std::type_identity_t<Number> max_value) {
  require(min_value <= value && value <= max_value, name, " (", value, ") must be between ", min_value, " and ",
          max_value);
}

}  // namespace detail
}  // namespace kvcache
