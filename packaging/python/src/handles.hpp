#pragma once

// What Python holds of a cache and a context. Calls run without the GIL, so each of the two has a lock.

#include <cstdint>
#include <kvcache/any_cache.hpp>
#include <mutex>
#include <utility>

#include "pools.hpp"
#include "tensors.hpp"

namespace kvcache::python {

/// It never waits with the GIL, which the holder of the lock may be waiting for.
[[nodiscard]] inline std::unique_lock<std::mutex> lock(std::mutex& mutex) {
  std::unique_lock held(mutex, std::try_to_lock);
  if (!held) {
    const nb::gil_scoped_release released;
    held.lock();
  }
  return held;
}

/// A pointer that holds a lock.
template <class T>
struct locked {
  std::unique_lock<std::mutex> held;
  T* value;

  T* operator->() const noexcept { return value; }
  T& operator*() const noexcept { return *value; }
};

class cache_handle {
 public:
  cache_handle(const cache_policies& policies, const cache_config& config, device where, array borrowed)
      : place(where), memory_(std::move(borrowed)), cache_(pool_types(), policies, config) {}

  [[nodiscard]] locked<any_cache> use() { return {lock(mutex_), &cache_}; }

  device place;
  std::int64_t batches = 0;  ///< How many were prepared.

 private:
  std::mutex mutex_;
  array memory_;
  any_cache cache_;
};

// Python keeps the cache alive for these.
struct view_handle {
  cache_handle* cache;
};
struct layer_handle : any_layer {
  cache_handle* cache;
};
struct state_handle : any_state {
  cache_handle* cache;
};
struct batch_handle {
  static constexpr std::int64_t whichever_is_latest = -1;
  cache_handle* cache;
  batch_view view;
  std::int64_t number;
};

struct context_handle {
  std::mutex mutex;
  cpu_context* cpu = nullptr;  ///< One of these two is set.
  cuda_context* cuda = nullptr;

  [[nodiscard]] detail::any_context any() const noexcept {
    return cpu != nullptr ? detail::any_context(*cpu) : detail::any_context(*cuda);
  }
};

/// PyTorch gives a stream's address as a number.
[[nodiscard]] inline CUstream_st* stream_of(std::uintptr_t address) noexcept {
  return reinterpret_cast<CUstream_st*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace kvcache::python
