#include "tier/servers.hpp"

namespace test::remote_cases {
namespace {

/// A certificate that is its own authority.
struct credentials {
  scratch_folder folder;
  std::string key = folder.path / "key.pem";
  std::string certificate = folder.path / "certificate.pem";
  std::string port = free_port();

  explicit credentials(const std::string& name) {
    child_process openssl({"openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=for " + name,
                           "-addext", "subjectAltName=" + name, "-keyout", key, "-out", certificate});
    REQUIRE(openssl.wait() == 0);
  }

  /// For a server that also asks its clients for this certificate.
  [[nodiscard]] words options(words more = {}) const {
    more.insert(more.end(), {"--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key,
                             "--tls-ca-cert-file", certificate});
    return more;
  }
  [[nodiscard]] std::string url(const std::string& host = "127.0.0.1") const {
    return "valkeys://" + host + ":" + port;
  }
};

std::string error_with(const remote_store_config& config) {
  tiered subject{remote_store(config)};
  CHECK(subject.fetch(run_of(70, 200)) == 0);
  return subject.totals().last_error;
}

TEST_CASE("TLS checks the server's authority and name, proves the client's, and names the cause of a failure") {
  const credentials own("IP:127.0.0.1");
  const credentials stranger("DNS:stranger.test");
  const server one(own.options({"--tls-protocols", GENERATE("TLSv1.2", "TLSv1.3")}));
  check_store(remote_store({own.url(), 30s, own.certificate, own.certificate, own.key}));

  tiered by_url(remote_store(
      {own.url() + "/0?ca_file=" + own.certificate + "&certificate_file=" + own.certificate + "&key_file=" + own.key,
       30s}));
  CHECK(by_url.fetch(run_of(70, 200)) == 64);
  one.ask({"CLIENT", "KILL", "TYPE", "normal"});
  by_url.flush();
  CHECK(by_url.fetch(run_of(70, 200)) == 64);

  CHECK_THAT(error_with({own.url("localhost"), 30s, own.certificate, own.certificate, own.key}),
             ContainsSubstring("certificate verify failed: it is not for localhost"));
  CHECK_THAT(error_with({own.url(), 30s, "", own.certificate, own.key}),
             ContainsSubstring("certificate verify failed: self"));
  CHECK_THAT(error_with({own.url(), 30s, own.certificate}), ContainsSubstring("the server wants a client certificate"));
  CHECK_THAT(error_with({own.url(), 30s, own.certificate, stranger.certificate, stranger.key}),
             ContainsSubstring("the server refused the client certificate"));
  CHECK_THAT(error_with({"valkey://127.0.0.1:" + own.port, 30s}), ContainsSubstring("for TLS, use valkeys://"));
  CHECK_THAT(error_with({"valkey://127.0.0.1:" + free_port(), 30s}), ContainsSubstring("Connection refused"));
}

TEST_CASE("a file that TLS cannot use is named, with the cause") {
  const credentials own("IP:127.0.0.1");
  const credentials other("DNS:other.test");
  const std::string locked = own.folder.path / "locked.pem";
  REQUIRE(
      child_process({"openssl", "pkey", "-in", own.key, "-aes128", "-passout", "pass:word", "-out", locked}).wait() ==
      0);
  CHECK_THROWS_WITH(remote_store({own.url(), 1s, own.key + ".gone"}), ContainsSubstring(".gone: No such file"));
  CHECK_THROWS_WITH(remote_store({own.url(), 1s, "", own.certificate, other.key}), ContainsSubstring("mismatch"));
  CHECK_THROWS_WITH(remote_store({own.url(), 1s, "", own.certificate, locked}), ContainsSubstring("has a passphrase"));
  CHECK_THROWS_WITH(remote_store({own.url() + "?cert=x"}), ContainsSubstring("the options are ca_file"));
  CHECK_THROWS_WITH(remote_store({"valkey://127.0.0.1?ca_file=x"}), ContainsSubstring("need a URL for TLS"));
}

TEST_CASE("the nodes of a cluster may each have a certificate for the name that they announce") {
  const credentials first("DNS:first.test");
  const credentials second("DNS:localhost");
  const std::string authorities = first.folder.path / "both.pem";
  std::ofstream(authorities) << read_file(first.certificate) << read_file(second.certificate);
  const std::string endpoints = GENERATE("ip", "hostname");
  cluster<2> nodes({first.options({"--tls-auth-clients", "no", "--cluster-preferred-endpoint-type", endpoints}),
                    second.options({"--tls-auth-clients", "no", "--cluster-announce-hostname", "localhost"})});
  REQUIRE(comes_true([&] { return nodes[0].ask({"CLUSTER", "NODES"}).find("localhost") != std::string::npos; }));

  check_store(remote_store({.url = first.url(), .timeout = 30s, .ca_file = authorities, .server_name = "first.test"}));
  CHECK(nodes[1].ask({"DBSIZE"}) != "0");
  CHECK_THAT(error_with({first.url(), 30s, authorities}), ContainsSubstring("it is not for 127.0.0.1"));
}

}  // namespace
}  // namespace test::remote_cases
