#pragma once

// How `attend` shares out a batch that only the device can see. Queries are cut into tiles, and each
// tile's keys into steps. The steps of all tiles and heads are laid end to end, and every thread block
// takes an equal stretch, whatever the sequences' lengths. So a block has at most two pieces that are not
// whole tiles, its first and its last, and `merge_pieces` joins those.

#include <cstdint>
#include <cub/util_type.cuh>

#include "kvcache/cuda/kernel/mass_cells.cuh"
#include "kvcache/cuda/kernel/threads.cuh"
#include "kvcache/cuda/kernel/workspace.cuh"
#include "kvcache/view/attend_options.hpp"

namespace kvcache::detail::cuda {

/// Steps start at multiples of this, so that a tuned kernel finds each *strip* of keys in one block.
inline constexpr int strip_keys = 16;

[[nodiscard]] __device__ inline int first_strip_key(position_range keys) noexcept {
  return keys.begin - keys.begin % strip_keys;
}

/// A token of the batch's tensors, and one of its query heads.
struct query_place {
  std::int64_t token;
  int head;
};

/// One query's softmax over a piece: its largest logit, the sum of its weights, and the weighted values.
struct partial_softmax {
  static constexpr int header = 4;  // keeps the values aligned
  float* floats;

  [[nodiscard]] __device__ float& maximum() const noexcept { return floats[0]; }
  [[nodiscard]] __device__ float& sum() const noexcept { return floats[1]; }
  [[nodiscard]] __device__ float* values() const noexcept { return floats + header; }
};

/// One round of one attention kernel.
struct attention_job {
  attend_arguments arguments;
  workspace work;
  int kv_heads;
  int group_size;
  int value_size;
  int window;
  int staged_block;
  mass_cells cells;
  int tile_queries = 0;
  int step_keys = 0;

  [[nodiscard]] __device__ int steps_in(position_range keys) const noexcept {
    return keys.empty() ? 0 : ceil_div(keys.end - first_strip_key(keys), step_keys);
  }
  /// Starting and finishing a tile costs about a step, which also takes the staged keys.
  [[nodiscard]] __device__ int cost_of(const query_tile& tile) const noexcept {
    return steps_in(tile.keys[0]) + steps_in(tile.keys[1]) + 1;
  }

  [[nodiscard]] __device__ query_place place_of(const query_tile& tile, int kv_head, int query) const noexcept {
    const int number = tile.first_query + query;
    return {tile.row.first_token + tile.first_token + number / group_size, kv_head * group_size + number % group_size};
  }
  [[nodiscard]] __device__ position_range visible_to(const query_tile& tile, int query, key_part part) const noexcept {
    const int token = tile.first_token + (tile.first_query + query) / group_size;
    return visible_part(part, tile.row.position(token), window, tile.row.retention, staged_block);
  }

  /// −1 for a query that reports no mass.
  [[nodiscard]] __device__ std::int64_t first_cell(const query_tile& tile, int kv_head, int query) const noexcept {
    const query_place place = place_of(tile, kv_head, query);
    return cells.first_of(tile.row, static_cast<int>(place.token - tile.row.first_token), place.head);
  }

  [[nodiscard]] KVCACHE_HOST_DEVICE int partial_floats() const noexcept {
    return partial_softmax::header + round_up(value_size, 4);
  }
  /// `begins_tile` tells a thread block's last piece from its first.
  [[nodiscard]] __device__ partial_softmax partial(int block, bool begins_tile, int query) const noexcept {
    return {work.partials +
            (std::int64_t{2 * block + (begins_tile ? 1 : 0)} * tile_queries + query) * partial_floats()};
  }

  /// One warp closes a query's softmax, and gets the factor for its weighted values.
  [[nodiscard]] __device__ float finish(const batch_row& row, query_place place, float maximum,
                                        float sum) const noexcept {
    const softmax_end end = end_softmax(arguments, place.head, maximum, sum);
    if (lane_index() != 0) return end.factor;
    if (arguments.log_sum_exp != nullptr)
      arguments.log_sum_exp[place.token * kv_heads * group_size + place.head] = end.log_sum_exp;
    const std::int64_t first = cells.first_of(row, static_cast<int>(place.token - row.first_token), place.head);
    if (first >= 0) cells.denominator(first) = end.log_sum_exp * log2_e;
    return end.factor;
  }
};

/// A thread block's part of one tile and head.
struct piece {
  query_tile tile;
  int kv_head;
  int first_step;
  int end_step;
  bool is_whole;

  /// Its share of one part of the tile's keys.
  [[nodiscard]] __device__ position_range keys(const attention_job& job, key_part part) const noexcept {
    const position_range all = tile.keys[static_cast<int>(part)];
    if (is_staged(part)) return end_step == job.cost_of(tile) ? all : position_range{};
    const int skipped = part == key_part::sinks ? 0 : job.steps_in(tile.keys[0]);
    const int first = greater(first_step - skipped, 0);
    const int end = lesser(end_step - skipped, job.steps_in(all));
    if (first >= end) return {};
    return intersect(all, {first_strip_key(all) + first * job.step_keys, first_strip_key(all) + end * job.step_keys});
  }

  /// One warp hands in a query's softmax: as the output, or to be merged.
  __device__ void hand_in(const attention_job& job, int query, float maximum, float sum,
                          const float* values) const noexcept {
    if (is_whole) {
      const query_place place = job.place_of(tile, kv_head, query);
      const float factor = job.finish(tile.row, place, maximum, sum);
#pragma unroll 1
      for (int i = lane_index(); i < job.value_size; i += warp_threads)
        job.arguments.output.set(place.token, place.head, i, values[i] * factor);
      return;
    }
    const partial_softmax partial = job.partial(static_cast<int>(blockIdx.x), first_step == 0, query);
    if (lane_index() == 0) partial.maximum() = maximum;
    if (lane_index() == 0) partial.sum() = sum;
#pragma unroll 1
    for (int i = lane_index(); i < job.value_size; i += warp_threads) partial.values()[i] = values[i];
  }
};

/// Walks the calling thread block's stretch. It lives in shared memory, and so takes none of the
/// registers that attention needs.
class stretch {
 public:
  /// One thread calls this and `advance`.
  __device__ void start(const attention_job& job) noexcept {
    constexpr std::int64_t least_share = 4;  // below this, merging costs more than it saves
    const workspace& work = job.work;
    const int tiles = *work.tile_count;
    const std::int64_t head_cost = tiles == 0 ? 0 : work.cost_ends[tiles - 1];
    share_ = greater(ceil_div(head_cost * job.kv_heads, gridDim.x), least_share);
    const std::int64_t begin = blockIdx.x * share_;
    left_ = lesser(share_, head_cost * job.kv_heads - begin);
    work.splits[blockIdx.x] = {};
    if (is_done()) return;
    index_ = first_above(work.cost_ends, tiles, begin % head_cost);
    current_.kv_head = static_cast<int>(begin / head_cost);
    enter(job, static_cast<int>(begin % head_cost - (index_ == 0 ? 0 : work.cost_ends[index_ - 1])));
  }

  __device__ void advance(const attention_job& job) noexcept {
    left_ -= current_.end_step - current_.first_step;
    if (is_done()) return;
    index_ = (index_ + 1) % *job.work.tile_count;
    current_.kv_head += index_ == 0 ? 1 : 0;
    enter(job, 0);
  }

  [[nodiscard]] __device__ bool is_done() const noexcept { return left_ <= 0; }
  [[nodiscard]] __device__ const piece& current() const noexcept { return current_; }

 private:
  __device__ void enter(const attention_job& job, int first) noexcept {
    current_.tile = job.work.tiles[index_];
    const int cost = job.cost_of(current_.tile);
    const auto end = static_cast<int>(lesser<std::int64_t>(cost, first + left_));
    current_.first_step = first;
    current_.end_step = end;
    current_.is_whole = first == 0 && end == cost;
    if (first == 0 && end < cost) {
      job.work.splits[blockIdx.x] = {index_, current_.kv_head,
                                     1 + static_cast<int>(ceil_div<std::int64_t>(cost - end, share_))};
    }
  }

  piece current_;
  std::int64_t share_;
  std::int64_t left_;
  int index_;
};

/// Runs `Attention` on each piece of the calling thread block's stretch.
template <class Attention, class Layer>
__device__ void attend_stretch(const Layer& layer, const attention_job& job) {
  __shared__ cub::Uninitialized<stretch> storage;
  stretch& walk = storage.Alias();
  if (thread_index() == 0) walk.start(job);
  for (__syncthreads(); !walk.is_done(); __syncthreads()) {
    Attention(layer, job, walk.current()).run();
    __syncthreads();
    if (thread_index() == 0) walk.advance(job);
  }
}

/// The keys from one key number to the end of its block.
struct key_run {
  token_place place;  ///< Not held if the table's entry is bad.
  std::int32_t position;
};

template <class Layer>
[[nodiscard]] __device__ key_run locate(const Layer& layer, const attention_job& job, std::int32_t table_row,
                                        int entry_index, int offset, bool is_staged) noexcept {
  const table_entry entry = layer.table.entry(table_row, entry_index);
  key_run run{{entry.block, offset}, entry.first_position + offset};
  if (is_staged) run.place.staged = layer.staged_block(table_row, run.position);
  if (layer.has(entry.block) && (!is_staged || layer.has(run.place.staged))) return run;
  *job.work.found = fault::missing_key;
  return {};
}

}  // namespace kvcache::detail::cuda
