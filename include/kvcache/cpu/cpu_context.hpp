#pragma once

#include <memory>

#include "kvcache/core/error.hpp"
#include "kvcache/cpu/detail/kernel/schedule.hpp"
#include "kvcache/cpu/executor.hpp"
#include "kvcache/cpu/instruction_set.hpp"
#include "kvcache/cpu/thread_pool.hpp"

namespace kvcache {

/// Where CPU kernels run: their threads, instruction set and scratch memory. It serves any number of
/// caches, one call at a time.
class cpu_context {
 public:
  /// Runs on a `thread_pool` of its own. 0 means one thread for each CPU.
  explicit cpu_context(int threads = 0, instruction_set instructions = best_instruction_set())
      : cpu_context(std::make_unique<thread_pool>(threads), instructions) {}

  /// Runs on the engine's pool, which must outlive it.
  template <executor Executor>
    requires(!std::same_as<Executor, cpu_context>)
  explicit cpu_context(Executor& pool, instruction_set instructions = best_instruction_set())
      : pool_(&pool),
        run_([](void* erased, int count, task_ref task) { static_cast<Executor*>(erased)->parallel_for(count, task); }),
        threads_(static_cast<int>(pool.threads())),
        instructions_(instructions) {
    detail::require_between("threads", threads_, 1, 4096);
    detail::require(is_supported(instructions), "this CPU cannot run the instruction set ", name_of(instructions));
  }

  [[nodiscard]] int threads() const noexcept { return threads_; }
  [[nodiscard]] instruction_set instructions() const noexcept { return instructions_; }

  /// Lets the engine's other work use the same threads.
  void parallel_for(int count, task_ref task) const { run_(pool_, count, task); }

  friend detail::cpu::schedule& schedule_of(cpu_context& context) noexcept { return context.schedule_; }

 private:
  cpu_context(std::unique_ptr<thread_pool> pool, instruction_set instructions) : cpu_context(*pool, instructions) {
    owned_ = std::move(pool);
  }

  std::unique_ptr<thread_pool> owned_;
  void* pool_;
  void (*run_)(void*, int, task_ref);
  int threads_;
  instruction_set instructions_;
  detail::cpu::schedule schedule_;
};

}  // namespace kvcache
