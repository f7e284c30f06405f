#pragma once

#include <cassert>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>
#include <type_traits>

#include "kvcache/core/error.hpp"
#include "kvcache/core/ids.hpp"

namespace kvcache::detail {

struct calls_free {
  void operator()(void* memory) const noexcept { std::free(memory); }
};

/// Zeroed elements at a fixed address. It comes from calloc, so a large array sized for the worst
/// case costs only the pages that are touched.
template <class T>
  requires std::is_trivially_copyable_v<T>
class fixed_array {
 public:
  fixed_array() = default;
  explicit fixed_array(std::int64_t size)
      : data_(std::calloc(static_cast<std::size_t>(size > 0 ? size : 1), sizeof(T))), size_(size) {
    if (!data_) throw_or_abort(std::bad_alloc());
  }

  [[nodiscard]] T* data() noexcept { return static_cast<T*>(data_.get()); }
  [[nodiscard]] const T* data() const noexcept { return static_cast<const T*>(data_.get()); }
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

  std::unique_ptr<void, calls_free> data_;  // untyped, so that it is compiled once
  std::int64_t size_ = 0;
};

/// A stack that never reallocates, so pushing cannot fail halfway through an operation.
template <class T>
class fixed_stack {
 public:
  fixed_stack() = default;
  explicit fixed_stack(std::int64_t capacity) : items_(capacity) {}

  void push(const T& item) noexcept { items_[size_++] = item; }
  T pop() noexcept { return items_[--size_]; }
  void shrink(std::int64_t size) noexcept { size_ = size; }

  [[nodiscard]] std::int64_t size() const noexcept { return size_; }
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }
  [[nodiscard]] T& operator[](std::int64_t index) noexcept { return items_[index]; }
  [[nodiscard]] const T& operator[](std::int64_t index) const noexcept { return items_[index]; }
  [[nodiscard]] const T* begin() const noexcept { return items_.data(); }
  [[nodiscard]] const T* end() const noexcept { return items_.data() + size_; }

 private:
  fixed_array<T> items_;
  std::int64_t size_ = 0;
};

/// Hands out the indices below a capacity: the last one returned, or else the lowest never used.
class index_pool {
 public:
  explicit index_pool(std::int32_t capacity) : returned_(capacity), capacity_(capacity) {}

  /// Needs `available() > 0`.
  [[nodiscard]] std::int32_t take() noexcept { return returned_.empty() ? unused_++ : returned_.pop(); }
  /// What `take` would return.
  [[nodiscard]] std::int32_t next() const noexcept {
    return returned_.empty() ? unused_ : returned_[returned_.size() - 1];
  }
  void give_back(std::int32_t index) noexcept { returned_.push(index); }
  [[nodiscard]] std::int64_t available() const noexcept { return capacity_ - unused_ + returned_.size(); }
  [[nodiscard]] std::int64_t taken() const noexcept { return unused_ - returned_.size(); }

 private:
  fixed_stack<std::int32_t> returned_;
  std::int32_t capacity_;
  std::int32_t unused_ = 0;
};

}  // namespace kvcache::detail
