#pragma once

// Needs the CMake target kvcache::remote, for hiredis and OpenSSL.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "kvcache/tier/remote_connection.hpp"
#include "kvcache/tier/threaded_store.hpp"

namespace kvcache {
namespace detail {

inline constexpr std::size_t cluster_slots = 16384;

/// CRC-16/XMODEM. Our keys have no hash tags.
[[nodiscard]] inline std::size_t slot_of(std::string_view key) noexcept {
  unsigned crc = 0;
  for (const char byte : key) {
    crc ^= unsigned{static_cast<unsigned char>(byte)} << 8U;
    for (int bit = 0; bit < 8; ++bit) crc = (crc << 1U ^ ((crc & 0x8000U) != 0 ? 0x1021U : 0U)) & 0xFFFFU;
  }
  return crc % cluster_slots;
}

/// Pipelines commands to one server, or to the nodes of a cluster by its slot map and its redirects.
class remote_medium {
 public:
  using config_type = remote_store_config;
  static constexpr bool is_trusted = false;

  remote_medium(remote_store_config config, const closing_flag& /*closing*/)
      : config_(std::move(config)), url_(config_.url) {
    require_between<std::int64_t>("a remote store's timeout, in ms,", config_.timeout.count(), 1, 3'600'000);
    require(url_.uses_tls || (config_.ca_file + config_.certificate_file).empty(),
            "certificates need a URL for TLS: valkeys://");
    if (url_.uses_tls) tls_ = make_tls_context(config_);
    node_at(url_.host, url_.port);
  }

  [[nodiscard]] static std::string name() { return "remote"; }

  void put(std::span<const store_value> values) {
    std::vector<call> calls;
    for (const auto& [key, bytes] : values)
      calls.push_back(
          {"SET", key_of(key), {reinterpret_cast<const char*>(bytes->data()), bytes->size()}, milliseconds_of(key)});
    run(std::move(calls), [](const call& /*sent*/, const redisReply& /*reply*/) {});
  }

  void get(std::span<const store_key> keys, const store_reader& read) {
    std::vector<call> calls;
    std::vector<call> drops;
    calls.reserve(keys.size());
    for (std::size_t index = 0; index < keys.size(); ++index)
      calls.push_back({.verb = "GET", .key = key_of(keys[index]), .index = index});
    run(std::move(calls), [&](const call& sent, const redisReply& reply) {
      if (reply.type == REDIS_REPLY_STRING && !read(sent.index, std::as_bytes(std::span(text_of(reply)))))
        drops.push_back({"DEL", sent.key});
    });
    run(std::move(drops), [](const call& /*sent*/, const redisReply& /*reply*/) {});
  }

  void contains(std::span<const store_key> keys, const store_found& found) {
    std::vector<call> calls;
    for (std::size_t index = 0; index < keys.size(); ++index) {
      calls.push_back({.verb = "TOUCH", .key = key_of(keys[index]), .index = index});
      if (keys[index].time_to_live.count() != 0)
        calls.push_back({"PEXPIRE", key_of(keys[index]), {}, milliseconds_of(keys[index])});
    }
    run(std::move(calls), [&](const call& sent, const redisReply& reply) {
      if (sent.verb == "TOUCH" && reply.type == REDIS_REPLY_INTEGER && reply.integer == 1) found(sent.index);
    });
  }

 private:
  struct call {
    std::string_view verb;
    std::string key;
    std::string_view value{};
    std::string milliseconds{};
    std::size_t index = 0;
    std::size_t asked_node = SIZE_MAX;  // that an ASK redirect named

    [[nodiscard]] remote_connection::command words() const {
      if (verb == "PEXPIRE") return {verb, key, milliseconds, "GT"};
      if (verb != "SET") return {verb, key};
      if (milliseconds.empty()) return {verb, key, value};
      return {verb, key, value, "PX", milliseconds};
    }
  };
  using reply_reader = std::function<void(const call&, const redisReply&)>;

  struct node {
    std::string host;
    int port;
    std::unique_ptr<remote_connection> connection{};
    bool has_failed = false;  // in this run, so that a dead node costs one timeout
  };

  [[nodiscard]] static std::string key_of(const store_key& key) { return "kvcache:" + hex_of(key.digest); }
  [[nodiscard]] static std::string milliseconds_of(const store_key& key) {
    return key.time_to_live.count() == 0 ? "" : std::to_string(key.time_to_live.count());
  }

  std::size_t node_at(const std::string& host, int port) {
    const auto found = std::find_if(nodes_.begin(), nodes_.end(),
                                    [&](const node& known) { return known.host == host && known.port == port; });
    if (found != nodes_.end()) return static_cast<std::size_t>(found - nodes_.begin());
    nodes_.push_back({host, port});
    return nodes_.size() - 1;
  }

  /// False if the node fails.
  bool with_node(std::size_t index, const std::function<void(remote_connection&)>& use) {
    if (nodes_[index].has_failed) return false;
    try {
      if (!nodes_[index].connection)
        nodes_[index].connection = std::make_unique<remote_connection>(url_, nodes_[index].host, nodes_[index].port,
                                                                       config_.timeout, tls_.get());
      use(*nodes_[index].connection);
      return true;
    } catch (const std::exception& failure) {
      if (error_.empty()) error_ = failure.what();
      nodes_[index].connection.reset();
      nodes_[index].has_failed = is_map_stale_ = true;
      return false;
    }
  }

  /// From any node that answers. A single server has no map, and gets every slot.
  void read_slot_map() {
    remote_reply map;
    std::size_t source = 0;
    while (source < nodes_.size() &&
           !with_node(source, [&](remote_connection& server) { map = server.ask({"CLUSTER", "SLOTS"}); }))
      ++source;
    if (!map) return;
    is_map_stale_ = false;
    error_.clear();
    for (const redisReply* range : std::span(map->element, map->type == REDIS_REPLY_ARRAY ? map->elements : 0)) {
      if (range->elements < 3 || range->element[2]->elements < 2) continue;
      const redisReply* const* primary = range->element[2]->element;
      const std::size_t owner = node_named(text_of(*primary[0]), static_cast<int>(primary[1]->integer), source);
      for (auto slot = static_cast<std::size_t>(range->element[0]->integer);
           slot < cluster_slots && std::cmp_less_equal(slot, range->element[1]->integer); ++slot)
        owners_[slot] = owner;
    }
  }

  /// No name means the host of the node that gave it.
  std::size_t node_named(std::string_view host, int port, std::size_t source) {
    return node_at(host.empty() || host == "?" ? std::string(nodes_[source].host) : std::string(host), port);
  }

  void run(std::vector<call> calls, const reply_reader& read) {
    error_.clear();
    for (node& each : nodes_) each.has_failed = false;
    if (is_map_stale_ && !calls.empty()) read_slot_map();
    for (int round = 0; round < 5 && !calls.empty(); ++round) {
      std::map<std::size_t, std::vector<call>> by_node;
      for (call& next : std::exchange(calls, {})) {
        const std::size_t owner = next.asked_node != SIZE_MAX ? next.asked_node : owners_[slot_of(next.key)];
        by_node[owner].push_back(std::move(next));
      }
      for (const auto& [index, own] : by_node) {
        const std::size_t source = index;
        const std::span<const call> listed = own;
        if (!with_node(source, [&](remote_connection& server) { exchange(server, source, listed, read, calls); }) &&
            error_.empty())
          error_ = nodes_[source].host + ":" + std::to_string(nodes_[source].port) + " is down";
      }
    }
    if (!calls.empty()) error_ = "the cluster keeps redirecting";
    require<store_error>(error_.empty(), std::string_view(error_));
  }

  /// Keeps some commands in flight, but not so many that their values pile up in memory.
  void exchange(remote_connection& server, std::size_t source, std::span<const call> calls, const reply_reader& read,
                std::vector<call>& redirected) {
    std::size_t sent = 0;
    for (std::size_t index = 0; index < calls.size(); ++index) {
      const call& next = calls[index];
      const std::size_t window = next.verb == "GET" || next.verb == "SET" ? 8 : 512;
      for (; sent < calls.size() && sent < index + window; ++sent) {
        if (calls[sent].asked_node != SIZE_MAX) server.add({"ASKING"});
        server.add(calls[sent].words());
        if (!calls[sent].value.empty()) server.flush();
      }
      server.flush();
      if (next.asked_node != SIZE_MAX) static_cast<void>(server.receive());
      const remote_reply reply = server.receive();
      const std::string_view text = text_of(*reply);
      if (reply->type != REDIS_REPLY_ERROR) {
        read(next, *reply);
      } else if (text.starts_with("MOVED ") || text.starts_with("ASK ")) {
        redirected.push_back(redirect(next, std::string(text), source));
      } else if (error_.empty()) {
        error_ = nodes_[source].host + ":" + std::to_string(nodes_[source].port) + " answered " +
                 std::string(text.substr(0, 200));
      }
    }
  }

  /// `answer` is "MOVED slot host:port", for good, or "ASK slot host:port", for this once.
  call redirect(call sent, const std::string& answer, std::size_t source) {
    const std::size_t start = answer.rfind(' ') + 1;
    const std::size_t colon = answer.rfind(':');
    require<store_error>(colon != std::string::npos && colon >= start, "a redirect names no node: ", answer);
    const auto port = static_cast<int>(std::strtol(&answer[colon + 1], nullptr, 10));
    const std::size_t target = node_named(std::string_view(answer).substr(start, colon - start), port, source);
    sent.asked_node = answer[0] == 'A' ? target : SIZE_MAX;
    if (answer[0] == 'M') owners_[slot_of(sent.key)] = target;
    is_map_stale_ = is_map_stale_ || answer[0] == 'M';
    return sent;
  }

  remote_store_config config_;
  remote_url url_;
  tls_context tls_;
  std::vector<node> nodes_;
  std::vector<std::size_t> owners_ = std::vector<std::size_t>(cluster_slots);
  bool is_map_stale_ = true;
  std::string error_;  // the first of this run
};

}  // namespace detail

/// Keeps blocks in Valkey, or in Redis 7 or later: one server or a cluster, whose own limit and eviction policy apply.
/// It connects when it is first used, and again after a failure.
struct remote_store : detail::threaded_store<detail::remote_medium> {
  using threaded_store::threaded_store;
};
static_assert(block_store<remote_store>);

}  // namespace kvcache
