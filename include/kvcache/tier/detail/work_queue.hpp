#pragma once

#if !defined(_WIN32)
#include <pthread.h>
#endif

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

namespace kvcache::detail {

/// A thread that runs tasks in order. The destructor waits for all queued tasks, which should check `is_stopping` and
/// return early. The thread blocks all signals, so a closed socket or a file size limit causes an error and not SIGPIPE
/// or SIGXFSZ.
class work_queue {
 public:
  /// `tidy` runs about once a second.
  explicit work_queue(std::function<void()> tidy = {}) : tidy_(std::move(tidy)), thread_([this] { serve(); }) {}
  work_queue(const work_queue&) = delete;
  work_queue& operator=(const work_queue&) = delete;

  ~work_queue() {
    {
      const std::scoped_lock lock(mutex_);
      is_stopping_ = true;
    }
    wakeup_.notify_one();
    thread_.join();
  }

  [[nodiscard]] bool is_stopping() const noexcept { return is_stopping_; }

  /// The number of tasks that have not begun.
  [[nodiscard]] std::size_t size() {
    const std::scoped_lock lock(mutex_);
    return tasks_.size();
  }

  void push(std::function<void()> task) {
    {
      const std::scoped_lock lock(mutex_);
      tasks_.push_back(std::move(task));
    }
    wakeup_.notify_one();
  }

 private:
  void serve() {
#if !defined(_WIN32)
    sigset_t all;
    sigfillset(&all);  // a macro on macOS
    ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
#endif
    using clock = std::chrono::steady_clock;
    for (auto next_tidy = clock::now() + std::chrono::seconds(1);;) {
      std::function<void()> task;
      {
        std::unique_lock lock(mutex_);
        if (wakeup_.wait_until(lock, next_tidy, [this] { return !tasks_.empty() || is_stopping_; })) {
          if (tasks_.empty()) return;
          task = std::move(tasks_.front());
          tasks_.pop_front();
        }
      }
      if (task) task();
      if (clock::now() < next_tidy) continue;
      if (tidy_) tidy_();
      next_tidy = clock::now() + std::chrono::seconds(1);
    }
  }

  std::function<void()> tidy_;
  std::mutex mutex_;
  std::condition_variable wakeup_;
  std::deque<std::function<void()>> tasks_;
  std::atomic<bool> is_stopping_ = false;
  std::thread thread_;
};

}  // namespace kvcache::detail
