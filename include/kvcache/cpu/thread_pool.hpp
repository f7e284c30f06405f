#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#if defined(__linux__)
#include <sched.h>
#endif

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/error.hpp"
#include "kvcache/cpu/detail/task_board.hpp"

namespace kvcache {

/// The default executor. The calling thread works too, and the others poll briefly before they sleep,
/// because a decode step's kernels follow each other faster than a thread wakes.
class thread_pool {
 public:
  /// 0 means one thread for each CPU that the process may use.
  explicit thread_pool(int threads = 0) : thread_pool(no_workers{}) {
    detail::require_between("threads", threads, 0, 4096);
    for (int started = 1; started < (threads != 0 ? threads : usable_cpus()); ++started)
      workers_.emplace_back([this] { serve(); });
  }

  thread_pool(const thread_pool&) = delete;
  thread_pool& operator=(const thread_pool&) = delete;
  ~thread_pool() { stop(); }

  [[nodiscard]] int threads() const noexcept { return static_cast<int>(workers_.size()) + 1; }

  /// One call at a time. `task` must not throw.
  void parallel_for(int count, task_ref task) noexcept {
    if (count <= 1 || workers_.empty()) {
      for (int index = 0; index < count; ++index) task(index);
      return;
    }
    board_.post(count, task);
    if (sleepers_ > 0) wake();
    board_.finish();
  }

 private:
  /// The public constructor delegates to this one, so that the destructor runs, and joins the workers already started,
  /// if starting another throws.
  struct no_workers {};
  explicit thread_pool(no_workers /*tag*/) {}

  static int usable_cpus() noexcept {
#if defined(__linux__)
    if (cpu_set_t cpus; ::sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
#endif
    return detail::greater(1, static_cast<int>(std::thread::hardware_concurrency()));
  }

  void serve() noexcept {
    using clock = std::chrono::steady_clock;
    const auto is_needed = [this] { return board_.has_work() || stopping_; };
    while (!stopping_) {
      board_.work();
      const auto deadline = clock::now() + std::chrono::microseconds(500);
      while (!is_needed() && clock::now() < deadline) std::this_thread::yield();
      if (is_needed()) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wakeup_.wait(lock, is_needed);
      --sleepers_;
    }
  }

  void wake() noexcept {
    const std::scoped_lock lock(mutex_);
    wakeup_.notify_all();
  }

  void stop() noexcept {
    stopping_ = true;
    wake();
    for (std::thread& worker : workers_) worker.join();
  }

  detail::task_board board_;
  std::atomic<int> sleepers_ = 0;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::condition_variable wakeup_;
  std::vector<std::thread> workers_;
};
static_assert(executor<thread_pool>);

}  // namespace kvcache
