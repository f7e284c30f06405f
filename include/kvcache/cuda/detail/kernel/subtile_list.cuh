#pragma once

#include <cstdint>

#include "kvcache/cuda/detail/kernel/bias.cuh"
#include "kvcache/cuda/detail/kernel/listed_keys.cuh"

namespace kvcache::detail::cuda {

/// Which of a step's keys the queries of a tile see.
enum class coverage : std::uint8_t {
  none,  ///< The step is neither fetched nor computed.
  some,
  all,    ///< Every key is seen by some query.
  plain,  ///< Every key is seen by every query, with no bias.
};

/// Where a subtile is stored, and which of its keys the tile's queries see.
struct alignas(16) subtile {
  block_id block;         ///< Unused with a table of cells.
  block_id staged;        ///< Holds its keys, if the part is staged.
  std::int32_t position;  ///< Of its first key. If its keys are scattered, the first one's number in the list.
  std::uint16_t present;  ///< A bit for each key that some query of the tile sees. The others may be stale.
  key_part part;
  coverage seen;  ///< Of its whole step.

  [[nodiscard]] __device__ bool has(int key) const noexcept { return (present >> key & 1) != 0; }
};

/// Where a subtile's keys are, under a table of cells. Lanes i and i + 16 have the cell of key i, or 0 if it is absent.
struct subtile_cells {
  block_id own;
};

/// Where a subtile's keys are stored. The whole warp must call this.
template <class Layer>
[[nodiscard]] __device__ auto place_of(const Layer& layer, [[maybe_unused]] const query_tile& tile,
                                       const subtile& keys) noexcept {
  if constexpr (lists_cells<decltype(Layer::table)>) {
    const int key = lane_index() % subtile_keys;
    return subtile_cells{block_id{keys.has(key) ? layer.table.cells_of(tile.row.table_row)[keys.position + key] : 0}};
  } else {
    return token_place{keys.block, keys.position & (layer.block_size - 1)};
  }
}

/// Where the keys of a scattered subtile are. Lanes i and i + 16 have the place of key i, or block 0 if it is absent.
struct scattered_keys {
  token_place own;
};

/// Whether the tensor-core kernels can take a storage's keys one by one. Staged keys have ranges for each block.
template <class Layer>
inline constexpr bool scatters_keys = !staged_storage<typename Layer::storage>;

/// The whole warp must call this. A key with a bad table entry is taken out of `keys`.
template <class Layer>
[[nodiscard]] __device__ scattered_keys scattered_place_of(const Layer& layer, const attention_job& job,
                                                           const piece& part, subtile& keys) noexcept {
  const std::int32_t table_row = part.tile.row.table_row;
  const int own = lane_index() % subtile_keys;
  const int key = keys.has(own) ? key_in_table(layer, table_row, listed(job, part, keys.position + own).position) : -1;
  const token_place place = key < 0 ? token_place{} : locate(layer, job, table_row, key, false).place;
  keys.present = static_cast<std::uint16_t>(__ballot_sync(all_lanes, place.is_held() ? 1 : 0));
  return {place.is_held() ? place : token_place{block_id{0}, 0}};
}

/// The subtiles of the steps to come. They are looked up 32 at a time, so that a step neither waits for the block table
/// nor spends instructions on it. `Warps` warps use the list.
template <int StepKeys, int Warps, features Features>
class subtile_list {
 public:
  static constexpr int subtiles = StepKeys / subtile_keys;
  /// A step's subtiles stay until this many more steps have been looked up.
  static constexpr int batch = warp_threads / subtiles;

  /// Looks up the steps of `batch` iterations from `first_iteration` on, where iteration i takes step steps.begin + i ×
  /// stride. All the warps that use the list must call this.
  template <class Layer>
  __device__ void look_up(const Layer& layer, const attention_job& job, const piece& part, position_range steps,
                          int stride, int first_iteration) noexcept {
    // Without a mask, one lane looks up each subtile. With a mask there is much more to read, so `Warps` lanes share
    // it.
    const logit_bias& bias = job.arguments.bias;
    const bool has_mask = Features >= features::bias && bias.has_mask();
    const int sharers = has_mask ? Warps : 1;
    const int thread = Warps == 1 ? lane_index() : thread_index();
    const int index = has_mask ? thread / Warps : thread;
    if (index >= warp_threads) return;

    const query_tile& tile = part.tile;
    const int number = steps.begin + (first_iteration + index / subtiles) * stride;
    subtile keys{};
    if (number < steps.end) keys = find(layer, job, part, part.template step<StepKeys>(number), index % subtiles);
    const position_range shared = job.visible_to_all<Features>(tile, keys.part);
    bool is_plain = (bias.slopes == nullptr || bias.mask_holds_distances) && shared.begin <= keys.position &&
                    keys.position + subtile_keys <= shared.end;
    if constexpr (Features == features::lists) is_plain |= part.is_scattered;
    if (has_mask) {
      auto [seen, is_zero] =
          summarize_mask<subtile_keys>(job, tile, keys.part, keys.position, keys.present, thread % Warps, Warps);
#pragma unroll
      for (int bit = 1; bit < Warps; bit *= 2) seen |= __shfl_xor_sync(all_lanes, seen, bit);
      keys.present = static_cast<std::uint16_t>(seen);
      is_plain &= is_zero;
    }
    keys.seen = coverage_of(keys.present, is_plain, subtiles * sharers);
    if (thread == index * sharers) of(first_iteration)[index] = keys;
  }

  [[nodiscard]] __device__ subtile* of(int iteration) noexcept {
    return subtiles_ + (iteration & (2 * batch - 1)) * subtiles;
  }

 private:
  template <class Layer>
  [[nodiscard]] __device__ static subtile find(const Layer& layer, const attention_job& job, const piece& part,
                                               key_step step, int index) noexcept {
    const query_tile& tile = part.tile;
    int first = step.first + index * subtile_keys;
    subtile keys{.block = {}, .staged = {}, .position = first, .present = 0, .part = step.part, .seen = {}};
    if (Features == features::lists && job.has_lists()) {
      if (scatters_keys<Layer> && part.is_scattered) {
        keys.present = scattered_present(layer, job, part, step, first);
        return keys;
      }
      if (!step.keys.contains(first)) return keys;
      const auto [position, run] = listed(job, part, first);
      const position_range seen = intersect(run, part.visible[static_cast<int>(step.part)]);
      if (bits_within<subtile_keys>(seen, position) == 0) return keys;
      keys.position = position;
      first = key_in_table(layer, tile.row.table_row, position);
      if (first < 0) return keys;
      step.keys = {seen.begin - position + first, seen.end - position + first};
      if constexpr (lists_cells<decltype(Layer::table)>) step.keys.end = lesser(step.keys.end, layer.table.row_size);
    }
    const unsigned wanted = bits_within<subtile_keys>(step.keys, first);
    if constexpr (lists_cells<decltype(Layer::table)>) {
      const std::int32_t* const cells = layer.table.cells_of(tile.row.table_row) + first;
      bool is_outside = false;
#pragma unroll
      for (int key = 0; key < subtile_keys; ++key) {
        const std::int32_t cell = (wanted >> key & 1U) != 0 ? cells[key] : -1;
        if (layer.has(block_id{cell})) keys.present |= 1U << key;
        is_outside |= cell >= layer.blocks;
      }
      if (is_outside) *job.work.found = fault::bad_cell;
    } else {
      // A subtile that no query sees points at the nearest visible block, so that its address is valid.
      const int nearest = lesser(greater(first, step.keys.begin), step.keys.end - 1) & -subtile_keys;
      const key_run run = locate(layer, job, tile.row.table_row, nearest,
                                 staged_storage<typename Layer::storage> && is_staged(step.part));
      if (!run.place.is_held()) return keys;
      keys.block = run.place.block;
      keys.staged = run.place.staged;
      keys.position = run.position;
      keys.present = static_cast<std::uint16_t>(wanted);
    }
    return keys;
  }

  /// The table is read here only if it may lack a key without that being an error.
  template <class Layer>
  [[nodiscard]] __device__ static std::uint16_t scattered_present(const Layer& layer, const attention_job& job,
                                                                  const piece& part, const key_step& step,
                                                                  int first) noexcept {
    const batch_row& row = part.tile.row;
    unsigned present = 0;
#pragma unroll 1
    for (int key = 0; key < subtile_keys; ++key) {
      const std::int32_t position = listed_position(job, part, step, first + key);
      if (position < 0) continue;
      if constexpr (lists_cells<decltype(Layer::table)>) {
        if (position >= layer.table.row_size || !locate(layer, job, row.table_row, position, false).place.is_held())
          continue;
      } else if (row.has_holes && key_in_table(layer, row.table_row, position) < 0) {
        continue;
      }
      present |= 1U << key;
    }
    return static_cast<std::uint16_t>(present);
  }

  /// The coverage of the calling lane's step, by a vote of the `lanes` adjacent lanes that looked it up.
  [[nodiscard]] __device__ static coverage coverage_of(unsigned present, bool is_plain, int lanes) noexcept {
    static_assert(subtiles * Warps < warp_threads);
    const unsigned step_lanes = ((1U << lanes) - 1) << (lane_index() & -lanes);
    const auto anywhere = [&](bool holds) { return (__ballot_sync(all_lanes, holds ? 1 : 0) & step_lanes) != 0; };
    const bool has_some = anywhere(present != 0);
    const bool lacks_some = anywhere(present != UINT16_MAX);
    const bool needs_mask = anywhere(!is_plain);
    if (lacks_some) return has_some ? coverage::some : coverage::none;
    return needs_mask ? coverage::all : coverage::plain;
  }

  subtile subtiles_[2 * warp_threads];
};

}  // namespace kvcache::detail::cuda
