#pragma once

#include <memory>
#include <span>
#include <vector>

#include "support/device_adapter.hpp"

namespace test {

struct cpu_device {
  using backend = kvcache::cpu_backend;

  cpu_device(const variant& way, int threads) : context(threads, static_cast<kvcache::instruction_set>(way.code)) {}

  static kvcache::batch_view prepare(auto& cache) { return cache.prepare(); }

  template <class T>
  std::span<T> upload(const std::vector<T>& values) {
    const auto copy = std::make_shared<std::vector<T>>(values);
    buffers.push_back(copy);
    return *copy;
  }

  template <class T>
  static std::vector<T> download(std::span<T> values) {
    return {values.begin(), values.end()};
  }

  kvcache::cpu_context context;
  std::vector<std::shared_ptr<void>> buffers;
};

}  // namespace test
