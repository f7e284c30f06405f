#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "kvcache/alloc/block_allocator.hpp"
#include "kvcache/core/detail/fixed_array.hpp"

namespace kvcache {

/// Reuses the block that was freed last, whose memory is the likeliest to be in a hardware cache.
class free_list {
 public:
  explicit free_list(std::size_t blocks) : free_(static_cast<std::int32_t>(blocks)) {}

  [[nodiscard]] std::optional<block_id> take() noexcept {
    if (available() == 0) return std::nullopt;
    return block_id{free_.take()};
  }
  void give_back(block_id block) noexcept { free_.give_back(index_of(block)); }
  [[nodiscard]] std::size_t available() const noexcept { return static_cast<std::size_t>(free_.available()); }

 private:
  detail::index_pool free_;
};
static_assert(block_allocator<free_list>);

}  // namespace kvcache
