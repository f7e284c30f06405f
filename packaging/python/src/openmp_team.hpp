#pragma once

#include <atomic>
#include <kvcache/cpu/executor.hpp>
#include <optional>

#if __has_include(<dlfcn.h>)
#include <dlfcn.h>
#endif

namespace kvcache::python {

/// Runs tasks on the threads of the OpenMP runtime that the process has loaded for all to see, as PyTorch does. Those
/// spin between its operators, so threads of our own would fight them for the cores. It is found at run time, since
/// linking to one might bring a second. GCC's, LLVM's and Intel's all have this entry point.
class openmp_team {
 public:
  [[nodiscard]] static std::optional<openmp_team> find() noexcept {
#if __has_include(<dlfcn.h>)
    openmp_team team;
    team.parallel_ = reinterpret_cast<decltype(parallel_)>(::dlsym(RTLD_DEFAULT, "GOMP_parallel"));
    team.threads_ = reinterpret_cast<decltype(threads_)>(::dlsym(RTLD_DEFAULT, "omp_get_max_threads"));
    if (team.parallel_ != nullptr && team.threads_ != nullptr) return team;
#endif
    return std::nullopt;
  }

  [[nodiscard]] int threads() const noexcept { return threads_(); }

  void parallel_for(int count, task_ref task) const noexcept {
    job work{count, task};
    if (count <= 1) return job::run(&work);
    parallel_(job::run, &work, 0, 0);  // the whole team, since another size would end threads or start them
  }

 private:
  struct job {
    int count;
    task_ref task;
    std::atomic<int> next = 0;

    static void run(void* erased) {
      job& self = *static_cast<job*>(erased);
      for (int index = self.next++; index < self.count; index = self.next++) self.task(index);
    }
  };

  void (*parallel_)(void (*)(void*), void*, unsigned threads, unsigned flags) = nullptr;
  int (*threads_)() = nullptr;
};
static_assert(executor<openmp_team>);

}  // namespace kvcache::python
