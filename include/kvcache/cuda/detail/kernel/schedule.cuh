#pragma once

// How `attend` divides a batch that only the device can see, in the manner of Stream-K. Each row's queries are cut into
// tiles. The costs of all tiles of all groups are laid end to end, and every thread block takes an equal *share*,
// whatever the sequences' lengths. So only a block's first and last *pieces* can be less than a whole tile.
//
// A tile's cost follows from its row alone, so each thread block finds its own share, and no planning kernel is needed.

#include <cstdint>
#include <cub/block/block_scan.cuh>
#include <cub/util_type.cuh>

#include "kvcache/cuda/detail/kernel/attention_job.cuh"

namespace kvcache::detail::cuda {

/// The estimated costs of one row's tiles: each sees more keys than the one before, until a window is full.
class row_costs {
 public:
  static constexpr int key_cost = 16;

  /// Starting and finishing a tile costs as much as `overhead` keys. A row that is bad, or is for another kernel, has
  /// no tiles. With lists, each token is a tile, and all cost the same.
  template <class Layer>
  __device__ row_costs(const Layer& layer, const attention_job& job, const batch_row& row, int overhead,
                       bool has_lists) noexcept {
    if (row.tokens == 0) return;
    if (const fault found = job.fault_in(row); found != fault::none) {
      *job.work.found = found;
      return;
    }
    const position_range tokens = job.tokens_of(row, has_lists);
    if (tokens.empty()) return;
    if (has_lists) {
      tiles_ = tokens.end - tokens.begin;
      const std::int64_t entries = job.list_size(row.first_token + tokens.end - 1);
      max_cost_ = (entries * job.run_keys(row) + overhead) * key_cost;
      return;
    }
    const visible_keys last = visible_from(row.length - 1, greater(job.span.window, job.span.chunk), row.retention);
    int max_keys = greater(last.sinks.end - last.sinks.begin, 0) + greater(last.recent.end - last.recent.begin, 0);
    if (row.has_holes) max_keys = lesser(max_keys, layer.table.size(row.table_row) * layer.block_size);
    max_cost_ = (std::int64_t{max_keys} + overhead) * key_cost;

    const std::int64_t queries = std::int64_t{tokens.end} * job.group_size;
    tiles_ = 1;
    if (queries <= job.tile_queries) return;
    tiles_ = ceil_div(queries, job.tile_queries);
    slope_ = ceil_div(job.tile_queries * key_cost, job.group_size);
    const std::int64_t first_keys = greater(job.arguments.causality.origin(row, 0), 0);
    first_cost_ = lesser((first_keys + overhead) * key_cost + slope_, max_cost_);
    growing_ = lesser((max_cost_ - first_cost_) / slope_, tiles_);
  }

  [[nodiscard]] __device__ std::int64_t before(std::int64_t tile) const noexcept {
    const std::int64_t growing = lesser(tile, growing_);
    return growing * first_cost_ + growing * (growing - 1) / 2 * slope_ + (tile - growing) * max_cost_;
  }
  [[nodiscard]] __device__ std::int64_t total() const noexcept { return before(tiles_); }

  [[nodiscard]] __device__ std::int64_t tile_at(std::int64_t cost) const noexcept {
    std::int64_t low = 0;
    for (std::int64_t high = tiles_ - 1; low < high;) {
      const std::int64_t middle = (low + high + 1) / 2;
      if (before(middle) <= cost) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

 private:
  std::int64_t tiles_ = 0;
  std::int64_t growing_ = 0;  // the tiles that cost less than `max_cost_`
  std::int64_t first_cost_ = 0;
  std::int64_t max_cost_ = 0;
  int slope_ = 0;
};

/// The keys of one step. `first` is a multiple of the kernel's keys per step.
struct key_step {
  key_part part;
  int first;            ///< A key number.
  position_range keys;  ///< All the keys of the part that the tile's queries see.
};

/// A thread block's part of one tile.
struct piece {
  query_tile tile;
  position_range keys[4];  ///< [key_part]: the key numbers that any of the tile's queries sees
  position_range steps;    ///< Which of the tile's steps this piece covers.
  int index;               ///< Among the tile's `count` pieces, which go to consecutive thread blocks.
  int count;
  bool reports_mass;

  // With lists, `keys` are the piece's own share of the list for each part, and `steps` are all of their steps.
  bool is_scattered;
  int run_keys;
  const std::int32_t* list;
  position_range visible[4];  ///< [key_part]: positions

  template <int StepKeys>
  [[nodiscard]] __device__ static int steps_in(position_range range) noexcept {
    return range.empty() ? 0 : (range.end - 1) / StepKeys - range.begin / StepKeys + 1;
  }

  template <int StepKeys>
  [[nodiscard]] __device__ key_step step(int number) const noexcept {
    int part = 0;
#pragma unroll 1
    for (; part < 3 && number >= steps_in<StepKeys>(keys[part]); ++part) number -= steps_in<StepKeys>(keys[part]);
    return {static_cast<key_part>(part), (keys[part].begin / StepKeys + number) * StepKeys, keys[part]};
  }
};

/// Walks the calling thread block's share, a piece at a time. The object lives in shared memory, and so takes none of
/// the registers that attention needs. All the block's threads must make each call together.
template <class Attention, class Layer>
class schedule {
  static constexpr int threads = Attention::threads;
  static constexpr int spans = lesser(threads, block_threads);
  using scan = cub::BlockScan<std::int64_t, threads, cub::BLOCK_SCAN_WARP_SCANS>;

 public:
  /// Finds the block's share. The rows are cut into spans, each thread sums one span's costs, and a scan totals them.
  __device__ void start(const Layer& layer, const attention_job& job) noexcept {
    std::int64_t cost = 0;
#pragma unroll 1
    for (int row = first_row(job, thread_index()); row < first_row(job, thread_index() + 1); ++row)
      cost += costs_of(layer, job, job.rows[row]).total();
    std::int64_t group_cost = 0;
    scan(scan_storage_).InclusiveSum(cost, cost, group_cost);
    if (thread_index() < spans) span_ends_[thread_index()] = cost;
    if (thread_index() != 0) return;

    // If a KV head has two groups, blocks half a grid apart read the same keys at the same time.
    const std::int64_t total = group_cost * job.groups;
    share_ = greater(ceil_div(total, gridDim.x), Attention::min_keys * row_costs::key_cost);
    next_ = blockIdx.x * share_;
    end_ = lesser(next_ + share_, total);
    row_ = 0;
    row_start_ = 0;
  }

  /// Moves to the next piece. Returns false once the share is done.
  [[nodiscard]] __device__ bool advance(const Layer& layer, const attention_job& job) noexcept {
    __syncthreads();
    if (next_ >= end_) return false;
    __syncthreads();
    if (warp_index() == 0) {
      if (lane_index() == 0) find_tile(layer, job);
      __syncwarp();
      find_keys(layer, job);
      if (has_lists(job)) share_list(job);
    }
    __syncthreads();
    return true;
  }

  [[nodiscard]] __device__ const piece& current() const noexcept { return current_; }

 private:
  [[nodiscard]] __device__ static bool has_lists(const attention_job& job) noexcept {
    return Attention::takes == features::lists && job.has_lists();
  }
  [[nodiscard]] __device__ static row_costs costs_of(const Layer& layer, const attention_job& job,
                                                     const batch_row& row) noexcept {
    return {layer, job, row, Attention::overhead_keys, has_lists(job)};
  }

  [[nodiscard]] __device__ static int first_row(const attention_job& job, int span) noexcept {
    return static_cast<int>(job.rows.size()) * lesser(span, spans) / spans;
  }

  __device__ void find_tile(const Layer& layer, const attention_job& job) noexcept {
    const auto group_index = static_cast<int>(next_ / span_ends_[spans - 1]);
    const std::int64_t group_start = group_index * span_ends_[spans - 1];
    const std::int64_t wanted = next_ - group_start;
    const int span = first_above(span_ends_, spans, wanted);
    if (row_ < first_row(job, span) || row_start_ > wanted) {
      row_ = first_row(job, span);
      row_start_ = span == 0 ? 0 : span_ends_[span - 1];
    }
    for (;; ++row_) {
      const batch_row row = job.rows[row_];
      const row_costs costs = costs_of(layer, job, row);
      if (wanted >= row_start_ + costs.total()) {
        row_start_ += costs.total();
        continue;
      }
      const std::int64_t tile = costs.tile_at(wanted - row_start_);
      describe(job, row, group_index, tile * job.tile_queries);
      return take(group_start + row_start_ + costs.before(tile), group_start + row_start_ + costs.before(tile + 1));
    }
  }

  __device__ void describe(const attention_job& job, const batch_row& row, int group_index,
                           std::int64_t first) noexcept {
    const position_range tokens = job.tokens_of(row, has_lists(job));
    first += std::int64_t{tokens.begin} * job.group_size;
    query_tile& tile = current_.tile;
    tile.row = row;
    tile.kv_head = group_index % job.kv_heads;
    tile.group = tile.kv_head * (job.groups / job.kv_heads) + group_index / job.kv_heads;
    tile.first_token = static_cast<int>(first / job.group_size);
    tile.first_query = static_cast<int>(first - std::int64_t{tile.first_token} * job.group_size);
    tile.queries = static_cast<int>(lesser(std::int64_t{tokens.end} * job.group_size - first, job.tile_queries));
    current_.reports_mass =
        !job.bins.mass.empty() && job.token_of(tile, tile.queries - 1) >= row.tokens - row.mass.tokens;
    current_.is_scattered = job.is_scattered(row);
  }

  /// Makes the current piece the part of the share that lies in the tile whose costs run from `begin` to `end`.
  __device__ void take(std::int64_t begin, std::int64_t end) noexcept {
    const auto fraction = [&](std::int64_t cost) {
      return cost >= end ? 1 : __fdividef(static_cast<float>(cost - begin), static_cast<float>(end - begin));
    };
    from_ = fraction(next_);
    to_ = fraction(end_);
    current_.index = next_ == begin ? 0 : static_cast<int>(ceil_div(next_ - begin, share_));
    current_.count = current_.index + 1 + (end <= end_ ? 0 : static_cast<int>(ceil_div(end - end_, share_)));
    next_ = end;
  }

  /// Finds the piece's keys and steps. Each part of the keys takes two lanes, one for each end of its range.
  __device__ void find_keys(const Layer& layer, const attention_job& job) noexcept {
    const query_tile& tile = current_.tile;
    const int number = lane_index() / 2 % 4;
    const bool is_end = lane_index() % 2 != 0;
    const auto part = static_cast<key_part>(number);
    const position_range seen = job.visible_to(tile, is_end ? tile.queries - 1 : 0, part);
    const std::int32_t position = is_end ? seen.end : seen.begin;
    const position_range positions{position, __shfl_xor_sync(all_lanes, position, 1)};
    const bool is_empty = is_end ? position <= positions.end : positions.empty();
    const int key = is_empty ? 0 : keys_before(layer.table, tile.row.table_row, position, layer.block_size);
    const position_range keys{key, __shfl_xor_sync(all_lanes, key, 1)};
    int steps = is_end || lane_index() >= 8 ? 0 : piece::steps_in<Attention::step_keys>(keys);
    for (int bit = 2; bit < 8; bit *= 2) steps += __shfl_xor_sync(all_lanes, steps, bit);
    __syncwarp();
    if (lane_index() == 0) current_.steps = own_part_of(steps);
    if (is_end || lane_index() >= 8) return;
    current_.keys[number] = keys;
    if (has_lists(job)) current_.visible[number] = positions;
    if (!is_empty && !tile.row.has_holes && keys.end - keys.begin != positions.end - positions.begin)
      *job.work.found = fault::missing_key;
  }

  [[nodiscard]] __device__ position_range own_part_of(int steps) const noexcept {
    const auto step_at = [&](float fraction) {
      return fraction == 1 ? steps : lesser(__float2int_rn(fraction * static_cast<float>(steps)), steps);
    };
    return {step_at(from_), step_at(to_)};
  }

  /// A list is in any order, so it is walked once for each part that has keys. The piece takes its fraction of every
  /// walk, since one of them usually finds nearly all the keys.
  __device__ void share_list(const attention_job& job) noexcept {
    __syncwarp();
    if (lane_index() != 0) return;
    const query_tile& tile = current_.tile;
    const std::int64_t token = tile.row.first_token + tile.first_token;
    current_.list = job.list_of(token, tile.kv_head);
    current_.run_keys = job.run_keys(tile.row);
    const int keys = job.list_size(token) * current_.run_keys;
    const position_range own = own_part_of(ceil_div(keys, Attention::step_keys));
    current_.steps = {};
#pragma unroll 1
    for (position_range& range : current_.keys) {
      if (range.empty()) continue;
      range = {own.begin * Attention::step_keys, lesser(own.end * Attention::step_keys, keys)};
      current_.steps.end += own.end - own.begin;
    }
  }

  piece current_;
  std::int64_t span_ends_[spans];  // the cost of one group's rows, to the end of each span
  float from_;                     // the piece's fraction of its tile
  float to_;
  std::int64_t share_;
  std::int64_t next_;
  std::int64_t end_;
  std::int64_t row_start_;
  int row_;
  typename scan::TempStorage scan_storage_;
};

/// The kernel is empty if it is compiled for a GPU that lacks its instructions. The host detects that, and launches
/// another.
template <class Attention, class Layer>
__global__ void __launch_bounds__(Attention::threads, Attention::resident_blocks)
    attention_kernel([[maybe_unused]] const __grid_constant__ Layer layer,
                     [[maybe_unused]] const __grid_constant__ attention_job job) {
#ifdef __CUDA_ARCH__
  if constexpr (__CUDA_ARCH__ >= 10 * Attention::architecture) {
    __shared__ cub::Uninitialized<schedule<Attention, Layer>> storage;
    auto& walk = storage.Alias();
    await_earlier_kernels();
    for (walk.start(layer, job); walk.advance(layer, job);) Attention(layer, job, walk.current()).run();
  }
#endif
}

}  // namespace kvcache::detail::cuda
