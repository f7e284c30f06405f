#pragma once

#include <concepts>
#include <cstddef>

#include "kvcache/core/host_device.hpp"

namespace kvcache {

/// For selective reading, each *run* of this many keys of a KV head has one summary.
inline constexpr int summary_tokens = 16;

namespace detail {

/// Stands for the callable that `summarize` receives.
struct any_run {
  KVCACHE_HOST_DEVICE float operator()(int /*token*/, int /*channel*/) const noexcept { return 0; }
};

}  // namespace detail

/// How a run of keys is summarized, and how a query scores that summary. For CUDA, all three functions must be
/// `KVCACHE_HOST_DEVICE`.
///
/// - `bytes(key_size)` is the size of one summary. Each starts at a multiple of 16 bytes if this is one.
/// - `summarize(key, key_size, summary)` fills it. `key(token, channel)` gives a stored value as a float.
/// - `score(query, key_size, summary)` estimates the natural logarithm of the sum of exp(query · key) over the run. The
///   query has been multiplied by the attention's scale.
template <class Summary>
concept key_summary =
    requires(int key_size, detail::any_run key, std::byte* to, const std::byte* summary, const float* query) {
      { Summary::bytes(key_size) } -> std::same_as<int>;
      Summary::summarize(key, key_size, to);
      { Summary::score(query, key_size, summary) } -> std::same_as<float>;
    };

}  // namespace kvcache
