#pragma once

#include <filesystem>
#include <map>
#include <stdexcept>
#include <string>

namespace llm {

struct http_request {
  std::string url;
  std::string token;     ///< Or empty. A redirect to another host goes without it.
  long timeout_seconds;  ///< For connecting, and for a transfer that stalls.
};

struct http_reply {
  long status = 0;
  /// Of the reply and its redirects, the last winning. Names are in lower case.
  std::map<std::string, std::string> headers;
};

class http_error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Throws `http_error` if no reply comes.
[[nodiscard]] http_reply http_head(const http_request& request);

/// Tries again after a timeout or a busy server. Throws unless the whole file arrived.
void http_download(const http_request& request, const std::filesystem::path& file);

/// `path` as a part of a URL. Its slashes stay.
[[nodiscard]] std::string url_escaped(const std::filesystem::path& path);

}  // namespace llm
