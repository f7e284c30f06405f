#pragma once

#include <algorithm>
#include <cstdint>

#include "kvcache/cpu/cpu_context.hpp"

namespace kvcache::detail::cpu {

/// Calls `visit(token, head)` for every pair, on several threads if there are enough to be worth it.
template <class Visit>
void for_each_head(const cpu_context& context, std::int64_t tokens, int heads, const Visit& visit) {
  constexpr std::int64_t min_share = 32;
  const std::int64_t pairs = tokens * heads;
  const std::int64_t workers = std::clamp<std::int64_t>(pairs / min_share, 1, context.threads());
  context.parallel_for(static_cast<int>(workers), [&](int worker) {
    for (std::int64_t pair = pairs * worker / workers; pair < pairs * (worker + 1) / workers; ++pair) {
      visit(pair % tokens, static_cast<int>(pair / tokens));
    }
  });
}

}  // namespace kvcache::detail::cpu
