#pragma once

#include <future>

#include "tier/support.hpp"

namespace test {

/// A store whose reads, or all of whose calls, wait at a gate, or whose reads keep a slow pace.
template <class Inner>
struct gated {
  std::shared_future<void> gate{};
  bool stops_all = false;
  std::chrono::milliseconds pace{};
  Inner inner{{.bytes = 1 << 20}};

  static std::string name() { return "gated"; }
  void put(std::vector<kvcache::store_value> values, kvcache::store_done done) {
    inner.put(std::move(values), std::move(done));
  }
  void get(std::vector<kvcache::store_key> keys, kvcache::store_reader read, kvcache::store_done done) {
    inner.get(
        std::move(keys),
        [gate = gate, pace = pace, read = std::move(read)](std::size_t index, std::span<const std::byte> bytes) {
          if (index == 1 && gate.valid()) gate.wait();
          std::this_thread::sleep_for(pace);
          return read(index, bytes);
        },
        std::move(done));
  }
  void contains(std::vector<kvcache::store_key> keys, kvcache::store_found found, kvcache::store_done done) {
    inner.contains(std::move(keys), std::move(found),
                   [gate = gate, stops = stops_all, done = std::move(done)](const std::string& error) {
                     if (stops) gate.wait();
                     done(error);
                   });
  }
};

using gated_store = gated<kvcache::host_store>;

}  // namespace test
