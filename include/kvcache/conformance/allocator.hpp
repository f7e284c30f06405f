#pragma once

#include <cstddef>
#include <vector>

#include "kvcache/alloc/block_allocator.hpp"
#include "kvcache/conformance/support.hpp"

namespace kvcache::conformance {

/// Drains and refills pools of several sizes in random order. Throws `failure`.
template <block_allocator Allocator>
void check_allocator() {
  using detail::expect;
  detail::seeded_random random;
  for (const std::size_t blocks : {1U, 2U, 63U, 64U, 65U, 4097U}) {
    Allocator allocator = Allocator(blocks);
    std::vector<block_id> taken;
    std::vector<bool> is_taken(blocks);
    for (std::size_t step = 0; step < 16 * blocks; ++step) {
      expect(allocator.available() == blocks - taken.size(), "available() is ", allocator.available(), " with ",
             taken.size(), " of ", blocks, " blocks taken");
      const bool is_draining = step / (4 * blocks) % 2 == 0;
      if (!taken.empty() && random.below(8) < (is_draining ? 1 : 7)) {
        const block_id block = random.take_from(taken);
        is_taken[static_cast<std::size_t>(block)] = false;
        allocator.give_back(block);
      } else if (const auto block = allocator.take()) {
        const auto index = static_cast<std::size_t>(*block);
        expect(index < blocks, "take() gave block ", index_of(*block), " from a pool of ", blocks);
        expect(!is_taken[index], "take() gave block ", index, ", which was already taken");
        is_taken[index] = true;
        taken.push_back(*block);
      } else {
        expect(taken.size() == blocks, "take() gave nothing with ", blocks - taken.size(), " blocks free");
      }
    }
  }
}

}  // namespace kvcache::conformance
