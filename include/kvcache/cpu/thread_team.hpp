#pragma once

#include <atomic>
#include <concepts>
#include <thread>

#include "kvcache/cpu/detail/task_board.hpp"

namespace kvcache {

/// An executor for runtimes that call one function on each of their threads, as ggml and OpenMP regions
/// do. It owns no thread.
class thread_team {
 public:
  /// Kernels cut their work for this many threads.
  explicit thread_team(int threads) noexcept : threads_(threads) {}

  /// Each of `callers` threads calls this once, and all must return before the next round. The first to arrive runs
  /// `body`, and gets any exception. The others work on the kernels that `body` calls, until it returns.
  template <std::invocable Body>
  void run(int callers, const Body& body) {
    const membership member(*this, callers);
    if (member.leads) {
      body();
      return;
    }
    for (; !is_done_; std::this_thread::yield()) board_.work();
  }

  [[nodiscard]] int threads() const noexcept { return threads_; }

  /// Outside `run`, the caller works alone.
  void parallel_for(int count, task_ref task) noexcept {
    board_.post(count, task);
    board_.finish();
  }

 private:
  struct membership {
    thread_team& team;
    int callers;
    bool leads = team.arrived_++ == 0;

    membership(thread_team& joined, int count) noexcept : team(joined), callers(count) {}
    membership(const membership&) = delete;
    membership& operator=(const membership&) = delete;
    ~membership() {
      if (leads) team.is_done_ = true;
      if (++team.left_ < callers) return;
      team.arrived_ = 0;
      team.left_ = 0;
      team.is_done_ = false;
    }
  };

  int threads_;
  detail::task_board board_;
  std::atomic<int> arrived_ = 0;
  std::atomic<int> left_ = 0;
  std::atomic<bool> is_done_ = false;
};
static_assert(executor<thread_team>);

}  // namespace kvcache
