#pragma once

// A back end behind `any_cache`, so that the tests of states, index planes and summaries are compiled once for all.

#include <cstddef>
#include <kvcache/any_cache.hpp>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace test {

class any_device {
 public:
  virtual ~any_device() = default;

  virtual kvcache::detail::any_context context() = 0;
  [[nodiscard]] virtual CUstream_st* stream() const = 0;
  /// It lasts as long as the device.
  virtual std::span<std::byte> allocate(std::size_t bytes) = 0;
  /// In either direction. It waits for earlier work, and throws what that found wrong.
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;

  template <class T>
  std::span<T> upload(const std::vector<T>& values) {
    const std::span<std::byte> bytes = allocate(values.size() * sizeof(T));
    copy(bytes.data(), values.data(), bytes.size());
    return {reinterpret_cast<T*>(bytes.data()), values.size()};
  }
  template <class T>
  std::vector<T> download(std::span<T> values) {
    std::vector<T> copied(values.size());
    copy(copied.data(), values.data(), values.size_bytes());
    return copied;
  }
};

// Each back end defines these two. Its pool types have these names.
inline const std::vector<std::string> pool_names{"f32",  "f16", "bf16",    "int8",  "int8-int4",
                                                 "int4", "fp8", "grouped", "latent"};
std::unique_ptr<any_device> make_any_device();
const std::vector<kvcache::pool_type>& device_pools();

}  // namespace test
