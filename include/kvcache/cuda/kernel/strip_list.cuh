#pragma once

#include <cstdint>

#include "kvcache/cuda/kernel/schedule.cuh"

namespace kvcache::detail::cuda {

/// Where a strip is stored, and who sees it.
struct alignas(16) strip {
  block_id block;
  block_id staged;        ///< Holds its keys, if the part is staged.
  std::int32_t position;  ///< Of its first key.
  std::uint16_t present;  ///< A bit for each key that some query of the tile sees. The others may be stale.
  key_part part;
  bool is_plain;  ///< Every query sees every key.

  [[nodiscard]] __device__ token_place place(int block_size) const noexcept {
    return {block, position & (block_size - 1)};
  }
  [[nodiscard]] __device__ bool has(int key) const noexcept { return (present >> key & 1) != 0; }
};

/// The strips of the steps to come. A warp looks up 32 at a time, a lane each, so that a step neither waits for the
/// block table nor spends instructions on it.
template <int StepKeys>
class strip_list {
 public:
  static constexpr int strips = StepKeys / strip_keys;
  /// A step's strips stay until this many more steps have been looked up.
  static constexpr int batch = warp_threads / strips;

  /// Looks up the steps from turn `first_turn` on. Turn i takes step steps.begin + i × stride.
  template <class Layer>
  __device__ void look_up(const Layer& layer, const attention_job& job, const piece& part, position_range steps,
                          int stride, int first_turn) noexcept {
    const int number = steps.begin + (first_turn + lane_index() / strips) * stride;
    if (number >= steps.end) return;
    const query_tile& tile = part.tile;
    const key_step step = part.template step<StepKeys>(number);
    const int first = step.first + lane_index() % strips * strip_keys;

    // A strip that nobody sees borrows the nearest block that is seen.
    const int nearest = lesser(greater(first, step.keys.begin), step.keys.end - 1) & -strip_keys;
    const key_run run = locate(layer, job, tile.row.table_row, nearest,
                               staged_storage<typename Layer::storage> && is_staged(step.part));
    const auto below = [&](int key) { return (1U << lesser(greater(key - first, 0), strip_keys)) - 1; };
    const bool is_held = run.place.is_held();
    const auto present = static_cast<std::uint16_t>(is_held ? below(step.keys.end) & ~below(step.keys.begin) : 0);
    const bool is_plain = present == UINT16_MAX &&
                          job.visible_to(tile, tile.queries - 1, step.part).begin <= run.position &&
                          run.position + strip_keys <= job.visible_to(tile, 0, step.part).end;
    of(first_turn)[lane_index()] = {.block = is_held ? run.place.block : block_id{0},
                                    .staged = is_held ? run.place.staged : block_id{0},
                                    .position = run.position,
                                    .present = present,
                                    .part = step.part,
                                    .is_plain = is_plain};
  }

  [[nodiscard]] __device__ strip* of(int turn) noexcept { return strips_ + (turn & (2 * batch - 1)) * strips; }

 private:
  strip strips_[2 * warp_threads];
};

}  // namespace kvcache::detail::cuda
