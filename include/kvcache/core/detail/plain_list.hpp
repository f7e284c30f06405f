#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <new>
#include <type_traits>

#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/core/detail/fixed_array.hpp"
#include "kvcache/core/error.hpp"

namespace kvcache::detail {

[[KVCACHE_NOINLINE]] inline void reallocate(std::unique_ptr<void, calls_free>& memory, std::size_t bytes) {
  void* const moved = std::realloc(memory.get(), bytes);
  if (moved == nullptr) throw_or_abort(std::bad_alloc());
  [[maybe_unused]] const void* const freed = memory.release();
  memory.reset(moved);
}

/// A little of std::vector, for trivial types. Each type of vector would add to the time that a user's file compiles
/// in.
template <class T>
class plain_list {
 public:
  T& push_back(T item) {
    static_assert(std::is_trivially_copyable_v<T>);
    if (size_ == capacity_) {
      reallocate(data_, (2 * size_ + 8) * sizeof(T));
      capacity_ = 2 * size_ + 8;
    }
    return *new (data() + size_++) T(item);
  }
  void clear() noexcept { size_ = 0; }

  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }
  [[nodiscard]] T* data() const noexcept { return static_cast<T*>(data_.get()); }
  [[nodiscard]] T* begin() const noexcept { return data(); }
  [[nodiscard]] T* end() const noexcept { return data() + size_; }
  [[nodiscard]] T& operator[](std::size_t index) const noexcept { return data()[index]; }

 private:
  std::unique_ptr<void, calls_free> data_;
  std::size_t size_ = 0;
  std::size_t capacity_ = 0;
};

}  // namespace kvcache::detail
