#pragma once

#include <cstdint>
#include <limits>
#include <utility>

#include "kvcache/core/config.hpp"
#include "kvcache/core/detail/fixed_array.hpp"
#include "kvcache/core/visibility.hpp"

namespace kvcache::detail {

/// Says where in the pool's memory each block is: its *frame*. The manager and its policies know a block by an id that
/// lasts, while tables and plans give its frame, which changes when it moves between fast and slow memory. The fast
/// frames come first. Without slow memory, a block's frame is its id.
class block_frames {
 public:
  /// The heat of a block whose reads no one has counted. It may be read in full by every step.
  static constexpr float unmeasured = (std::numeric_limits<float>::max)() / 4;
  static constexpr std::int32_t no_group = -1;

  struct record {
    block_id frame;
    block_id first;      ///< Of the blocks that it is linked with.
    std::int32_t group;  ///< Where tables have it. A state is in none.
    std::int32_t position;
    std::int32_t pins;     ///< Transfers that know it by its frame.
    float heat;            ///< A running mean of the keys that a step reads from it.
    std::int64_t written;  ///< The last step that wrote to it.
    std::int64_t moved;
  };

  explicit block_frames(const manager_config& config)
      : fast_frames_(static_cast<std::int32_t>(config.blocks - config.slow_blocks)),
        records_(config.slow_blocks > 0 ? static_cast<std::int64_t>(config.blocks) : 0),
        blocks_(records_.size()),
        free_fast_(is_on() ? fast_frames_ : 0),
        free_slow_(static_cast<std::int32_t>(config.slow_blocks)) {
    for (std::int64_t frame = 0; frame < blocks_.size(); ++frame) blocks_[frame] = no_block;
  }

  [[nodiscard]] bool is_on() const noexcept { return records_.size() > 0; }
  [[nodiscard]] block_id frame_of(block_id block) const noexcept { return is_on() ? records_[block].frame : block; }
  /// With slow memory, `no_block` if the frame is free.
  [[nodiscard]] block_id block_in(block_id frame) const noexcept { return is_on() ? blocks_[frame] : frame; }

  /// Keeps a block, and those linked to it, in their frames, until as many calls with −1.
  void pin(block_id block, std::int32_t change) noexcept {
    if (is_on()) records_[block].pins += change;
  }

  // The rest is only for a pool with slow memory.

  [[nodiscard]] record& operator[](block_id block) noexcept { return records_[block]; }
  [[nodiscard]] const record& operator[](block_id block) const noexcept { return records_[block]; }
  [[nodiscard]] position_range region(bool is_fast) const noexcept {
    return is_fast ? position_range{0, fast_frames_}
                   : position_range{fast_frames_, static_cast<std::int32_t>(blocks_.size())};
  }
  [[nodiscard]] bool is_fast(block_id block) const noexcept { return index_of(records_[block].frame) < fast_frames_; }
  [[nodiscard]] std::int64_t free_frames(bool is_fast) const noexcept {
    return (is_fast ? free_fast_ : free_slow_).available();
  }

  /// Gives a new block a frame, which is a fast one if any is free.
  void assign(block_id block, block_id first) noexcept {
    records_[block] = {no_block, first, no_group, 0, 0, unmeasured, 0, 0};
    place(block, take(free_frames(true) > 0));
  }

  [[nodiscard]] block_id take(bool is_fast) noexcept {
    return block_id{is_fast ? free_fast_.take() : fast_frames_ + free_slow_.take()};
  }

  /// The frame that the block leaves is not free until `give_back`. Either frame may be `no_block`.
  void place(block_id block, block_id frame) noexcept {
    if (const block_id left = std::exchange(records_[block].frame, frame); left != no_block) blocks_[left] = no_block;
    if (frame != no_block) blocks_[frame] = block;
  }

  void give_back(block_id frame) noexcept {
    blocks_[frame] = no_block;
    if (index_of(frame) < fast_frames_) return free_fast_.give_back(index_of(frame));
    free_slow_.give_back(index_of(frame) - fast_frames_);
  }

 private:
  std::int32_t fast_frames_;
  fixed_array<record> records_;   // [block]
  fixed_array<block_id> blocks_;  // [frame]
  index_pool free_fast_;
  index_pool free_slow_;
};

}  // namespace kvcache::detail
