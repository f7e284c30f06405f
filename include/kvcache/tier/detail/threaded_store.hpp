#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "kvcache/core/error.hpp"
#include "kvcache/tier/block_store.hpp"
#include "kvcache/tier/detail/work_queue.hpp"

namespace kvcache::detail {

/// Set when a store is being destroyed. The store's thread checks it between values, so the destructor waits for one
/// value at most.
struct closing_flag {
  std::atomic<bool> is_set = false;

  void require_open() const { require<store_error>(!is_set, "the store was closed"); }
};

/// Turns a `Medium` into an asynchronous `block_store` by running its calls on a dedicated thread. A `Medium` has
/// synchronous `put`, `get` and `contains` functions that throw on failure.
template <class Medium>
class threaded_store {
 public:
  static constexpr bool is_trusted = Medium::is_trusted;

  explicit threaded_store(typename Medium::config_type config) : state_(std::make_unique<state>(std::move(config))) {}

  [[nodiscard]] std::string name() const { return state_->name; }

  void put(std::vector<store_value> values, store_done done) {
    run([values = std::move(values)](Medium& medium) { medium.put(values); }, std::move(done));
  }
  void get(std::vector<store_key> keys, store_reader read, store_done done) {
    run([keys = std::move(keys), read = std::move(read)](Medium& medium) { medium.get(keys, read); }, std::move(done));
  }
  void contains(std::vector<store_key> keys, store_found found, store_done done) {
    run([keys = std::move(keys), found = std::move(found)](Medium& medium) { medium.contains(keys, found); },
        std::move(done));
  }

 private:
  struct state {
    explicit state(typename Medium::config_type&& config) : medium(std::move(config), closing) {}
    ~state() { closing.is_set = true; }

    closing_flag closing;
    Medium medium;
    std::string name = medium.name();
    work_queue queue;
  };

  void run(std::function<void(Medium&)> call, store_done done) {
    state_->queue.push([&self = *state_, call = std::move(call), done = std::move(done)] {
      std::string error;
      try {
        self.closing.require_open();
        call(self.medium);
      } catch (const std::exception& failure) {
        error = failure.what();
      }
      done(error);
    });
  }

  std::unique_ptr<state> state_;
};

}  // namespace kvcache::detail
