#pragma once

#include "kvcache/core/error.hpp"
#include "kvcache/core/model_shape.hpp"
#include "kvcache/core/visibility.hpp"
#include "kvcache/eviction/orders.hpp"

namespace kvcache {

/// StreamingLLM: a sequence keeps its first few tokens, the attention sinks, and a window of its
/// latest, so it runs in constant memory. This is lossy, and tokens computed after the first loss are
/// never shared with other requests. `Order` reclaims idle blocks.
template <eviction_policy Order = lru>
class sink_window : public Order {
 public:
  sink_window() = default;
  explicit sink_window(token_retention retention) : retention_(retention) {
    detail::require_between("sinks", retention.sinks, 0, detail::longest_sequence - 1);
    detail::require_between("window", retention.window, 1, detail::longest_sequence - retention.sinks);
  }

  [[nodiscard]] token_retention retention() const noexcept { return retention_; }

 private:
  token_retention retention_{.sinks = 4, .window = 1020};
};
static_assert(eviction_policy<sink_window<>>);

}  // namespace kvcache
