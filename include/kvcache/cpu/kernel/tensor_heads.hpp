#pragma once

#include <cstdint>

#include "kvcache/core/array_ref.hpp"
#include "kvcache/view/tensor.hpp"

namespace kvcache::detail::cpu {

inline void read_head(const shaped_tensor<const void>& tensor, std::int64_t token, int head, array_ref<float> values) noexcept {
  tensor.visit(token, head, [values](const auto* channels) {
    for (std::int64_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(channels[i]);
  });
}

inline void write_head(const shaped_tensor<void>& tensor, std::int64_t token, int head, array_ref<const float> values) noexcept {
  tensor.visit(token, head, [values]<class T>(T* channels) {
    for (std::int64_t i = 0; i < values.size(); ++i) channels[i] = T(values[i]);
  });
}

}  // namespace kvcache::detail::cpu
