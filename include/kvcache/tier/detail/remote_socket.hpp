#pragma once

#if defined(_WIN32)
#pragma push_macro("NOMINMAX")
#undef NOMINMAX
#define NOMINMAX
#include <winsock2.h>
#pragma pop_macro("NOMINMAX")
#else
#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#endif
#include <hiredis/hiredis.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/error.hpp"
#include "kvcache/tier/detail/remote_tls.hpp"

static_assert(HIREDIS_MAJOR >= 1, "kvcache's remote store needs hiredis 1.0 or later");

namespace kvcache::detail {

/// The other end closed or reset the connection, so a new one may work.
class connection_lost : public store_error {
 public:
  using store_error::store_error;
};

/// A TCP connection, with or without TLS, on which every wait has a deadline. hiredis opens the socket, but all reads
/// and writes go through OpenSSL, because few packages of hiredis include its TLS library. After an exception, the
/// connection must be discarded.
class remote_socket {
 public:
  using time_point = std::chrono::steady_clock::time_point;

  remote_socket(const std::string& host, int port, time_point deadline)
      : name_(host + ":" + std::to_string(port)), context_(redisConnectNonBlock(host.c_str(), port)) {
    require<store_error>(context_ != nullptr, "out of memory");
    if (context_->err != 0) fail<store_error>(name_, ": ", &context_->errstr[0]);
    keep_to_this_process();
    wait(POLLOUT, deadline, " to the request for a connection");
    const auto socket = static_cast<int>(context_->fd);
    if (const int error = BIO_sock_error(socket); error != 0)
      fail<store_error>(name_, ": ", std::system_category().message(error));
    BIO_set_tcp_ndelay(socket, 1);
    redisEnableKeepAlive(context_.get());  // so that no firewall forgets an idle connection
    stream_.reset(BIO_new_socket(socket, BIO_NOCLOSE));
    require<store_error>(stream_ != nullptr, "out of memory");
  }
  remote_socket(const remote_socket&) = delete;
  remote_socket& operator=(const remote_socket&) = delete;

  [[nodiscard]] const std::string& name() const noexcept { return name_; }

  /// Performs the TLS handshake. The server's certificate must be for one of `hosts`. The first host that is not an IP
  /// address is sent as the server name (SNI).
  void start_tls(SSL_CTX* context, const std::vector<std::string>& hosts, time_point deadline) {
    BIO* const filter = BIO_new_ssl(context, 1);
    require<store_error>(filter != nullptr, "cannot set up TLS");
    stream_.reset(BIO_push(filter, stream_.release()));
    BIO_get_ssl(filter, &tls_);
    if (const auto named = std::find_if_not(hosts.begin(), hosts.end(), is_ip_address); named != hosts.end())
      SSL_ctrl(tls_, SSL_CTRL_SET_TLSEXT_HOSTNAME, TLSEXT_NAMETYPE_host_name, std::string(*named).data());
    const auto note_request = [](SSL* /*tls*/, void* self) {
      static_cast<remote_socket*>(self)->may_want_certificate_ = true;
      return 1;
    };
    SSL_set_cert_cb(tls_, note_request, this);
    repeat([&] { return static_cast<int>(BIO_do_handshake(filter)); }, deadline, " to the TLS handshake");

    const std::unique_ptr<X509, freed_by<X509_free>> certificate(SSL_get_peer_certificate(tls_));
    std::string tried;
    for (const std::string& host : hosts) {
      if (certificate && is_certificate_for(certificate.get(), host)) return;
      tried += (tried.empty() ? "" : " or ") + host;
    }
    fail<store_error>(name_, ": TLS failed: certificate verify failed: it is not for ", tried, "; see server_name");
  }

  void send(std::string_view bytes, time_point deadline) {
    while (!bytes.empty()) {
      const auto size = static_cast<int>(lesser(bytes.size(), std::size_t{1} << 30U));
      bytes.remove_prefix(repeat([&] { return BIO_write(stream_.get(), bytes.data(), size); }, deadline));
    }
  }

  /// Waits for at least one byte, and returns the part of `buffer` that was filled.
  [[nodiscard]] std::span<const char> receive(std::span<char> buffer, time_point deadline) {
    const std::size_t count =
        repeat([&] { return BIO_read(stream_.get(), buffer.data(), static_cast<int>(buffer.size())); }, deadline);
    may_want_certificate_ = false;
    has_received_ = true;
    return buffer.first(count);
  }

 private:
  /// No child process inherits the socket, and a write to a closed one raises no signal.
  void keep_to_this_process() const noexcept {
#if defined(_WIN32)
    ::SetHandleInformation(reinterpret_cast<HANDLE>(context_->fd), HANDLE_FLAG_INHERIT, 0);
#else
    ::fcntl(context_->fd, F_SETFD, FD_CLOEXEC);
#endif
#if defined(SO_NOSIGPIPE)  // macOS may send SIGPIPE to any thread, so blocking it in this one is not enough
    const int is_on = 1;
    ::setsockopt(context_->fd, SOL_SOCKET, SO_NOSIGPIPE, &is_on, sizeof is_on);
#endif
  }

  void wait(short events, time_point deadline, const char* stage) const {
    pollfd watched{context_->fd, events, 0};
    for (int ready = 0; ready <= 0;) {
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - time_point::clock::now()).count();
      if (left <= 0) fail<store_error>(name_, ": no answer in time", stage);
#if defined(_WIN32)
      ready = ::WSAPoll(&watched, 1, static_cast<int>(left));
#else
      ready = ::poll(&watched, 1, static_cast<int>(left));
#endif
    }
  }

  /// Repeats a non-blocking OpenSSL `call` until it returns a positive result, and waits on the socket between tries.
  std::size_t repeat(const auto& call, time_point deadline, const char* stage = "") {
    for (;;) {
      ERR_clear_error();
      if (const int result = call(); result > 0) return static_cast<std::size_t>(result);
      if (BIO_should_retry(stream_.get()) == 0) fail_with_cause();
      wait(BIO_should_read(stream_.get()) != 0 ? POLLIN : POLLOUT, deadline, stage);
    }
  }

  [[noreturn]] void fail_with_cause() const {
    const std::string reason = tls_failure();
    if (const long verdict = tls_ != nullptr ? SSL_get_verify_result(tls_) : X509_V_OK; verdict != X509_V_OK)
      fail<store_error>(name_, ": TLS failed: ", reason, ": ", X509_verify_cert_error_string(verdict), "; see ca_file");
    const std::string detail = reason.empty() ? "" : " (" + reason + ")";
    // In TLS 1.3 a server rejects a client's certificate after the handshake, and the reset that follows may discard
    // its alert. So the cause is inferred from the server's request for a certificate.
    if (may_want_certificate_ && SSL_get_certificate(tls_) == nullptr)
      fail<store_error>(name_, ": the server wants a client certificate; give a certificate_file", detail);
    if (may_want_certificate_) fail<store_error>(name_, ": the server refused the client certificate", detail);
    const bool may_want_tls = tls_ == nullptr && !has_received_;
    fail<connection_lost>(name_, tls_ != nullptr && !has_received_ ? ": TLS failed" : ": the connection was lost",
                          detail, may_want_tls ? " before any answer; for TLS, use valkeys://" : "");
  }

  std::string name_;
  std::unique_ptr<redisContext, freed_by<redisFree>> context_;
  std::unique_ptr<BIO, freed_by<BIO_free_all>> stream_;
  SSL* tls_ = nullptr;  // owned by `stream_`
  bool may_want_certificate_ = false;
  bool has_received_ = false;
};

}  // namespace kvcache::detail
