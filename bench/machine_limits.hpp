#pragma once

#include <chrono>
#include <kvcache/cpu/cpu_context.hpp>
#include <kvcache/cpu/detail/page_buffer.hpp>

namespace bench {

template <class Work>
double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// Measures what all of a context's threads can do together.
class machine_limits {
 public:
  explicit machine_limits(const kvcache::cpu_context& context);

  /// The best of several patterns of reading a buffer far larger than any cache.
  [[nodiscard]] double bytes_per_second() const;
  /// In fp32, on the widest vectors. A multiply-add counts as two.
  [[nodiscard]] double flops_per_second() const;

 private:
  const kvcache::cpu_context* context_;
  kvcache::detail::page_buffer buffer_;
};

}  // namespace bench
