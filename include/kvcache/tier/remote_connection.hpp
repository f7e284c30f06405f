#pragma once

// sds.h, which this includes, does not say that it is C.
extern "C" {
#include <hiredis/hiredis.h>
}
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "kvcache/core/error.hpp"
#include "kvcache/tier/block_store.hpp"
#include "kvcache/tier/remote_url.hpp"

static_assert(HIREDIS_MAJOR >= 1, "kvcache's remote store needs hiredis 1.0 or later");

namespace kvcache {

struct remote_store_config {
  /// `valkey://[[user]:password@]host[:port][/database]`, or `valkeys://` for TLS; `redis` does as well. For a
  /// cluster, any one node.
  std::string url{};
  /// For connecting, and for each silence of a server.
  std::chrono::milliseconds timeout{1000};
  /// For TLS: the authorities to trust instead of the system's, and a client's own certificate. All are PEM files.
  std::string ca_file{};
  std::string certificate_file{};
  std::string key_file{};
};

namespace detail {

template <auto Free>
struct freed_by {
  template <class T>
  void operator()(T* resource) const noexcept {
    Free(resource);
  }
};

using remote_reply = std::unique_ptr<redisReply, freed_by<freeReplyObject>>;
using tls_context = std::unique_ptr<SSL_CTX, freed_by<SSL_CTX_free>>;

[[nodiscard]] inline std::string_view text_of(const redisReply& reply) noexcept {
  return {reply.str, reply.str != nullptr ? reply.len : 0};
}

[[nodiscard]] inline std::string tls_failure() {
  const char* reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "no answer in time, or no such file";
}

[[nodiscard]] inline tls_context make_tls_context(const remote_store_config& config) {
  tls_context context(SSL_CTX_new(TLS_client_method()));
  require<store_error>(context != nullptr, "cannot set up TLS");
  const auto check = [](int result, const std::string& file) {
    if (result != 1) fail<store_error>("TLS cannot use ", file, ": ", tls_failure());
  };
  SSL_CTX_set_verify(context.get(), SSL_VERIFY_PEER, nullptr);
  SSL_CTX_set_min_proto_version(context.get(), TLS1_2_VERSION);
  if (config.ca_file.empty()) {
    check(SSL_CTX_set_default_verify_paths(context.get()), "the system's certificates");
  } else {
    check(SSL_CTX_load_verify_locations(context.get(), config.ca_file.c_str(), nullptr), config.ca_file);
  }
  if (!config.certificate_file.empty()) {
    const std::string& key = config.key_file.empty() ? config.certificate_file : config.key_file;
    check(SSL_CTX_use_certificate_chain_file(context.get(), config.certificate_file.c_str()), config.certificate_file);
    check(SSL_CTX_use_PrivateKey_file(context.get(), key.c_str(), SSL_FILETYPE_PEM), key);
  }
  return context;
}

/// One server, ready for commands. hiredis speaks the protocol. Few packages have its TLS library, so with TLS its
/// bytes are passed through OpenSSL here. After an exception the connection is of no use.
class remote_connection {
 public:
  remote_connection(const remote_url& url, const std::string& host, int port, std::chrono::milliseconds timeout,
                    SSL_CTX* tls)
      : name_(host + ":" + std::to_string(port)) {
    const timeval limit{timeout.count() / 1000, timeout.count() % 1000 * 1000};
    context_.reset(redisConnectWithTimeout(host.c_str(), port, limit));
    require<store_error>(context_ != nullptr, "out of memory");
    check(context_->err == 0 && redisSetTimeout(context_.get(), limit) == REDIS_OK);
    context_->reader->maxbuf = 0;  // or it would give up its buffer after every large value
    if (tls != nullptr) start_tls(tls, host, url.host);
    if (!url.password.empty())
      expect_success(url.user.empty() ? command{"AUTH", url.password} : command{"AUTH", url.user, url.password});
    if (url.database != 0) expect_success({"SELECT", std::to_string(url.database)});
  }

  using command = std::vector<std::string_view>;

  /// It is sent by `flush`.
  void add(const command& words) {
    std::vector<const char*> starts;
    std::vector<std::size_t> sizes;
    for (const std::string_view word : words) {
      starts.push_back(std::to_address(word.begin()));
      sizes.push_back(word.size());
    }
    check(redisAppendCommandArgv(context_.get(), static_cast<int>(words.size()), starts.data(), sizes.data()) ==
          REDIS_OK);
  }

  void flush() {
    const std::size_t size = sdslen(context_->obuf);
    if (!tls_) {
      for (int is_done = 0; is_done == 0;) check(redisBufferWrite(context_.get(), &is_done) == REDIS_OK);
    } else if (std::size_t written = 0; size > 0) {
      if (SSL_write_ex(tls_.get(), context_->obuf, size, &written) != 1) fail<store_error>(name_, ": ", tls_failure());
      sdsclear(context_->obuf);
    }
  }

  [[nodiscard]] remote_reply receive() {
    for (;;) {
      void* reply = nullptr;
      check(redisGetReplyFromReader(context_.get(), &reply) == REDIS_OK);
      if (reply != nullptr) return remote_reply(static_cast<redisReply*>(reply));
      const ssize_t count = tls_ ? SSL_read(tls_.get(), buffer_.data(), static_cast<int>(buffer_.size()))
                                 : ::read(context_->fd, buffer_.data(), buffer_.size());
      if (count <= 0)
        fail<store_error>(name_, count < 0 && errno == EAGAIN ? ": no answer in time" : ": the connection was lost");
      check(redisReaderFeed(context_->reader, buffer_.data(), static_cast<std::size_t>(count)) == REDIS_OK);
    }
  }

  [[nodiscard]] remote_reply ask(const command& words) {
    add(words);
    flush();
    return receive();
  }

 private:
  void check(bool holds) const {
    if (!holds) fail<store_error>(name_, ": ", &context_->errstr[0]);
  }

  void expect_success(const command& words) {
    const remote_reply reply = ask(words);
    require<store_error>(reply->type != REDIS_REPLY_ERROR, name_, " refused ", words[0], ": ", text_of(*reply));
  }

  /// A cluster names its nodes by address, so a certificate for the URL's host will do for any of them.
  void start_tls(SSL_CTX* tls, const std::string& host, const std::string& url_host) {
    tls_.reset(SSL_new(tls));
    require<store_error>(tls_ && SSL_set_fd(tls_.get(), context_->fd) == 1, "cannot set up TLS");
    X509_VERIFY_PARAM* const rules = SSL_get0_param(tls_.get());
    const bool is_address = std::unique_ptr<ASN1_OCTET_STRING, freed_by<ASN1_OCTET_STRING_free>>(
                                a2i_IPADDRESS(url_host.c_str())) != nullptr;
    std::string server = is_address ? host : url_host;
    if (!is_address) SSL_ctrl(tls_.get(), SSL_CTRL_SET_TLSEXT_HOSTNAME, TLSEXT_NAMETYPE_host_name, server.data());
    require<store_error>(X509_VERIFY_PARAM_set1_ip_asc(rules, server.c_str()) == 1 ||
                             X509_VERIFY_PARAM_set1_host(rules, server.c_str(), 0) == 1,
                         "TLS cannot check the name ", server);
    if (SSL_connect(tls_.get()) != 1) fail<store_error>(name_, ": TLS failed: ", tls_failure());
  }

  std::string name_;
  std::unique_ptr<redisContext, freed_by<redisFree>> context_;
  std::unique_ptr<SSL, freed_by<SSL_free>> tls_;
  std::vector<char> buffer_ = std::vector<char>(std::size_t{1} << 18U);  // hiredis would read 16 KiB at a time
};

}  // namespace detail
}  // namespace kvcache
