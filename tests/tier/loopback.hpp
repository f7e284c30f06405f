#pragma once

// Stand-ins for a network, on the loopback interface. bench/tiers.cpp uses them too.

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <kvcache/tier/detail/private_file.hpp>
#include <kvcache/tier/detail/work_queue.hpp>
#include <list>
#include <stdexcept>
#include <string>
#include <thread>

namespace test {

struct tcp_socket {
  kvcache::detail::open_file file{::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};

  static sockaddr_in address_of(int port) {
    return {AF_INET, htons(static_cast<std::uint16_t>(port)), {htonl(INADDR_LOOPBACK)}, {}};
  }

  /// Empty once the connection has ended.
  [[nodiscard]] std::string receive() const {
    char bytes[1 << 16];
    const ssize_t count = ::recv(file.descriptor(), &bytes[0], sizeof bytes, 0);
    return {&bytes[0], count < 0 ? 0 : static_cast<std::size_t>(count)};
  }
  // NOLINTNEXTLINE(modernize-use-nodiscard)
  bool send(std::string_view bytes) const {
    const int is_on = 1;
    ::setsockopt(file.descriptor(), IPPROTO_TCP, TCP_NODELAY, &is_on, sizeof is_on);
    return ::send(file.descriptor(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
  }
  void end() const { ::shutdown(file.descriptor(), SHUT_RDWR); }
};

/// Listens on a free port, and never answers.
struct listener {
  tcp_socket socket;
  int port = 0;

  listener() {
    sockaddr_in address = tcp_socket::address_of(0);
    socklen_t size = sizeof address;
    auto* const general = reinterpret_cast<sockaddr*>(&address);
    const int descriptor = socket.file.descriptor();
    if (::bind(descriptor, general, size) != 0 || ::listen(descriptor, 8) != 0 ||
        ::getsockname(descriptor, general, &size) != 0)
      throw std::runtime_error("no port is free");
    port = ntohs(address.sin_port);
  }

  [[nodiscard]] std::string url() const { return "valkey://127.0.0.1:" + std::to_string(port); }
};

/// Gives each connection a thread. Its clients must go first.
class mock_server : public listener {
 public:
  explicit mock_server(std::function<void(const tcp_socket&)> serve)
      : serve_(std::move(serve)), thread_([this] { accept_all(); }) {}
  ~mock_server() {
    socket.end();
    thread_.join();
  }

 private:
  void accept_all() const {
    std::list<std::thread> threads;
    for (int client = 0; (client = ::accept4(socket.file.descriptor(), nullptr, nullptr, SOCK_CLOEXEC)) >= 0;)
      threads.emplace_back([this, client] { serve_({kvcache::detail::open_file(client)}); });
    for (std::thread& each : threads) each.join();
  }

  std::function<void(const tcp_socket&)> serve_;
  std::thread thread_;
};

/// Passes each new connection on to the port that `target` has then, and delays the answers.
inline mock_server relay_to(const std::atomic<int>& target, std::chrono::milliseconds latency = {}) {
  return mock_server([&target, latency](const tcp_socket& client) {
    const tcp_socket server;
    const sockaddr_in address = tcp_socket::address_of(target);
    if (::connect(server.file.descriptor(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) return;
    std::thread answers([&] {
      kvcache::detail::work_queue delayed;
      for (std::string bytes; !(bytes = server.receive()).empty();) {
        delayed.push([&client, bytes, due = std::chrono::steady_clock::now() + latency] {
          std::this_thread::sleep_until(due);
          client.send(bytes);
        });
      }
      delayed.push([&client] { client.end(); });
    });
    for (std::string bytes; !(bytes = client.receive()).empty();) server.send(bytes);
    server.end();
    answers.join();
  });
}

}  // namespace test
