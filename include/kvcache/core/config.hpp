#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/model_shape.hpp"

namespace kvcache {

/// What a cache allows its sequences. Tables and batch arrays are sized from it, once.
struct sequence_limits {
  /// How many can be live at once.
  int sequences = 256;
  /// How many tokens one can hold at once, rounded up to blocks; dropped tokens do not count.
  /// 0 means as many as the pool holds, in tables that are small beside the pool: see `flat_table`.
  int tokens = 0;
  /// How many committed tokens `truncate` can always take back when a window drops old ones, or
  /// keys are staged. They count from the sequence's greatest length, and stop at its cached prefix.
  int rewind = 16;
};

struct prompt_cache_config {
  std::size_t least_tokens = 0;  ///< The older name of `min_tokens`. The greater of the two counts.
  /// How many events can wait for `take_events`. 0 records none.
  std::size_t events = 0;
  /// The time, for times to live. It must not go back. Empty means `std::chrono::steady_clock`.
  std::function<std::chrono::nanoseconds()> clock{};
  /// A shorter prompt is not cached, and a shorter prefix is not reused.
  std::size_t min_tokens = 0;
  /// For a model with states: a checkpoint is also saved at each multiple of this, which is rounded up to blocks.
  std::size_t checkpoint_spacing = 0;
};

/// Lets each query read only the runs of keys that matter most to it. It is lossy, but forgets nothing.
struct selective_reading {
  float share = 1;       ///< Of its context, in the layers that keep every token. 1 reads all, and keeps no summaries.
  int min_tokens = 256;  ///< A query reads at least so many.

  [[nodiscard]] constexpr bool is_on() const noexcept { return share != 1; }
};

struct manager_config {
  model_shape model{};  ///< Its heads and widths may be left 0, if they are the same in all layers.
  std::size_t blocks = 0;
  int block_size = 16;  ///< Tokens in a block: a power of two.
  sequence_limits limits{};
  /// For a format that stages its keys: how many more blocks the f16 keys of a sequence's newest block take. A cache
  /// sets it. Hits and deep truncations then round down to a block.
  int staging_parts = 0;
  prompt_cache_config prompts{};
  /// The bytes of one block, by which the tables are kept under 3% of the pool. A cache sets it, and 0 assumes a small
  /// model in f16.
  std::size_t block_bytes = 0;
  /// Neighbouring layers go to different groups. A run of layers then has about as many in every group, so the pool of
  /// a pipeline stage wastes less.
  bool interleaves_layers = false;
  /// How many blocks one sequence's states take, for all layers together. A cache sets it.
  int state_parts = 0;
  selective_reading reading{};
  std::size_t slow_blocks = 0;  ///< So many of the `blocks`, the last, are in slow memory.
};

/// The order of one layer's values inside a block.
enum class block_layout : std::uint8_t {
  native,           ///< The one that is fastest on the back end.
  token_major,      ///< [plane][token][head][channel]
  head_major,       ///< [head][plane][token][channel]
  transposed_keys,  ///< Like `head_major`, but keys are [channel][token].
  /// Like `transposed_keys`, but int8 and int4 codes are interleaved for a CPU's dot products. Only a view's
  /// accessors find them, and not its strides alone.
  interleaved,
  joined_rows,  ///< [head][token][plane][channel], as in vLLM. The planes' codes must be of one size.
};

/// A second region of the pool, which kernels address like the first. Old and seldom read blocks move there.
struct slow_memory_config {
  std::size_t bytes = 0;
  /// On the CPU it is a file in this folder, which has no name and ends with the cache. CUDA uses pinned host memory.
  std::string folder{};
};

/// Give either `pool_bytes` or `memory`.
struct cache_config {
  model_shape model{};
  std::size_t pool_bytes = 0;     ///< The cache allocates and owns a pool of at most this size.
  std::span<std::byte> memory{};  ///< The cache borrows this: 16-byte aligned, and outliving it.
  int block_size = 0;             ///< Tokens in a block: a power of two. 0 means 16, or more with staged keys.
  block_layout layout = block_layout::native;
  sequence_limits limits{};
  prompt_cache_config prompts{};
  selective_reading reading{};
  slow_memory_config slow_memory{};  ///< It adds to `pool_bytes`, and cannot go with `memory`.
};

namespace detail {

inline constexpr std::size_t max_blocks = std::size_t{1} << 26U;

constexpr void validate(const sequence_limits& limits) {
  require_between("limits.sequences", limits.sequences, 1, 1 << 16);
  require_between("limits.tokens", limits.tokens, 0, longest_sequence);
  require_between("limits.rewind", limits.rewind, 0, longest_sequence);
}

constexpr void validate(selective_reading reading) {
  require(0 < reading.share && reading.share <= 1, "reading.share must be above 0, and at most 1");
  require_between("reading.min_tokens", reading.min_tokens, 1, longest_sequence);
}

[[nodiscard]] inline manager_config validated(manager_config config) {
  validate_block_size(config.block_size);
  require_between("staging_parts", config.staging_parts, 0, 8);
  require_between("blocks", config.blocks, 1, max_blocks);
  require_between("block_bytes", config.block_bytes, 0, (std::size_t{1} << 62U) / config.blocks);
  validate(config.limits);
  require_between("prompts.events", config.prompts.events, 0, max_blocks);
  require_between("prompts.checkpoint_spacing", config.prompts.checkpoint_spacing, 0, longest_sequence);
  require_between("state_parts", config.state_parts, 0, static_cast<int>(config.blocks));
  validate(config.reading);
  require_between("slow_blocks", config.slow_blocks, 0, config.blocks - 1);
  config.prompts.min_tokens = greater(config.prompts.min_tokens, config.prompts.least_tokens);
  return config;
}

}  // namespace detail
}  // namespace kvcache
