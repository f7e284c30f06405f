#pragma once

#include <algorithm>
#include <cstddef>
#include <kvcache/alloc/block_allocator.hpp>
#include <optional>
#include <random>
#include <vector>

namespace bench {

/// Scatters a sequence over the pool, as a long-running server does.
class shuffled_allocator {
 public:
  explicit shuffled_allocator(std::size_t blocks) {
    for (std::size_t block = 0; block < blocks; ++block) free_.push_back(static_cast<kvcache::block_id>(block));
    std::shuffle(free_.begin(), free_.end(), std::mt19937(1));
  }

  [[nodiscard]] std::optional<kvcache::block_id> take() noexcept {
    if (free_.empty()) return std::nullopt;
    const kvcache::block_id block = free_.back();
    free_.pop_back();
    return block;
  }
  void give_back(kvcache::block_id block) noexcept { free_.push_back(block); }
  [[nodiscard]] std::size_t available() const noexcept { return free_.size(); }

 private:
  std::vector<kvcache::block_id> free_;
};
static_assert(kvcache::block_allocator<shuffled_allocator>);

}  // namespace bench
