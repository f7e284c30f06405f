#pragma once

#include <atomic>
#include <thread>

#include "kvcache/cpu/executor.hpp"

namespace kvcache::detail {

/// One thread posts a parallel loop, and any thread may claim and run its iterations.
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
      task_(count_ - left);  // neither member changes while a claimed iteration is unfinished
      --unfinished_;
      left = unclaimed_;
    }
  }

  /// The thread that posted the loop calls this. It runs iterations too, and returns when all are done.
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
