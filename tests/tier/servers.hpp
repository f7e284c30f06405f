#pragma once

// Real servers, for the length of a test.

#include <array>
#include <kvcache/tier/remote_store.hpp>

#include "tier/loopback.hpp"
#include "tier/support.hpp"

namespace test::remote_cases {

using namespace kvcache;
using words = std::vector<std::string>;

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

template <std::size_t Size>
struct cluster {
  std::array<std::string, Size> bus_ports;
  std::array<std::optional<server>, Size> nodes;

  /// With more options for each node.
  explicit cluster(const std::array<words, Size>& more = {}) {
    for (std::size_t index = 0; index < Size; ++index) {
      words options = more[index];
      options.insert(options.end(), {"--cluster-enabled", "yes", "--cluster-port", bus_ports[index] = free_port(),
                                     "--cluster-require-full-coverage", "no"});
      const server& node = nodes[index].emplace(options);
      node.ask({"CLUSTER", "SET-CONFIG-EPOCH", std::to_string(index + 1)});
      node.ask({"CLUSTER", "ADDSLOTSRANGE", std::to_string(index * 16384 / Size),
                std::to_string((index + 1) * 16384 / Size - 1)});
    }
    for (std::size_t index = 0; index < Size; ++index)
      (*this)[(index + 1) % Size].ask({"CLUSTER", "MEET", "127.0.0.1", (*this)[index].port, bus_ports[index]});
    for (std::size_t index = 0; index < Size; ++index) {
      REQUIRE(comes_true([&] {
        const std::string state = (*this)[index].ask({"CLUSTER", "INFO"});
        return state.starts_with("cluster_state:ok") && state.find("cluster_slots_ok:16384") != std::string::npos;
      }));
    }
  }

  server& operator[](std::size_t index) { return nodes[index].value(); }
};

}  // namespace test::remote_cases
