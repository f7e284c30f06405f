#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "kvcache/conformance/support.hpp"
#include "kvcache/eviction/eviction_policy.hpp"

namespace kvcache::conformance {

/// Stores, reuses, releases and offers blocks in random order, as a manager would, and checks that `take` only returns
/// a block that is on offer. Throws `failure`.
template <eviction_policy Policy>
void check_eviction(Policy policy = {}) {
  constexpr std::size_t blocks = 40;
  policy.resize(blocks);
  const token_retention retention = detail::retention_of(policy);
  detail::expect(retention.sinks >= 0 && retention.window >= (retention.sinks > 0 ? 1 : 0), "retention() has ",
                 retention.sinks, " sinks and a window of ", retention.window);

  detail::seeded_random random;
  std::vector<block_id> free;
  std::vector<block_id> held;
  std::vector<block_id> idle;  // unused but not yet evictable, like a block that has a cached successor
  std::vector<block_id> offered;
  while (free.size() < blocks) free.push_back(static_cast<block_id>(free.size()));
  const auto move = [&](std::vector<block_id>& from, std::vector<block_id>& to) {
    return to.emplace_back(random.take_from(from));
  };

  for (int step = 0; step < 20'000; ++step) {
    const int action = random.below(8);
    if constexpr (learning_policy<Policy>) {
      if (action == 1 && !held.empty()) policy.finish(held.back(), random.below(1000));
    }
    if (action == 0 && !free.empty()) {
      [[maybe_unused]] const block_id parent = held.empty() ? detail::no_block : held.back();
      move(free, held);
      if constexpr (learning_policy<Policy>)
        policy.introduce(held.back(),
                         {static_cast<std::uint64_t>(random.below(100)) * 0x9E37'79B9'7F4A'7C15U, parent, 16});
      policy.record(held.back(), block_event::stored);
    }
    if (action == 1 && !held.empty()) policy.record(move(held, idle), block_event::released);
    if (action == 2 && !idle.empty()) policy.record(move(idle, held), block_event::reused);
    if ((action == 3 || action == 4) && !idle.empty()) policy.offer(move(idle, offered));
    if (action == 5 && !offered.empty()) policy.withdraw(move(offered, idle));
    if (action == 6 && !held.empty()) policy.record(held[random.below(held.size())], block_event::reused);
    if (action == 7 && !offered.empty()) {
      const block_id block = free.emplace_back(policy.take());
      detail::expect(std::erase(offered, block) == 1, "take() gave block ", index_of(block),
                     ", which was not on offer");
    }
  }
}

}  // namespace kvcache::conformance
