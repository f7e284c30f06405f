#pragma once

#include <cassert>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>
#include <type_traits>
#include <vector>

#include "kvcache/core/error.hpp"
#include "kvcache/core/ids.hpp"

namespace kvcache::detail {

struct calls_free {
  void operator()(void* memory) const noexcept { std::free(memory); }
};

/// Zeroed elements at a fixed address. Unlike a vector it comes from calloc, so a large array sized for the worst
/// case costs only the pages that are touched.
template <class T>
  requires std::is_trivially_copyable_v<T>
class fixed_array {
 public:
  fixed_array() = default;
  explicit fixed_array(std::int64_t size)
      : data_(static_cast<T*>(std::calloc(static_cast<std::size_t>(size > 0 ? size : 1), sizeof(T)))), size_(size) {
    if (!data_) throw_or_abort(std::bad_alloc());
  }

  [[nodiscard]] T* data() noexcept { return data_.get(); }
  [[nodiscard]] const T* data() const noexcept { return data_.get(); }
  [[nodiscard]] std::int64_t size() const noexcept { return size_; }

  [[nodiscard]] T& operator[](std::int64_t index) noexcept { return data()[checked(index)]; }
  [[nodiscard]] const T& operator[](std::int64_t index) const noexcept { return data()[checked(index)]; }
  [[nodiscard]] T& operator[](block_id block) noexcept { return (*this)[index_of(block)]; }
  [[nodiscard]] const T& operator[](block_id block) const noexcept { return (*this)[index_of(block)]; }

 private:
  [[nodiscard]] std::int64_t checked(std::int64_t index) const noexcept {
    assert(0 <= index && index < size_);
    return index;
  }

  std::unique_ptr<T, calls_free> data_;
  std::int64_t size_ = 0;
};

/// Hands out the indices below a capacity: the last one returned, or else the lowest never used. It never allocates
/// after its construction.
class index_pool {
 public:
  explicit index_pool(std::int32_t capacity) : capacity_(capacity) {
    returned_.reserve(static_cast<std::size_t>(capacity));
  }

  /// Needs `available() > 0`.
  [[nodiscard]] std::int32_t take() noexcept {
    if (returned_.empty()) return unused_++;
    const std::int32_t index = returned_.back();
    returned_.pop_back();
    return index;
  }
  /// What `take` would return.
  [[nodiscard]] std::int32_t next() const noexcept { return returned_.empty() ? unused_ : returned_.back(); }
  void give_back(std::int32_t index) noexcept { returned_.push_back(index); }
  [[nodiscard]] std::int64_t available() const noexcept { return capacity_ - taken(); }
  [[nodiscard]] std::int64_t taken() const noexcept { return unused_ - std::ssize(returned_); }

 private:
  std::vector<std::int32_t> returned_;
  std::int32_t capacity_;
  std::int32_t unused_ = 0;
};

}  // namespace kvcache::detail
