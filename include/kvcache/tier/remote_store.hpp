#pragma once

// Needs the CMake target kvcache::remote, for hiredis and OpenSSL.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/tier/detail/threaded_store.hpp"
#include "kvcache/tier/remote_nodes.hpp"

namespace kvcache {
namespace detail {

/// The blocking implementation of `remote_store`. It pipelines commands to one server, or routes them to the nodes of a
/// cluster by the slot map and follows redirects.
class remote_medium {
 public:
  using config_type = remote_store_config;
  static constexpr bool is_trusted = false;

  remote_medium(const remote_store_config& config, const closing_flag& closing)
      : nodes_(config, closing), closing_(closing) {}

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
      calls.push_back(
          {.verb = "GET",
           .key = key_of(keys[index]),
           .index = index,
           .max_reply_bytes = lesser(greater(keys[index].max_bytes, keys[index].most_bytes), max_value_bytes)});
    run(std::move(calls), [&](const call& sent, const redisReply& reply) {
      if (sent.verb == "GET" && reply.type == REDIS_REPLY_STRING &&
          !read(sent.index, std::as_bytes(std::span(text_of(reply)))))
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
  using node = remote_nodes::node;

  static constexpr std::size_t max_value_bytes = std::size_t{1} << 29U;  // the server's own limit
  static constexpr std::size_t max_bytes_in_flight = std::size_t{1} << 24U;

  struct call {
    std::string_view verb;
    std::string key;
    std::string_view value{};
    std::string milliseconds{};
    std::size_t index = 0;
    std::size_t max_reply_bytes = 0;  // the largest value that the reply may hold
    node* asked_node = nullptr;       // the node that an ASK redirect named, if any
    bool is_retry = false;            // set when the call is resent after a failure, but not after a redirect

    /// The bytes that this call counts toward `max_bytes_in_flight`, clamped so that the pipeline holds from 8 to 4,096
    /// commands.
    [[nodiscard]] std::size_t weight() const noexcept {
      return std::clamp(value.size() + max_reply_bytes, max_bytes_in_flight / 4096, max_bytes_in_flight / 8);
    }

    [[nodiscard]] remote_connection::command words() const {
      if (verb == "PEXPIRE") return {verb, key, milliseconds, "GT"};
      if (verb != "SET") return {verb, key};
      if (milliseconds.empty()) return {verb, key, value};
      return {verb, key, value, "PX", milliseconds};
    }
  };
  using reply_reader = std::function<void(const call&, const redisReply&)>;

  [[nodiscard]] static std::string key_of(const store_key& key) { return "kvcache:" + hex_of(key.digest); }
  [[nodiscard]] static std::string milliseconds_of(const store_key& key) {
    return key.time_to_live.count() == 0 ? "" : std::to_string(key.time_to_live.count());
  }

  /// Sends the calls and passes their replies to `read`. Calls that were redirected or failed are sent again, for up to
  /// five rounds.
  void run(std::vector<call> calls, const reply_reader& read) {
    error_.clear();
    nodes_.forget_failures();
    pending_ = std::move(calls);
    for (int round = 0; round < 5 && !pending_.empty(); ++round) {
      const bool has_failure =
          std::any_of(pending_.begin(), pending_.end(), [](const call& each) { return each.is_retry; });
      if (nodes_.is_map_stale && (round == 0 || has_failure)) nodes_.read_slot_map();
      std::map<node*, std::vector<call>> by_node;
      for (call& next : std::exchange(pending_, {})) {
        node* const owner = next.asked_node != nullptr ? next.asked_node : nodes_.owner_of(next.key);
        by_node[owner].push_back(std::move(next));
      }
      for (const auto& [owner, own] : by_node) send(*owner, own, read);
    }
    if (!pending_.empty()) note_error("the cluster keeps redirecting");
    require<store_error>(error_.empty(), std::string_view(error_));
  }

  void send(node& target, std::span<const call> calls, const reply_reader& read) {
    bool stays_open = true;
    const bool is_up = nodes_.with(target, [&](remote_connection& server) {
      try {
        stays_open = exchange(server, target, calls, read);
      } catch (const reply_too_large& error) {
        if (calls[0].verb != "GET") throw;
        note_error(error.what());
        pending_.push_back({"DEL", calls[0].key});  // a value this large cannot be a valid record
        pending_.insert(pending_.end(), calls.begin() + 1, calls.end());
        stays_open = false;
      }
    });
    if (!stays_open) target.connection.reset();
    // A replica may have taken the place of a node that is down.
    for (const call& unanswered : is_up ? calls.first(0) : calls) {
      if (!retry(unanswered)) note_error(target.failure);
    }
  }

  /// Pipelines `calls` to one server, and removes each from the span once it is answered. Returns false if the server
  /// has become a replica. The caller then reconnects, since the host name may by now resolve to the new primary.
  [[nodiscard]] bool exchange(remote_connection& server, const node& source, std::span<const call>& calls,
                              const reply_reader& read) {
    bool is_primary = true;
    std::span<const call> unsent = calls;
    for (std::size_t in_flight = 0; !calls.empty(); calls = calls.subspan(1)) {
      // The pipeline is refilled only after an eighth of it has drained, which avoids a system call for each small
      // command.
      const bool tops_up = in_flight <= max_bytes_in_flight / 8 * 7;
      for (; tops_up && !unsent.empty() && in_flight < max_bytes_in_flight; unsent = unsent.subspan(1)) {
        closing_.require_open();
        if (unsent[0].asked_node != nullptr) server.add({"ASKING"});
        server.add(unsent[0].words());
        in_flight += unsent[0].weight();
      }
      closing_.require_open();
      const call& next = calls[0];
      if (next.asked_node != nullptr) static_cast<void>(server.receive());
      const remote_reply reply = server.receive(next.max_reply_bytes + remote_connection::short_reply_bytes);
      in_flight -= next.weight();
      const std::string_view text = text_of(*reply);
      if (reply->type != REDIS_REPLY_ERROR) {
        read(next, *reply);
        continue;
      }
      if (text.starts_with("MOVED ") || text.starts_with("ASK ")) {
        pending_.push_back(redirect(next, std::string(text), source));
        continue;
      }
      if (text.starts_with("READONLY ")) {
        is_primary = false;
        nodes_.is_map_stale = true;
        if (retry(next) || next.verb != "SET") continue;  // a replica still serves reads
      }
      note_error(server.name() + " answered " + std::string(text.substr(0, 200)));
    }
    return is_primary;
  }

  /// Queues a failed call for the next round. Returns false if the call has already been retried once.
  [[nodiscard]] bool retry(call failed) {
    if (std::exchange(failed.is_retry, true)) return false;
    failed.asked_node = nullptr;
    pending_.push_back(std::move(failed));
    return true;
  }

  /// Returns the call to resend after a redirect. `answer` is "MOVED slot host:port", which changes the slot's owner,
  /// or "ASK slot host:port", which applies to this call only.
  call redirect(call sent, const std::string& answer, const node& source) {
    const std::size_t start = answer.rfind(' ') + 1;
    const std::size_t colon = answer.rfind(':');
    require<store_error>(colon != std::string::npos && colon >= start, "a redirect names no node: ", answer);
    node& target = nodes_.named(std::string_view(answer).substr(start, colon - start),
                                std::strtol(&answer[colon + 1], nullptr, 10), source);
    const bool is_moved = answer[0] == 'M';
    sent.asked_node = is_moved ? nullptr : &target;
    if (is_moved) nodes_.owner_of(sent.key) = &target;
    nodes_.is_map_stale = nodes_.is_map_stale || is_moved;
    return sent;
  }

  void note_error(const std::string& error) {
    if (error_.empty()) error_ = error;
  }

  remote_nodes nodes_;
  const closing_flag& closing_;
  std::vector<call> pending_;
  std::string error_;  // the first error of the current `run`
};

}  // namespace detail

/// Keeps blocks in Valkey, or in Redis 7 or later: one server or a cluster, whose own limit and eviction policy apply.
/// It connects when it is first used, and again at once if the server has closed the connection or become a replica.
struct remote_store : detail::threaded_store<detail::remote_medium> {
  using threaded_store::threaded_store;
};
static_assert(block_store<remote_store>);

}  // namespace kvcache
