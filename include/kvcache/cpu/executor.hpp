#pragma once

#include <concepts>
#include <type_traits>

namespace kvcache {

/// A non-owning reference to a `void(int index)` callable, cheap to copy. The tasks that kernels pass never throw.
class task_ref {
 public:
  task_ref() = default;

  template <std::invocable<int> Task>
    requires(!std::same_as<Task, task_ref>)
  task_ref(const Task& task) noexcept
      : task_(&task), call_([](const void* erased, int index) { (*static_cast<const Task*>(erased))(index); }) {}

  void operator()(int index) const { call_(task_, index); }

 private:
  const void* task_ = nullptr;
  void (*call_)(const void*, int) = nullptr;
};

/// An engine's thread pool. `parallel_for(count, task)` calls `task(i)` once for each i below `count`,
/// and returns when all have. Any threads and any order will do: the calls never wait for each other.
template <class Executor>
concept executor = requires(Executor& pool, int count, task_ref task) {
  { pool.threads() } -> std::convertible_to<int>;
  pool.parallel_for(count, task);
};

}  // namespace kvcache
