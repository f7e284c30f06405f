#include <future>

#include "tier/servers.hpp"

namespace test::remote_cases {
namespace {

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

TEST_CASE("a password and an option may both hold a question mark or an at sign") {
  const std::string password = GENERATE("", "pw", "p@w", "p?w", "p@w?a=b&c@", "p/w@?", "&ca_file=");
  const std::string start = "valkeys://" + (password.empty() ? "" : "u:" + password + "@") + "cache:7000/2";
  const std::string file = GENERATE("", "/home/ann@corp.example/ca.pem", "me@corp.example", "a?b@c:1");
  const detail::remote_url url(file.empty() ? start : start + "?ca_file=" + file + "&key_file=" + file);
  CHECK(url.password == password);
  CHECK((url.host == "cache" && url.port == 7000 && url.database == 2));
  CHECK((url.ca_file == file && url.key_file == file));
  CHECK_THROWS_WITH(detail::remote_url(start + "?cert=x&key_file=" + file), ContainsSubstring("the options are"));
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

TEST_CASE("a connection that the server has closed is opened again at once") {
  const server one;
  tiered subject(one.store());
  for (int first = 0; first < 300; first += 100) {
    subject.keep(run_of(40, first));
    REQUIRE(one.ask({"CLIENT", "KILL", "TYPE", "normal"}) != "0");
    subject.flush();
    CHECK(subject.fetch(run_of(40, first)) == 32);
    REQUIRE(one.ask({"CLIENT", "KILL", "TYPE", "normal"}) != "0");
  }
  CHECK(subject.totals().last_error.empty());
}

TEST_CASE("after a failover, writes follow the server's name to the new primary") {
  const server before;
  const server after;
  std::atomic<int> primary = std::stoi(before.port);
  const mock_server name = relay_to(primary);
  tiered subject(remote_store({.url = name.url(), .timeout = 30s}));
  subject.keep(run_of(40), {.time_to_live = 1h});
  const listener nobody;
  REQUIRE(before.ask({"REPLICAOF", "127.0.0.1", std::to_string(nobody.port)}) == "OK");

  subject.keep(run_of(40));
  CHECK(subject.totals().last_error.empty());
  subject.keep(run_of(40, 100));
  CHECK_THAT(subject.totals().last_error, ContainsSubstring("READONLY"));
  subject.flush();
  CHECK(subject.fetch(run_of(40)) == 32);

  primary = std::stoi(after.port);
  subject.keep(run_of(40, 200));
  CHECK(after.ask({"DBSIZE"}) == "2");
  CHECK(subject.totals().errors == 1);
}

TEST_CASE("no child process inherits the socket") {
  const server one;
  tiered subject(one.store());
  subject.keep(run_of(20));
  std::vector<int> flags;
  for (int descriptor = 0; descriptor < 1024; ++descriptor) {
    sockaddr_in peer{};
    socklen_t size = sizeof peer;
    if (::getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &size) == 0 &&
        std::to_string(ntohs(peer.sin_port)) == one.port)
      flags.push_back(::fcntl(descriptor, F_GETFD));
  }
  CHECK(flags == std::vector{FD_CLOEXEC});
}

TEST_CASE("a value that has grown is not read, and is dropped") {
  const server one;
  tiered subject(one.store());
  subject.keep(run_of(100));
  one.ask({"SETRANGE", one.ask({"RANDOMKEY"}), "20000000", "x"});
  subject.flush();
  CHECK(subject.fetch(run_of(100)) < 96);
  CHECK(subject.totals().loaded_blocks == 5);
  CHECK_THAT(subject.totals().last_error, ContainsSubstring("a reply is larger than"));
  CHECK(one.ask({"DBSIZE"}) == "5");
}

/// Answers the request for a slot map as a single server does, and returns what is asked next.
std::string greet(const tcp_socket& client) {
  std::string asked = client.receive();
  if (asked.find("CLUSTER") == std::string::npos) return asked;
  client.send("-ERR no cluster\r\n");
  return client.receive();
}

/// Returns the call's error.
std::string get_from(const listener& server, std::size_t keys, std::size_t bytes, std::chrono::milliseconds timeout) {
  std::promise<std::string> error;
  remote_store store({.url = server.url(), .timeout = timeout});
  store.get(
      std::vector<store_key>(keys, {.most_bytes = bytes}), [](auto...) { return true; },
      [&](const std::string& given) { error.set_value(given); });
  return error.get_future().get();
}

TEST_CASE("the pipeline is bounded by bytes") {
  const auto [bytes, in_flight] = GENERATE(table<std::size_t, std::ptrdiff_t>({{8192, 2048}, {1 << 21, 8}}));
  std::promise<std::ptrdiff_t> commands;
  const mock_server silent([&](const tcp_socket& client) {
    std::ptrdiff_t count = 0;
    for (std::string asked = greet(client); !asked.empty(); asked = client.receive())
      count += std::count(asked.begin(), asked.end(), '*');
    commands.set_value(count);
  });
  CHECK_THAT(get_from(silent, 5000, bytes, 1s), ContainsSubstring("no answer in time"));
  CHECK(commands.get_future().get() == in_flight);
}

TEST_CASE("a reply has a limit in time and in size") {
  const auto [start, filler, cause] = GENERATE(table<std::string, std::string, std::string>({
      {"$8000\r\n", "x", "no answer in time"},
      {"$4000000000\r\n", "x", "a reply is larger than"},
      {"*4000000000\r\n", ":1\r\n", "a reply is larger than"},
      {"", "*1\r\n", "a reply is larger than"},
      {"+", std::string(50'000, 'x'), "a reply is larger than"},
  }));
  const mock_server endless([start = start, filler = filler](const tcp_socket& client) {
    greet(client);
    client.send(start);
    while (client.send(filler)) std::this_thread::sleep_for(5ms);
  });
  CHECK_THAT(get_from(endless, 1, 8192, cause == "no answer in time" ? 1s : 30s), ContainsSubstring(cause));
}

TEST_CASE("a store does not wait for a slow server's other replies when it is destroyed") {
  std::atomic<int> replies = 0;
  const mock_server slow([&](const tcp_socket& client) {
    greet(client);
    for (; client.send(":0\r\n"); ++replies) std::this_thread::sleep_for(20ms);
  });
  std::string error;
  {
    remote_store store({.url = slow.url(), .timeout = 30s});
    store.contains(std::vector<store_key>(3000), [](auto) {}, [&](const std::string& given) { error = given; });
    REQUIRE(comes_true([&] { return replies > 1; }));
  }
  CHECK(error == "the store was closed");
  CHECK(replies < 3000);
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
  cluster<3> nodes;
  check_store(nodes[0].store());
  for (const std::size_t index : {0U, 1U, 2U}) nodes[index].ask({"FLUSHALL"});

  tiered subject(nodes[0].store());
  subject.keep(run_of(600));
  for (const std::size_t index : {0U, 1U, 2U}) CHECK(nodes[index].ask({"DBSIZE"}) != "0");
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

  // Another node takes the slots over, as a replica would, before the first store has noticed the death.
  REQUIRE(nodes[0].ask({"CLUSTER", "DELSLOTSRANGE", "10922", "16383"}) == "OK");
  REQUIRE(nodes[0].ask({"CLUSTER", "ADDSLOTSRANGE", "10922", "16383"}) == "OK");
  subject.keep(run_of(600, 2000));
  subject.flush();
  CHECK(subject.fetch(run_of(600, 2000)) == 592);
  CHECK(subject.totals().last_error.empty());
}

}  // namespace
}  // namespace test::remote_cases
