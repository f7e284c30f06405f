#pragma once

#include <cstdint>
#include <cub/block/block_scan.cuh>

#include "kvcache/cuda/detail/kernel/selection_job.cuh"
#include "kvcache/cuda/detail/kernel/warp_matrix.cuh"

namespace kvcache::detail::cuda {

/// Makes one query group's list. All the block's threads make each call together.
class run_selector {
 public:
  static constexpr int threads = 256;

  __device__ run_selector(const selection_job& job, const run_selection& selection, std::int32_t* list) noexcept
      : job_(job), runs_(selection.first_recent), best_(selection.best), list_(list), totals_(job.scores_of(0)) {}

  /// Fills the list from entry 1 to entry `best`.
  __device__ void run() noexcept {
#pragma unroll 1
    for (int head = 0; head < job_.group_size(); ++head) add_shares(head);
    __syncthreads();
    write_best(find_cut());
  }

 private:
  using scan = cub::BlockScan<int, threads, cub::BLOCK_SCAN_WARP_SCANS>;

  /// The best runs are those whose totals are above `bits`, and the last `ties` of those that equal it.
  struct cut {
    unsigned bits;
    int ties;
  };

  struct shared_state {
    float of_warps[threads / warp_threads];
    int histogram[threads];
    cut found;
    scan::TempStorage scan_storage;
  };

  [[nodiscard]] __device__ static shared_state& shared() noexcept {
    __shared__ shared_state state;
    return state;
  }

  template <class Operation>
  [[nodiscard]] __device__ static float reduce(float value, Operation operation) noexcept {
    value = reduce_across<1, 16>(value, operation);
    __syncthreads();
    if (lane_index() == 0) shared().of_warps[warp_index()] = value;
    __syncthreads();
    return reduce_across<1, threads / warp_threads / 2>(shared().of_warps[lane_index() % (threads / warp_threads)],
                                                        operation);
  }

  /// The totals take the place of the first head's scores.
  __device__ void add_shares(int head) noexcept {
    const float* scores = job_.scores_of(head);
    float maximum = initial_maximum;
#pragma unroll 8
    for (int run = thread_index(); run < runs_; run += threads) maximum = ::fmaxf(maximum, scores[run]);
    maximum = reduce(maximum, take_greater());
    const auto weight = [&](int run) { return fast_exp2((scores[run] - maximum) * log2_e); };
    float sum = 0;
#pragma unroll 2
    for (int run = thread_index(); run < runs_; run += threads) sum += weight(run);
    const float factor = __fdividef(1, ::fmaxf(reduce(sum, add()), 1.0F));  // the sum is 0 if no run has a score
#pragma unroll 2
    for (int run = thread_index(); run < runs_; run += threads)
      totals_[run] = weight(run) * factor + (head == 0 ? 0 : totals_[run]);
  }

  /// No total is negative, so their bits are in the same order as they are.
  [[nodiscard]] __device__ unsigned bits_of(int run) const noexcept { return bit_cast<unsigned>(totals_[run]); }

  /// A radix selection, a byte at a time. Thread t counts the totals whose next byte is 255 − t.
  [[nodiscard]] __device__ cut find_cut() const noexcept {
    static_assert(threads == 256);
    cut so_far{0, best_};
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
      shared().histogram[thread_index()] = 0;
      __syncthreads();
#pragma unroll 2
      for (int run = 1 + thread_index(); run < runs_; run += threads) {
        const unsigned rest = (bits_of(run) ^ so_far.bits) >> shift;
        if (rest <= 255) atomicAdd(&shared().histogram[255 - rest], 1);
      }
      __syncthreads();
      const int own = shared().histogram[thread_index()];
      int above = 0;
      scan(shared().scan_storage).ExclusiveSum(own, above);
      if (above < so_far.ties && so_far.ties <= above + own)
        shared().found = {so_far.bits | (255U - threadIdx.x) << shift, so_far.ties - above};
      __syncthreads();
      so_far = shared().found;
    }
    return so_far;
  }

  /// Goes from the last run to the first, and leaves the list in ascending order.
  __device__ void write_best(cut limit) const noexcept {
    constexpr int one_tie = 1 << 16;  // so that one scan counts both kinds
    int better = 0;
    int ties = 0;
#pragma unroll 1
    for (int last = runs_ - 1; last >= 1; last -= threads) {
      const int run = last - thread_index();
      int own = 0;
      if (run >= 1 && bits_of(run) >= limit.bits) own = bits_of(run) == limit.bits ? one_tie : 1;
      int later = 0;
      int all = 0;
      scan(shared().scan_storage).ExclusiveSum(own, later, all);
      const int later_ties = ties + later / one_tie;
      if (own == 1 || (own == one_tie && later_ties < limit.ties))
        list_[best_ - (better + later % one_tie + lesser(later_ties, limit.ties))] = run;
      better += all % one_tie;
      ties += all / one_tie;
      __syncthreads();
    }
  }

  const selection_job& job_;
  int runs_;
  int best_;
  std::int32_t* list_;
  float* totals_;
};

template <class Job>
__global__ void __launch_bounds__(run_selector::threads) select_runs(const __grid_constant__ Job job) {
  const selecting_group group(job);
  if (group.row == nullptr) return;
  const run_selection& selection = group.selection;
  std::int32_t* const list = job.lists + std::int64_t{blockIdx.x} * job.attention.max_runs;
  const int count = selection.count();
  const int best = selection.reads_all() ? 0 : selection.best;
  if (thread_index() == 0 && group.kv_head == 0) job.counts[group.token - job.attention.wave.begin] = count;
#pragma unroll 1
  for (int entry = thread_index(); entry < count; entry += run_selector::threads) {
    if (entry == 0 || entry > best) list[entry] = entry == 0 ? 0 : selection.runs - (count - entry);
  }
  if (best > 0) run_selector(job, selection, list).run();
}

}  // namespace kvcache::detail::cuda
