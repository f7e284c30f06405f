#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace kvcache::detail {

/// Uninitialised memory on a cache-line boundary, and on huge pages if it is large and the system has them.
class page_buffer {
 public:
  page_buffer() = default;
  explicit page_buffer(std::size_t bytes) : size_(bytes) {
    constexpr std::size_t huge_page = std::size_t{2} << 20U;
    const std::align_val_t alignment{bytes >= huge_page ? huge_page : 64};
    data_ = {static_cast<std::byte*>(::operator new(bytes, alignment)), deleter{alignment}};
#if defined(__linux__)
    if (bytes >= huge_page) ::madvise(data_.get(), bytes, MADV_HUGEPAGE);  // a refusal costs only speed
#endif
  }

  [[nodiscard]] std::byte* data() const noexcept { return data_.get(); }
  [[nodiscard]] std::size_t size() const noexcept { return data_ ? size_ : 0; }

 private:
  struct deleter {
    std::align_val_t alignment;
    void operator()(std::byte* data) const noexcept { ::operator delete(data, alignment); }
  };

  std::unique_ptr<std::byte, deleter> data_;
  std::size_t size_ = 0;
};

/// Working memory that only grows, so that a steady step allocates nothing.
class growing_buffer {
 public:
  /// Returns room for `count` elements. Growing discards the earlier contents.
  template <class T>
  [[nodiscard]] T* at_least(std::int64_t count) {
    const std::size_t bytes = static_cast<std::size_t>(count) * sizeof(T);
    if (memory_.size() < bytes) memory_ = page_buffer(2 * bytes);
    return reinterpret_cast<T*>(memory_.data());
  }

 private:
  page_buffer memory_;
};

}  // namespace kvcache::detail
