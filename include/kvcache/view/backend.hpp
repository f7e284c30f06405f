#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "kvcache/core/config.hpp"
#include "kvcache/core/layer_groups.hpp"
#include "kvcache/view/batch_view.hpp"
#include "kvcache/view/layer_view.hpp"

namespace kvcache {

/// The sizes from which a back end allocates, once.
struct backend_shape {
  std::size_t blocks = 0;
  std::size_t block_bytes = 0;
  std::span<std::byte> memory{};  ///< The pool to borrow, or empty to allocate one.
  std::int64_t table_words = 0;
  std::span<const layer_place> places{};
  int groups = 0;
  int most_rows = 0;  ///< These three are the older names of the next three. A cache sets all six.
  std::int64_t most_tokens = 0;
  std::int64_t most_masses = 0;
  int max_rows = most_rows;               ///< In one batch.
  std::int64_t max_tokens = most_tokens;  ///< In one batch.
  std::int64_t max_masses = most_masses;  ///< In one batch.
  int state_parts = 0;                    ///< As in the plans.
  std::size_t summary_bytes = 0;          ///< For each block, and a multiple of 16. It is 0 without selective reading.
  /// The last so many `blocks` belong in slow memory, at the addresses that follow the others. Unless the pool is
  /// borrowed, that takes a back end with `static constexpr bool has_slow_memory = true`.
  std::size_t slow_blocks = 0;
  std::string_view slow_folder{};
};

/// Owns the memory that kernels read, and applies each step's plan to it. Its addresses never change,
/// not even when it is moved. If it has a `check` or a `check_device`, those get the arguments of `cache::prepare`
/// first, and may throw while nothing has changed.
template <class Backend>
concept cache_backend = std::constructible_from<Backend, const backend_shape&> && std::movable<Backend> &&
                        requires(Backend backend, const step_plan& plan) {
                          { Backend::space } -> std::convertible_to<memory_space>;
                          // What `block_layout::native` stands for.
                          { Backend::native_layout } -> std::convertible_to<block_layout>;
                          { backend.pool() } -> std::same_as<std::byte*>;
                          // Its copies of the tables, zero at first, and of the shape's places.
                          { backend.table_words() } -> std::same_as<const std::int32_t*>;
                          { backend.places() } -> std::same_as<const layer_place*>;
                          // Makes the copies and table edits. The plan outlives the batch's use.
                          { backend.apply(plan) } -> std::same_as<batch_view>;
                        };

/// What states, trees of drafts, bidirectional media and encoders need besides. With `static constexpr bool
/// applies_whole_plans = true`, a back end promises that `apply` clears the plan's `zeroed_blocks`, and gives the batch
/// its `state_parts`, `state_blocks`, `ancestors`, `mask_positions` and `encoder_rows`.
template <class Backend>
concept whole_plan_backend = cache_backend<Backend> && Backend::applies_whole_plans;

/// What selective reading needs besides: an array of the shape's `summary_bytes` for each block, in fast memory and
/// 16-byte aligned. Each of a plan's copies copies the block's part of it too.
template <class Backend>
concept summary_backend = cache_backend<Backend> && requires(Backend backend) {
  { backend.summaries() } -> std::same_as<std::byte*>;
};

/// What a `budget` needs besides: `apply` gives the batch a zeroed `block_mass` of
/// the plan's size, and these two bring it back to the host without waiting.
template <class Backend>
concept mass_backend = cache_backend<Backend> && requires(Backend backend) {
  // Starts to fetch the latest batch's mass. False if earlier ones leave no room for it.
  { backend.fetch_mass() } -> std::same_as<bool>;
  // The oldest that was fetched and not yet taken, valid until the next call. Empty if it has not arrived.
  { backend.take_mass() } -> std::same_as<std::span<const float>>;
};

}  // namespace kvcache
