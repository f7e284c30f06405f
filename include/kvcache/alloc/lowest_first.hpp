#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "kvcache/alloc/block_allocator.hpp"
#include "kvcache/core/detail/arithmetic.hpp"

namespace kvcache {

/// Takes the free block with the lowest id, so a prompt's blocks ascend through memory however
/// earlier ones were freed. It keeps a little over one bit a block.
class lowest_first {
 public:
  explicit lowest_first(std::size_t blocks) {
    std::size_t words = blocks;
    do {
      words = detail::ceil_div(words, word_bits);
      levels_.emplace_back(words);
    } while (words > 1);
    for (std::size_t block = 0; block < blocks; ++block) give_back(static_cast<block_id>(block));
  }

  [[nodiscard]] std::optional<block_id> take() noexcept {
    if (available_ == 0) return std::nullopt;
    std::size_t index = 0;
    for (auto level = levels_.rbegin(); level != levels_.rend(); ++level) {
      index = index * word_bits + static_cast<std::size_t>(std::countr_zero((*level)[index]));
    }
    const auto block = static_cast<block_id>(index);
    for (auto& level : levels_) {
      std::uint64_t& word = level[index / word_bits];
      word &= ~bit(index);
      if (word != 0) break;
      index /= word_bits;
    }
    --available_;
    return block;
  }

  void give_back(block_id block) noexcept {
    auto index = static_cast<std::size_t>(block);
    for (auto& level : levels_) {
      level[index / word_bits] |= bit(index);
      index /= word_bits;
    }
    ++available_;
  }

  [[nodiscard]] std::size_t available() const noexcept { return available_; }

 private:
  static constexpr std::size_t word_bits = 64;
  static constexpr std::uint64_t bit(std::size_t index) noexcept { return std::uint64_t{1} << (index % word_bits); }

  /// A tree of bitmaps. Level 0 has a set bit for each free block. Each higher level has a set bit for each non-zero
  /// word of the level below.
  std::vector<std::vector<std::uint64_t>> levels_;
  std::size_t available_ = 0;
};
static_assert(block_allocator<lowest_first>);

}  // namespace kvcache
