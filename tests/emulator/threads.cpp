#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <span>
#include <utility>
#include <vector>

#include "emulator/emulator.hpp"
#include "emulator/sanitizer.hpp"

dim3 threadIdx, blockIdx, blockDim, gridDim;  // NOLINT(readability-identifier-naming)

namespace emulator {
namespace {

namespace context = boost::context;

constexpr std::size_t stack_bytes = 128 << 10;
constexpr std::size_t copy_bytes = 16;
constexpr int nan_byte = 0xFF;

struct pending_copy {
  void* to;
  const void* from;
  std::size_t read;
  std::size_t group;
};

struct cuda_thread {
  enum class state : std::uint8_t { ready, at_warp, at_block, done };

  std::unique_ptr<std::byte[]> stack = std::make_unique_for_overwrite<std::byte[]>(stack_bytes);
  context::fiber self;
  context::fiber scheduler;
  state now = state::done;
  int site = 0;
  void* operands = nullptr;
  void (*combine)(void* const*) = nullptr;
  std::vector<pending_copy> copies;
  std::size_t groups = 0;
};
using enum cuda_thread::state;

struct own_stack {
  cuda_thread* thread;

  [[nodiscard]] context::stack_context allocate() const {
    context::stack_context stack;
    stack.size = stack_bytes;
    stack.sp = thread->stack.get() + stack_bytes;
    return stack;
  }
  static void deallocate(context::stack_context& /*stack*/) noexcept {}
};

std::vector<cuda_thread> threads(1024);
cuda_thread* current = nullptr;
std::vector<std::byte> shared;
std::mt19937 dice(1);
stack_bounds scheduler_stack;

void pause(cuda_thread::state reason) {
  cuda_thread& thread = *current;
  thread.now = reason;
  const stack_switch away(scheduler_stack);
  thread.scheduler = std::move(thread.scheduler).resume();
}

void resume(std::size_t index) {
  current = &threads[index];
  const auto number = static_cast<unsigned>(index);
  threadIdx = {number % blockDim.x, number / blockDim.x % blockDim.y, number / blockDim.x / blockDim.y};
  const stack_switch away({current->stack.get(), stack_bytes});
  current->self = std::move(current->self).resume();
}

void start(cuda_thread& thread, const std::function<void()>& kernel) {
  thread.now = ready;
  thread.copies.clear();
  thread.self = context::fiber(std::allocator_arg, own_stack{&thread}, [&](context::fiber&& scheduler) {
    scheduler_stack = enter_new_stack();
    thread.scheduler = std::move(scheduler);
    kernel();
    thread.now = done;
    leave_stack_for_good(scheduler_stack);
    return std::move(thread.scheduler);
  });
}

std::vector<std::size_t> shuffled(std::size_t count) {
  std::vector<std::size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), dice);
  return order;
}

/// Until every lane is done, or waits for the block.
void run_warp(std::size_t first, std::size_t count) {
  const std::span warp(&threads[first], count);
  while (true) {
    // An odd stride visits every lane, and costs less than a shuffle.
    const std::size_t roll = dice();
    for (std::size_t turn = 0; turn < lanes; ++turn) {
      const std::size_t lane = (turn * (roll | 1U) + (roll >> 8U)) % lanes;
      if (lane < count && warp[lane].now == ready) resume(first + lane);
    }
    if (std::none_of(warp.begin(), warp.end(), [](const cuda_thread& lane) { return lane.now == at_warp; })) return;

    std::array<void*, lanes> operands{};
    for (std::size_t lane = 0; lane < lanes; ++lane) {
      if (lane >= count || warp[lane].now != at_warp || warp[lane].combine != warp[0].combine)
        fail("divergent warp: not all lanes reached the same warp instruction");
      operands[lane] = warp[lane].operands;
      warp[lane].now = ready;
    }
    warp[0].combine(operands.data());
  }
}

void run_block(std::size_t count, const std::function<void()>& kernel) {
  const std::span block(threads.data(), count);
  for (cuda_thread& thread : block) start(thread, kernel);
  while (true) {
    for (const std::size_t warp : shuffled((count + lanes - 1) / lanes))
      run_warp(warp * lanes, std::min<std::size_t>(lanes, count - warp * lanes));
    if (std::all_of(block.begin(), block.end(), [](const cuda_thread& thread) { return thread.now == done; })) return;
    for (cuda_thread& thread : block) {
      if (thread.now != at_block || thread.site != block[0].site)
        fail("divergent barrier: not all threads reached the same __syncthreads");
      thread.now = ready;
    }
  }
}

}  // namespace

void fail(const std::string& what) {
  std::fprintf(stderr, "emulator: %s (block %u, %u)\n", what.c_str(), blockIdx.x, blockIdx.y);
  std::_Exit(1);
}

void run_grid(dim3 blocks, dim3 threads_each, std::size_t shared_bytes, const std::function<void()>& kernel) {
  gridDim = blocks;
  blockDim = threads_each;
  shared = std::vector<std::byte>(shared_bytes);
  for (const std::size_t index : shuffled(std::size_t{blocks.x} * blocks.y * blocks.z)) {
    const auto number = static_cast<unsigned>(index);
    blockIdx = {number % blocks.x, number / blocks.x % blocks.y, number / blocks.x / blocks.y};
    std::fill(shared.begin(), shared.end(), std::byte{nan_byte});
    run_block(std::size_t{threads_each.x} * threads_each.y * threads_each.z, kernel);
  }
}

void* dynamic_shared_memory() { return shared.data(); }

void meet_block(int site) {
  current->site = site;
  pause(at_block);
}

void meet_warp(void* operands, void (*combine)(void* const*)) {
  current->operands = operands;
  current->combine = combine;
  pause(at_warp);
}

void start_copy(void* to, const void* from, int read) {
  if (read < 0 || std::cmp_greater(read, copy_bytes)) fail("an asynchronous copy's source size is out of range");
  if ((reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from)) % copy_bytes != 0)
    fail("misaligned asynchronous copy");
  std::memset(to, nan_byte, copy_bytes);
  current->copies.push_back({to, from, static_cast<std::size_t>(read), current->groups});
}

void commit_copies() { ++current->groups; }

void await_copies(std::size_t pending) {
  std::erase_if(current->copies, [&](const pending_copy& copy) {
    if (copy.group + pending >= current->groups) return false;
    std::memset(copy.to, 0, copy_bytes);
    std::memcpy(copy.to, copy.from, copy.read);
    return true;
  });
}

}  // namespace emulator
