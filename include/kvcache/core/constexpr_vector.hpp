#pragma once

#include <cstddef>
#include <utility>

namespace kvcache::detail {

/// A little of std::vector, which libc++ 14 cannot use at compile time.
template <class T>
class constexpr_vector {
 public:
  constexpr constexpr_vector() = default;
  constexpr constexpr_vector(const constexpr_vector& other) {
    resize(other.size_);
    for (std::size_t index = 0; index < size_; ++index) items_[index] = other[index];
  }
  constexpr constexpr_vector(constexpr_vector&& other) noexcept { swap(other); }
  constexpr constexpr_vector& operator=(constexpr_vector other) noexcept {
    swap(other);
    return *this;
  }
  constexpr ~constexpr_vector() { delete[] items_; }

  /// It can only grow.
  constexpr void resize(std::size_t size) {
    if (size > capacity_) {
      T* const grown = new T[size + size_]();
      capacity_ = size + size_;
      for (std::size_t index = 0; index < size_; ++index) grown[index] = items_[index];
      delete[] std::exchange(items_, grown);
    }
    size_ = size;
  }
  constexpr T* insert(const T* before, T item) {
    const auto place = static_cast<std::size_t>(before - items_);
    resize(size_ + 1);
    for (std::size_t index = size_ - 1; index > place; --index) items_[index] = items_[index - 1];
    items_[place] = item;
    return items_ + place;
  }
  constexpr void push_back(T item) { insert(end(), item); }

  [[nodiscard]] constexpr std::size_t size() const noexcept { return size_; }
  [[nodiscard]] constexpr T* begin() const noexcept { return items_; }
  [[nodiscard]] constexpr T* end() const noexcept { return items_ + size_; }
  [[nodiscard]] constexpr T& front() const noexcept { return items_[0]; }
  [[nodiscard]] constexpr T& back() const noexcept { return items_[size_ - 1]; }
  [[nodiscard]] constexpr T& operator[](std::size_t index) const noexcept { return items_[index]; }

 private:
  constexpr void swap(constexpr_vector& other) noexcept {
    std::swap(items_, other.items_);
    std::swap(size_, other.size_);
    std::swap(capacity_, other.capacity_);
  }

  T* items_ = nullptr;
  std::size_t size_ = 0;
  std::size_t capacity_ = 0;
};

}  // namespace kvcache::detail
