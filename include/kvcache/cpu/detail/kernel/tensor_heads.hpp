#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "kvcache/core/array_ref.hpp"
#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/view/tensor.hpp"

namespace kvcache::detail::cpu {

template <class From, class To>
void convert(const From* from, std::int64_t count, To* to) noexcept {
  if constexpr (std::is_same_v<From, To>) {
    std::copy_n(from, count, to);
  } else {
    for (std::int64_t i = 0; i < count; ++i) to[i] = static_cast<To>(from[i]);
  }
}

/// Stores one head's floats in the tensor's element type. Never inlined, so that every kernel shares one copy.
[[KVCACHE_NOINLINE]] inline void write_head(const shaped_tensor<void>& tensor, std::int64_t token, int head,
                                            array_ref<const float> values) noexcept {
  tensor.visit(token, head, [values](auto* channels) { convert(values.data(), values.size(), channels); });
}

}  // namespace kvcache::detail::cpu
