#pragma once

#include <cstdint>

#include "kvcache/core/error.hpp"

namespace kvcache {

enum class memory_space : std::uint8_t { host, device };

namespace detail {

inline void require_space(memory_space of_view, memory_space of_kernel) {
  require(of_view == of_kernel, of_kernel == memory_space::host ? "a CPU kernel was given a view of device memory"
                                                                : "a CUDA kernel was given a view of host memory");
}

}  // namespace detail
}  // namespace kvcache
