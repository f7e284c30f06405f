#pragma once

#include <atomic>
#include <thread>

#include "kvcache/cpu/executor.hpp"

namespace kvcache::detail {

/// One thread posts a parallel loop, and any thread may take its turns.
class task_board {
 public:
  void post(int count, task_ref task) noexcept {
    task_ = task;
    count_ = count;
    unfinished_ = count;
    unclaimed_ = count;
  }

  [[nodiscard]] bool has_work() const noexcept { return unclaimed_ > 0; }

  void work() noexcept {
    for (int left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      task_(count_ - left);  // the claim keeps these two from changing
      --unfinished_;
      left = unclaimed_;
    }
  }

  /// For the thread that posted: returns when every turn is done.
  void finish() noexcept {
    work();
    while (unfinished_ > 0) std::this_thread::yield();
  }

 private:
  task_ref task_;
  int count_ = 0;
  std::atomic<int> unclaimed_ = 0;
  std::atomic<int> unfinished_ = 0;
};

}  // namespace kvcache::detail
