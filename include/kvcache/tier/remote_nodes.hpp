#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <functional>
#include <list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kvcache/tier/detail/remote_connection.hpp"
#include "kvcache/tier/detail/threaded_store.hpp"

namespace kvcache {

struct remote_store_config {
  /// `valkey://[[user]:password@]host[:port][/database]`, or `valkeys://` for TLS. `redis://` and `rediss://` work too.
  /// For a cluster, name any one node. A query such as `?ca_file=...&certificate_file=...` supplies any of the TLS
  /// fields below that is left empty.
  std::string url{};
  /// The time limit for connecting, and for sending or receiving any one value.
  std::chrono::milliseconds timeout{1000};
  /// For TLS: the certificate authorities to trust instead of the system's, and the client's own certificate and key.
  /// All are PEM files.
  std::string ca_file{};
  std::string certificate_file{};
  std::string key_file{};
  /// For TLS: another name that a node's certificate may be issued for. The URL's host and the name that the cluster
  /// announces for the node are always accepted.
  std::string server_name{};
};

namespace detail {

inline constexpr std::size_t cluster_slots = 16384;

/// The cluster's hash slot for a key, by CRC-16/XMODEM. Hash tags (`{...}`) are not handled, since kvcache's keys have
/// none.
[[nodiscard]] inline std::size_t slot_of(std::string_view key) noexcept {
  unsigned crc = 0;
  for (const char byte : key) {
    crc ^= unsigned{static_cast<unsigned char>(byte)} << 8U;
    for (int bit = 0; bit < 8; ++bit) crc = (crc << 1U ^ ((crc & 0x8000U) != 0 ? 0x1021U : 0U)) & 0xFFFFU;
  }
  return crc % cluster_slots;
}

/// Tracks which node of a cluster owns each key, and keeps a connection to each node. A single server is treated as one
/// node that owns every key.
class remote_nodes {
 public:
  struct node {
    std::string host;
    int port;
    std::string announced_name{};
    std::unique_ptr<remote_connection> connection{};
    /// The node's error since the last `forget_failures`, or empty. A failed node is skipped, so it costs a call only
    /// one timeout.
    std::string failure{};
  };

  remote_nodes(const remote_store_config& config, const closing_flag& closing)
      : url_(config.url), timeout_(config.timeout), closing_(closing) {
    require_between<std::int64_t>("a remote store's timeout, in ms,", timeout_.count(), 1, 3'600'000);
    const auto either = [](const std::string& given, const std::string& in_url) {
      return given.empty() ? in_url : given;
    };
    const std::string authorities = either(config.ca_file, url_.ca_file);
    const std::string certificate = either(config.certificate_file, url_.certificate_file);
    server_name_ = either(config.server_name, url_.server_name);
    require(url_.uses_tls || (authorities + certificate + server_name_).empty(),
            "certificates need a URL for TLS: valkeys://");
    if (url_.uses_tls) tls_ = make_tls_context(authorities, certificate, either(config.key_file, url_.key_file));
    owners_.assign(cluster_slots, &nodes_.emplace_back(node{url_.host, url_.port}));
  }

  bool is_map_stale = true;

  [[nodiscard]] node*& owner_of(std::string_view key) noexcept { return owners_[slot_of(key)]; }

  /// Finds or adds the node at `host` and `port`, which a reply from `source` named. An empty host or "?" means the
  /// host of `source`.
  [[nodiscard]] node& named(std::string_view host, long long port, const node& source) {
    require<store_error>(0 < port && port < 65536, "the cluster names a node with the port ", port);
    if (host.empty() || host == "?") host = source.host;
    const auto found = std::find_if(nodes_.begin(), nodes_.end(),
                                    [&](const node& known) { return known.host == host && known.port == port; });
    return found != nodes_.end() ? *found : nodes_.emplace_back(node{std::string(host), static_cast<int>(port)});
  }

  void forget_failures() noexcept {
    for (node& each : nodes_) each.failure.clear();
  }

  /// Calls `use` with a connection to `target`, and returns false if the node fails. If an existing connection turns
  /// out to be closed, `use` runs again on a new connection.
  bool with(node& target, const std::function<void(remote_connection&)>& use) {
    while (target.failure.empty()) {
      closing_.require_open();
      const bool is_new = !target.connection;
      try {
        if (is_new)
          target.connection = std::make_unique<remote_connection>(url_, target.host, target.port, timeout_, tls_.get(),
                                                                  certified_hosts(target));
        use(*target.connection);
        return true;
      } catch (const connection_lost& lost) {
        if (is_new) target.failure = lost.what();
      } catch (const std::exception& failure) {
        target.failure = failure.what();
      }
      target.connection.reset();
    }
    is_map_stale = true;
    return false;
  }

  /// Reads the cluster's slot map from the first node that answers. A single server has no map, and keeps every slot.
  void read_slot_map() {
    constexpr std::size_t max_map_bytes = std::size_t{1} << 25U;
    for (node& source : nodes_) {
      remote_reply map;
      if (!with(source, [&](remote_connection& server) { map = server.ask({"CLUSTER", "SLOTS"}, max_map_bytes); }))
        continue;
      for (const redisReply* range : elements_of(*map)) add_range(elements_of(*range), source);
      is_map_stale = false;
      return;
    }
  }

 private:
  using reply_list = std::span<const redisReply* const>;

  [[nodiscard]] static reply_list elements_of(const redisReply& reply) noexcept {
    return {reply.element, reply.element != nullptr ? reply.elements : 0};
  }

  /// Applies one element of a CLUSTER SLOTS reply: [first slot, last slot, [host, port, id, metadata pairs],
  /// replicas...].
  void add_range(reply_list range, const node& source) {
    const reply_list primary = range.size() < 3 ? reply_list() : elements_of(*range[2]);
    if (primary.size() < 2) return;
    node& owner = named(text_of(*primary[0]), primary[1]->integer, source);
    for (reply_list pairs = primary.size() < 4 ? reply_list() : elements_of(*primary[3]); pairs.size() >= 2;
         pairs = pairs.subspan(2)) {
      if (text_of(*pairs[0]) != "hostname" || text_of(*pairs[1]) == owner.announced_name) continue;
      owner.announced_name = text_of(*pairs[1]);
      owner.failure.clear();  // try again, since the node's certificate may be for the new name
    }
    for (auto slot = static_cast<std::size_t>(range[0]->integer);
         slot < cluster_slots && std::cmp_less_equal(slot, range[1]->integer); ++slot)
      owners_[slot] = &owner;
  }

  /// The names that the certificate of `target` may be issued for. Names from the slot map can be trusted, because the
  /// map came from a node whose certificate was verified.
  [[nodiscard]] std::vector<std::string> certified_hosts(const node& target) const {
    std::vector<std::string> hosts{target.announced_name, target.host == url_.host ? "" : target.host, server_name_,
                                   url_.host};
    std::erase(hosts, "");
    return hosts;
  }

  remote_url url_;
  std::chrono::milliseconds timeout_;
  const closing_flag& closing_;
  std::string server_name_;
  tls_context tls_;
  std::list<node> nodes_;
  std::vector<node*> owners_;  // [slot]
};

}  // namespace detail
}  // namespace kvcache
