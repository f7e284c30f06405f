#include "llm/http.hpp"

#include <curl/curl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <sstream>
#include <system_error>
#include <thread>

namespace llm {
namespace {

constexpr int max_retries = 3;

class transfer {
 public:
  explicit transfer(const http_request& request) {
    if (!handle_) throw std::runtime_error("libcurl could not start");
    set(CURLOPT_ERRORBUFFER, cause_.data());
    set(CURLOPT_URL, request.url.c_str());
    set(CURLOPT_USERAGENT, "kvcache");
    set(CURLOPT_FOLLOWLOCATION, 1L);
    set(CURLOPT_MAXREDIRS, 20L);
    set(CURLOPT_CONNECTTIMEOUT, request.timeout_seconds);
    set(CURLOPT_LOW_SPEED_TIME, request.timeout_seconds);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    if (!request.token.empty()) {
      set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      set(CURLOPT_XOAUTH2_BEARER, request.token.c_str());
    }
    // Unlike the curl program, libcurl does not read these itself.
    set_from("SSL_CERT_DIR", CURLOPT_CAPATH);
    set_from("SSL_CERT_FILE", CURLOPT_CAINFO);
    set_from("CURL_CA_BUNDLE", CURLOPT_CAINFO);
  }

  template <class Value>
  void set(CURLoption option, Value value) {
    if (const CURLcode result = curl_easy_setopt(handle_.get(), option, value); result != CURLE_OK)
      throw std::runtime_error(std::string("libcurl refused an option: ") + curl_easy_strerror(result));
  }

  [[nodiscard]] CURLcode perform() { return curl_easy_perform(handle_.get()); }
  [[nodiscard]] std::string cause() const { return cause_.data(); }
  [[nodiscard]] long status() const {
    long status = 0;
    curl_easy_getinfo(handle_.get(), CURLINFO_RESPONSE_CODE, &status);
    return status;
  }

 private:
  void set_from(const char* variable, CURLoption option) {
    if (const char* value = std::getenv(variable); value != nullptr && *value != '\0') set(option, value);
  }

  std::array<char, CURL_ERROR_SIZE> cause_{};
  std::unique_ptr<CURL, void (*)(CURL*)> handle_{curl_easy_init(), curl_easy_cleanup};
};

std::size_t take_header(const char* line, std::size_t /*one*/, std::size_t size, void* reply) {
  std::istringstream words(std::string(line, size));
  std::string name;
  std::string value;
  std::getline(words, name, ':') >> value;
  std::transform(name.begin(), name.end(), name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  static_cast<http_reply*>(reply)->headers[name] = value;
  return size;
}

int show_progress(void* /*context*/, curl_off_t total, curl_off_t done, curl_off_t /*to_send*/, curl_off_t /*sent*/) {
  if (total > 0) std::cerr << std::to_string(100 * done / total) + "%\r";
  return 0;
}

}  // namespace

http_reply http_head(const http_request& request) {
  http_reply reply;
  transfer head(request);
  head.set(CURLOPT_NOBODY, 1L);
  head.set(CURLOPT_HEADERFUNCTION, take_header);
  head.set(CURLOPT_HEADERDATA, &reply);
  if (head.perform() != CURLE_OK) throw http_error("could not download " + request.url + ": " + head.cause());
  reply.status = head.status();
  return reply;
}

void http_download(const http_request& request, const std::filesystem::path& file) {
  for (int retries = 0;; ++retries) {
    const std::unique_ptr<std::FILE, int (*)(std::FILE*)> output(std::fopen(file.c_str(), "wb"), std::fclose);
    if (!output) throw std::system_error(errno, std::generic_category(), "cannot write " + file.string());
    transfer get(request);
    get.set(CURLOPT_WRITEDATA, output.get());
    get.set(CURLOPT_FAILONERROR, 1L);
    get.set(CURLOPT_XFERINFOFUNCTION, show_progress);
    get.set(CURLOPT_NOPROGRESS, ::isatty(STDERR_FILENO) != 0 ? 0L : 1L);
    const CURLcode result = get.perform();
    if (std::fflush(output.get()) != 0 || std::ferror(output.get()) != 0)
      throw std::system_error(errno, std::generic_category(), "cannot write " + file.string());
    if (result == CURLE_OK) return;

    const bool may_pass = result == CURLE_OPERATION_TIMEDOUT || get.status() == 429 || get.status() >= 500;
    if (!may_pass || retries == max_retries) throw http_error("could not download " + request.url + ": " + get.cause());
    std::this_thread::sleep_for(std::chrono::seconds(1 << retries));
  }
}

std::string url_escaped(const std::filesystem::path& path) {
  std::string escaped;
  for (const std::filesystem::path& part : path) {
    const std::unique_ptr<char, void (*)(void*)> text(curl_easy_escape(nullptr, part.c_str(), 0), curl_free);
    if (!text) throw std::bad_alloc();
    escaped.append(escaped.empty() ? "" : "/").append(text.get());
  }
  return escaped;
}

}  // namespace llm
