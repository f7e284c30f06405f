#pragma once

#include <arpa/inet.h>
#include <sys/socket.h>

#include <array>
#include <kvcache/tier/remote_store.hpp>

#include "tier/support.hpp"

namespace test::remote_cases {

using namespace kvcache;
using words = std::vector<std::string>;

/// Listens on a free port of the loopback interface, and never answers.
struct listener {
  detail::open_file socket{::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  int port = 0;

  listener() {
    sockaddr_in address{.sin_family = AF_INET, .sin_port = 0, .sin_addr = {htonl(INADDR_LOOPBACK)}, .sin_zero = {}};
    socklen_t size = sizeof address;
    REQUIRE(::bind(socket.descriptor(), reinterpret_cast<sockaddr*>(&address), size) == 0);
    ::listen(socket.descriptor(), 8);
    ::getsockname(socket.descriptor(), reinterpret_cast<sockaddr*>(&address), &size);
    port = ntohs(address.sin_port);
  }
};

inline std::string free_port() { return std::to_string(listener().port); }

struct server {
  scratch_folder folder;
  std::string port = free_port();
  child_process process;

  explicit server(const words& more = {}) : process(command(more)) {
    REQUIRE(comes_true([&] { return !ask({"PING"}).empty(); }));
  }

  [[nodiscard]] words command(const words& more) const {
    words all{"valkey-server", "--bind",    "127.0.0.1", "--port", port, "--save", "",
              "--dir",         folder.path, "--logfile", "log"};
    all.insert(all.end(), more.begin(), more.end());
    return all;
  }

  [[nodiscard]] std::string url(const std::string& login = "") const {
    return "valkey://" + login + "127.0.0.1:" + port;
  }
  [[nodiscard]] remote_store store() const { return remote_store({.url = url(), .timeout = 30s}); }

  // NOLINTNEXTLINE(modernize-use-nodiscard)
  std::string ask(const words& asked) const {
    try {
      const detail::remote_url address(url());
      const auto reply = detail::remote_connection(address, address.host, address.port, 30s, nullptr)
                             .ask({asked.begin(), asked.end()});
      return reply->type == REDIS_REPLY_INTEGER ? std::to_string(reply->integer) : std::string(detail::text_of(*reply));
    } catch (const store_error&) {
      return "";
    }
  }
};

struct cluster {
  static words node() {
    return {"--cluster-enabled", "yes", "--cluster-port", free_port(), "--cluster-require-full-coverage", "no"};
  }
  std::array<words, 3> options{node(), node(), node()};
  std::array<server, 3> nodes{server(options[0]), server(options[1]), server(options[2])};

  cluster() {
    for (std::size_t index = 0; index < 3; ++index) {
      nodes[index].ask({"CLUSTER", "SET-CONFIG-EPOCH", std::to_string(index + 1)});
      nodes[index].ask(
          {"CLUSTER", "ADDSLOTSRANGE", std::to_string(index * 16384 / 3), std::to_string((index + 1) * 16384 / 3 - 1)});
    }
    for (std::size_t index = 0; index < 3; ++index)
      nodes[(index + 1) % 3].ask({"CLUSTER", "MEET", "127.0.0.1", nodes[index].port, options[index][3]});
    for (const server& each : nodes) {
      REQUIRE(comes_true([&] {
        const std::string state = each.ask({"CLUSTER", "INFO"});
        return state.starts_with("cluster_state:ok") && state.find("cluster_slots_ok:16384") != std::string::npos;
      }));
    }
  }
};

TEST_CASE("a server is a store, which drops a damaged value and renews a time to live") {
  const server one;
  check_store(one.store());
  one.ask({"FLUSHALL"});
  tiered subject(one.store());
  subject.keep(run_of(20), {.time_to_live = 1h});
  const std::string key = one.ask({"RANDOMKEY"});
  one.ask({"PEXPIRE", key, "60000"});
  subject.keep(run_of(20));
  CHECK(std::stoi(one.ask({"TTL", key})) > 3000);

  one.ask({"SETRANGE", key, "100", "damage"});
  subject.flush();
  CHECK(subject.fetch(run_of(20)) == 0);
  CHECK_THAT(subject.totals().last_error, ContainsSubstring("checksum"));
  CHECK(one.ask({"DBSIZE"}) == "0");

  one.ask({"CONFIG", "SET", "maxmemory", "1"});
  subject.keep(run_of(20));
  CHECK_THAT(subject.totals().last_error, ContainsSubstring("OOM"));
}

TEST_CASE("a password is sent, and is in no message") {
  const server one({"--requirepass", "se/cr@t"});
  check_store(remote_store({.url = one.url("default:se%2Fcr@t@") + "/3", .timeout = 30s}));
  tiered stranger(remote_store({.url = one.url(":hunter2@"), .timeout = 30s}));
  CHECK(stranger.fetch(run_of(20)) == 0);
  CHECK_THAT(stranger.totals().last_error,
             ContainsSubstring("refused AUTH: WRONGPASS") && !ContainsSubstring("hunter2"));
  CHECK_THROWS_WITH(remote_store({.url = "valkey://:hunter2@host:http"}),
                    "in a remote store's URL, the port must be a number from 1 to 65535");
  CHECK_THROWS_WITH(remote_store({.url = "127.0.0.1:6379"}), ContainsSubstring("must start with valkey://"));
}

TEST_CASE("TLS checks the server's authority and name, and can prove the client's") {
  const scratch_folder keys;
  const std::string key = keys.path / "key.pem";
  const std::string certificate = keys.path / "certificate.pem";
  REQUIRE(child_process({"openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test", "-addext",
                         "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate})
              .wait() == 0);
  const std::string port = free_port();
  const server one(
      {"--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-ca-cert-file", certificate});
  check_store(remote_store({"valkeys://127.0.0.1:" + port, 30s, certificate, certificate, key}));

  for (const auto& [host, authority] : {std::pair("localhost", certificate), std::pair("127.0.0.1", std::string())}) {
    tiered doubter(remote_store({"rediss://" + std::string(host) + ":" + port, 30s, authority, certificate, key}));
    CHECK(doubter.fetch(run_of(70, 200)) == 0);
    CHECK_THAT(doubter.totals().last_error, ContainsSubstring("certificate verify failed"));
  }
}

TEST_CASE("a server that accepts and never answers costs a miss and an error") {
  const listener silent;
  const std::string scheme = GENERATE("valkey", "valkeys");
  tiered subject(remote_store({.url = scheme + "://127.0.0.1:" + std::to_string(silent.port), .timeout = 50ms}));
  CHECK(subject.fetch(run_of(40)) == 0);
  subject.keep(run_of(40));
  CHECK(subject.totals().errors >= 2);
  CHECK_THAT(subject.totals().last_error, ContainsSubstring("no answer in time"));
  CHECK(subject.cache.statistics().used_blocks == 0);
}

/// Kills a node as the first value arrives.
struct saboteur : remote_store {
  server* victim;

  void get(std::vector<store_key> keys, store_reader read, store_done done) {
    remote_store::get(
        std::move(keys),
        [victim = victim, read = std::move(read)](std::size_t index, std::span<const std::byte> bytes) {
          victim->process.kill();
          return read(index, bytes);
        },
        std::move(done));
  }
};

TEST_CASE("a cluster is a store, through a slot's migration and a node's death") {
  cluster three;
  auto& nodes = three.nodes;
  check_store(nodes[0].store());
  for (const server& each : nodes) each.ask({"FLUSHALL"});

  tiered subject(nodes[0].store());
  subject.keep(run_of(600));
  for (const server& each : nodes) CHECK(each.ask({"DBSIZE"}) != "0");
  const std::string key = nodes[0].ask({"RANDOMKEY"});
  const std::string slot = nodes[0].ask({"CLUSTER", "KEYSLOT", key});
  CHECK(slot == std::to_string(detail::slot_of(key)));
  const std::string target = nodes[1].ask({"CLUSTER", "MYID"});
  nodes[1].ask({"CLUSTER", "SETSLOT", slot, "IMPORTING", nodes[0].ask({"CLUSTER", "MYID"})});
  nodes[0].ask({"CLUSTER", "SETSLOT", slot, "MIGRATING", target});
  REQUIRE(nodes[0].ask({"MIGRATE", "127.0.0.1", nodes[1].port, key, "0", "30000"}) == "OK");
  for (const char* redirect : {"ASK ", "MOVED "}) {
    REQUIRE(nodes[0].ask({"GET", key}).starts_with(redirect));
    subject.flush();
    CHECK(subject.fetch(run_of(600)) == 592);
    for (const std::size_t index : {1U, 0U}) nodes[index].ask({"CLUSTER", "SETSLOT", slot, "NODE", target});
  }
  CHECK(subject.totals().last_error.empty());

  tiered unlucky(saboteur{nodes[0].store(), &nodes[2]});
  CHECK(unlucky.fetch(run_of(600)) < 592);
  CHECK(unlucky.totals().errors == 1);
  CHECK(unlucky.is_right(run_of(600)));
  unlucky.keep(run_of(600, 1000));
  CHECK(unlucky.cache.statistics().used_blocks == 0);
}

}  // namespace test::remote_cases
