#pragma once

#include <charconv>
#include <chrono>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "kvcache/core/error.hpp"
#include "kvcache/tier/detail/remote_socket.hpp"
#include "kvcache/tier/detail/remote_url.hpp"

namespace kvcache::detail {

using remote_reply = std::unique_ptr<redisReply, freed_by<freeReplyObject>>;

[[nodiscard]] inline std::string_view text_of(const redisReply& reply) noexcept {
  return {reply.str, reply.str != nullptr ? reply.len : 0};
}

class reply_too_large : public store_error {
 public:
  using store_error::store_error;
};

/// An authenticated connection to one server. hiredis parses the replies, each of which has a time limit and a size
/// limit. After an exception, the connection must be discarded.
class remote_connection {
 public:
  using command = std::vector<std::string_view>;
  /// The size limit for every reply except stored values and the slot map.
  static constexpr std::size_t short_reply_bytes = std::size_t{1} << 16U;

  /// With `tls`, the server's certificate must be for one of `certified_hosts`.
  remote_connection(const remote_url& url, const std::string& host, int port, std::chrono::milliseconds timeout,
                    SSL_CTX* tls, const std::vector<std::string>& certified_hosts = {})
      : timeout_(timeout), socket_(host, port, deadline()) {
    require<store_error>(reader_ != nullptr, "out of memory");
    reader_->maxbuf = 0;  // otherwise hiredis frees its buffer after every large value
    limit_arrays();
    if (tls != nullptr) socket_.start_tls(tls, certified_hosts, deadline());
    if (!url.password.empty())
      expect_success(url.user.empty() ? command{"AUTH", url.password} : command{"AUTH", url.user, url.password});
    if (url.database != 0) expect_success({"SELECT", std::to_string(url.database)});
  }

  [[nodiscard]] const std::string& name() const noexcept { return socket_.name(); }

  /// Queues a command. It is sent when the buffer fills, or at the latest by the next `receive`.
  void add(const command& words) {
    unsent_.append("*").append(std::to_string(words.size())).append("\r\n");
    for (const std::string_view word : words)
      unsent_.append("$").append(std::to_string(word.size())).append("\r\n").append(word).append("\r\n");
    if (unsent_.size() >= buffer_.size()) flush();
  }

  [[nodiscard]] remote_reply receive(std::size_t max_bytes = short_reply_bytes) {
    flush();
    const remote_socket::time_point until = deadline();
    elements_left_ = static_cast<std::int64_t>(max_bytes / sizeof(redisReply));
    for (std::size_t received = 0;;) {
      void* reply = nullptr;
      const bool is_sound = redisReaderGetReply(reader_.get(), &reply) == REDIS_OK;
      if (reply != nullptr) return remote_reply(static_cast<redisReply*>(reply));
      if (elements_left_ < 0 || received > max_bytes || (is_sound && announced_bytes() > max_bytes))
        fail<reply_too_large>(name(), ": a reply is larger than the ", max_bytes, " bytes that it may have");
      if (!is_sound) fail<store_error>(name(), ": ", &reader_->errstr[0]);
      if (remote_socket::time_point::clock::now() > until) fail<store_error>(name(), ": no answer in time");
      const std::span<const char> bytes = socket_.receive(buffer_, until);
      require<store_error>(redisReaderFeed(reader_.get(), bytes.data(), bytes.size()) == REDIS_OK, "out of memory");
      received += bytes.size();
    }
  }

  [[nodiscard]] remote_reply ask(const command& words, std::size_t max_bytes = short_reply_bytes) {
    add(words);
    return receive(max_bytes);
  }

 private:
  [[nodiscard]] remote_socket::time_point deadline() const noexcept {
    return remote_socket::time_point::clock::now() + timeout_;
  }

  void flush() {
    if (!unsent_.empty()) socket_.send(unsent_, deadline());
    unsent_.clear();
  }

  /// The size of the string that the reader is waiting for, or 0.
  [[nodiscard]] std::uint64_t announced_bytes() const noexcept {
    std::uint64_t bytes = 0;
    if (reader_->ridx >= 0 && reader_->task[reader_->ridx]->type == REDIS_REPLY_STRING)
      std::from_chars(reader_->buf + reader_->pos, reader_->buf + reader_->len, bytes);
    return bytes;
  }

  /// Limits the size and nesting of arrays in a reply. hiredis allocates an array as soon as its size is announced, and
  /// frees nested arrays recursively, so a bad reply could otherwise exhaust the memory or the stack.
  void limit_arrays() noexcept {
    usual_ = limited_ = *reader_->fn;
    limited_.createArray = [](const redisReadTask* task, std::size_t elements) -> void* {
      auto& self = *static_cast<remote_connection*>(task->privdata);
      int depth = 0;
      for (const redisReadTask* outer = task->parent; outer != nullptr; outer = outer->parent) ++depth;
      self.elements_left_ = depth > 8 ? -1 : self.elements_left_ - static_cast<std::int64_t>(elements);
      return self.elements_left_ < 0 ? nullptr : self.usual_.createArray(task, elements);
    };
    reader_->fn = &limited_;
    reader_->privdata = this;
  }

  void expect_success(const command& words) {
    const remote_reply reply = ask(words);
    if (reply->type == REDIS_REPLY_ERROR) fail<store_error>(name(), " refused ", words[0], ": ", text_of(*reply));
  }

  std::chrono::milliseconds timeout_;
  remote_socket socket_;
  redisReplyObjectFunctions usual_{};
  redisReplyObjectFunctions limited_{};
  std::unique_ptr<redisReader, freed_by<redisReaderFree>> reader_{redisReaderCreate()};
  std::int64_t elements_left_ = 0;  // how many more array elements the current reply may have
  std::string unsent_;
  std::vector<char> buffer_ = std::vector<char>(std::size_t{1} << 18U);
};

}  // namespace kvcache::detail
