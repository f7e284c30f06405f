#pragma once

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <memory>
#include <string>
#include <system_error>

#include "kvcache/core/error.hpp"
#include "kvcache/tier/block_store.hpp"

namespace kvcache::detail {

template <auto Free>
struct freed_by {
  template <class T>
  void operator()(T* resource) const noexcept {
    Free(resource);
  }
};

using tls_context = std::unique_ptr<SSL_CTX, freed_by<SSL_CTX_free>>;

/// Returns the text of this thread's first OpenSSL error, or an empty string, and clears the error queue.
[[nodiscard]] inline std::string tls_failure() {
  const unsigned long code = ERR_get_error();
  ERR_clear_error();
  if (ERR_GET_LIB(code) == ERR_LIB_SYS) return std::system_category().message(ERR_GET_REASON(code));
  const char* const reason = code == 0 ? nullptr : ERR_reason_error_string(code);
  return reason != nullptr ? reason : "";
}

/// Each argument is the path of a PEM file, or empty. If `key` is empty, the key is read from the certificate's file.
[[nodiscard]] inline tls_context make_tls_context(const std::string& authorities, const std::string& certificate,
                                                  const std::string& key) {
  require(key.empty() || !certificate.empty(), "a remote store's key_file needs a certificate_file");
  tls_context context(SSL_CTX_new(TLS_client_method()));
  require<store_error>(context != nullptr, "cannot set up TLS");
  ERR_clear_error();
  const auto check = [](int result, const char* role, const std::string& file) {
    if (result != 1) fail<store_error>("TLS cannot use ", role, file, ": ", tls_failure());
  };
  SSL_CTX_set_verify(context.get(), SSL_VERIFY_PEER, nullptr);
  SSL_CTX_set_min_proto_version(context.get(), TLS1_2_VERSION);
  if (authorities.empty()) {
    check(SSL_CTX_set_default_verify_paths(context.get()), "the system's authorities", {});
  } else {
    check(SSL_CTX_load_verify_locations(context.get(), authorities.c_str(), nullptr), "the authorities in ",
          authorities);
  }
  if (certificate.empty()) return context;

  // Refuse an encrypted key. Without this callback, OpenSSL would prompt for its passphrase on the terminal.
  SSL_CTX_set_default_passwd_cb(context.get(), [](char*, int, int, void* is_encrypted) {
    *static_cast<bool*>(is_encrypted) = true;
    return -1;
  });
  bool is_encrypted = false;
  SSL_CTX_set_default_passwd_cb_userdata(context.get(), &is_encrypted);
  check(SSL_CTX_use_certificate_chain_file(context.get(), certificate.c_str()), "the certificate in ", certificate);
  const std::string& key_file = key.empty() ? certificate : key;
  const int result = SSL_CTX_use_PrivateKey_file(context.get(), key_file.c_str(), SSL_FILETYPE_PEM);
  SSL_CTX_set_default_passwd_cb_userdata(context.get(), nullptr);
  if (is_encrypted) fail<store_error>("TLS cannot use the key in ", key_file, ": it has a passphrase");
  check(result, "a key from ", key_file);
  check(SSL_CTX_check_private_key(context.get()), "the key in ", key_file);
  return context;
}

[[nodiscard]] inline bool is_ip_address(const std::string& host) {
  return std::unique_ptr<ASN1_OCTET_STRING, freed_by<ASN1_OCTET_STRING_free>>(a2i_IPADDRESS(host.c_str())) != nullptr;
}

[[nodiscard]] inline bool is_certificate_for(X509* certificate, const std::string& host) {
  if (is_ip_address(host)) return X509_check_ip_asc(certificate, host.c_str(), 0) == 1;
  // OpenSSL treats a name that begins with a dot as a wildcard for all its subdomains, so such a name is refused.
  return !host.starts_with('.') && X509_check_host(certificate, host.data(), host.size(), 0, nullptr) == 1;
}

}  // namespace kvcache::detail
