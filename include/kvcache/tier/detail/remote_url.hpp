#pragma once

#include <array>
#include <charconv>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/error.hpp"

namespace kvcache::detail {

/// Parses `valkey://[[user]:password@]host[:port][/database][?option=value&...]`. The scheme may also be `redis`, or
/// for TLS `valkeys` or `rediss`. Error messages never quote the URL, since it may hold a password.
struct remote_url {
  bool uses_tls = false;
  std::string user;
  std::string password;
  std::string host;
  int port = 6379;
  int database = 0;
  std::string ca_file;
  std::string certificate_file;
  std::string key_file;
  std::string server_name;

  explicit remote_url(std::string_view url) {
    const std::string_view scheme = url.substr(0, url.find("://"));
    uses_tls = scheme == "valkeys" || scheme == "rediss";
    require(scheme != url && (uses_tls || scheme == "valkey" || scheme == "redis"),
            "a remote store's URL must start with valkey://, valkeys://, redis:// or rediss://");
    url.remove_prefix(scheme.size() + 3);
    if (const std::size_t at = url.substr(0, start_of_query(url)).rfind('@'); at != npos) {
      const std::size_t colon = url.substr(0, at).find(':');
      if (colon != npos) user = decoded(url.substr(0, colon));
      password = decoded(url.substr(0, at).substr(colon + 1));
      url.remove_prefix(at + 1);
    }
    for (std::string_view query = url.substr(lesser(url.find('?'), url.size())); query.size() > 1;) {
      const std::string_view option = query.substr(1, query.find('&', 1) - 1);
      set(option);
      query.remove_prefix(option.size() + 1);
    }
    url = url.substr(0, url.find('?'));
    if (const std::size_t slash = url.find('/'); slash != npos) {
      if (slash + 1 < url.size()) database = number(url.substr(slash + 1), "database", 0, 1 << 20);
      url = url.substr(0, slash);
    }
    if (const std::size_t colon = url.rfind(':'); colon != npos && !url.ends_with(']')) {
      port = number(url.substr(colon + 1), "port", 1, 65535);
      url = url.substr(0, colon);
    }
    host = url.starts_with('[') && url.ends_with(']') ? url.substr(1, url.size() - 2) : url;
    require(!host.empty(), "a remote store's URL must name a host");
  }

 private:
  static constexpr std::size_t npos = std::string_view::npos;

  static constexpr std::array<std::pair<std::string_view, std::string remote_url::*>, 4> options{
      {{"ca_file=", &remote_url::ca_file},
       {"certificate_file=", &remote_url::certificate_file},
       {"key_file=", &remote_url::key_file},
       {"server_name=", &remote_url::server_name}}};

  /// A password and an option's value may both hold `?` and `@`, so only an option's name tells where the query is.
  static std::size_t start_of_query(std::string_view url) {
    for (std::size_t mark = url.find('?'); mark != npos; mark = url.find_first_of("?&", mark + 1)) {
      for (const auto& [name, field] : options) {
        if (url.substr(mark + 1).starts_with(name)) return url.rfind('?', mark);
      }
    }
    return npos;
  }

  void set(std::string_view option) {
    for (const auto& [name, field] : options) {
      if (!option.starts_with(name)) continue;
      this->*field = decoded(option.substr(option.find('=') + 1));
      return;
    }
    fail("in a remote store's URL, the options are ca_file, certificate_file, key_file and server_name");
  }

  static int number(std::string_view text, const char* name, int min_value, int max_value, int base = 10) {
    int value = -1;
    const char* const end = std::to_address(text.end());
    require(std::from_chars(std::to_address(text.begin()), end, value, base).ptr == end && min_value <= value &&
                value <= max_value,
            "in a remote store's URL, the ", name, " must be a number from ", min_value, " to ", max_value);
    return value;
  }

  static std::string decoded(std::string_view text) {
    std::string plain;
    for (std::size_t at = 0; at < text.size(); at += text[at] == '%' ? 3U : 1U)
      plain += text[at] == '%'
                   ? static_cast<char>(number(text.substr(at + 1, 2), "hexadecimal code after a %", 0, 255, 16))
                   : text[at];
    return plain;
  }
};

}  // namespace kvcache::detail
