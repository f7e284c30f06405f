#pragma once

#include <concepts>
#include <cstdint>
#include <iterator>
#include <span>
#include <type_traits>

#include "kvcache/core/host_device.hpp"

namespace kvcache {

/// Like std::span, but device code can use it too. Its index is signed.
template <class T>
class array_ref {
 public:
  constexpr array_ref() = default;
  KVCACHE_HOST_DEVICE constexpr array_ref(T* data, std::int64_t size) noexcept : data_(data), size_(size) {}

  /// From a vector, an array or a span.
  template <class Range>
    requires(!std::is_same_v<std::remove_cvref_t<Range>, array_ref>) && std::ranges::borrowed_range<Range> &&
            requires(Range range) {
              { std::data(range) } -> std::convertible_to<T*>;
            }
  constexpr array_ref(Range&& range) noexcept : array_ref(std::data(range), std::ssize(range)) {}

  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr T* data() const noexcept { return data_; }
  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr std::int64_t size() const noexcept { return size_; }
  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr bool empty() const noexcept { return size_ == 0; }
  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr T* begin() const noexcept { return data_; }
  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr T* end() const noexcept { return data_ + size_; }
  [[nodiscard]] KVCACHE_HOST_DEVICE constexpr T& operator[](std::int64_t index) const noexcept { return data_[index]; }

 private:
  T* data_ = nullptr;
  std::int64_t size_ = 0;
};

}  // namespace kvcache
