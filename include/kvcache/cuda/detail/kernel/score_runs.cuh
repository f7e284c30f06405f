#pragma once

// Two kernels that score summaries: one for any policy, and one for the default on tensor cores. Both deal the runs out
// along `blockIdx.y`.

#include <cstddef>
#include <cstdint>

#include "kvcache/cuda/detail/kernel/operands.cuh"
#include "kvcache/cuda/detail/kernel/selection_job.cuh"
#include "kvcache/cuda/detail/kernel/vectors.cuh"
#include "kvcache/cuda/detail/kernel/warp_matrix.cuh"
#include "kvcache/storage/two_centroids.hpp"

namespace kvcache::detail::cuda {

/// A run with no block is a fault, and gets a summary of block 0.
template <class Table>
[[nodiscard]] __device__ const std::byte* find_summary(const Table& table, const selection_job& job,
                                                       const selecting_group& group, int run) noexcept {
  const int index = run / job.summaries.runs;
  const std::int32_t table_row = group.row->table_row;
  block_id block = index < table.size(table_row) ? table.entry(table_row, index).block : no_block;
  if (index_of(block) < 0 || index_of(block) >= job.blocks) {
    *job.attention.work.found = fault::missing_key;
    block = block_id{0};
  }
  return job.summaries.at(block, group.kv_head, run % job.summaries.runs);
}

/// Stores the score of the group's head number `head`, less ALiBi's bias. It is made finite, and NaN the lowest.
__device__ inline void store_score(const selection_job& job, const selecting_group& group, int head, int run,
                                   float score) noexcept {
  if (const float* slopes = job.attention.arguments.bias.slopes; slopes != nullptr) {
    score -= slopes[group.kv_head * job.group_size() + head] *
             static_cast<float>(group.position + 1 - (run + 1) * summary_tokens);
  }
  job.scores_of(head)[run] = ::fminf(::fmaxf(score, masked_logit), -initial_maximum);
}

/// Copies the summaries of `runs` runs from `first` on to shared memory.
template <class Table>
__device__ void fetch_summaries(const Table& table, const selection_job& job, const selecting_group& group, int first,
                                int runs, uint4* tile) noexcept {
  __shared__ const std::byte* sources[block_threads];
  const summary_view& summaries = job.summaries;
  if (thread_index() < runs) sources[thread_index()] = find_summary(table, job, group, first + thread_index());
  __syncthreads();
  const auto copy = [&]<class T>(T* to) {
    const int each = summaries.bytes / int{sizeof(T)};
    const int stride = job.summary_stride * (chunk_bytes / int{sizeof(T)});
#pragma unroll 2
    for (int i = thread_index(); i < runs * each; i += block_threads)
      to[i / each * stride + i % each] = reinterpret_cast<const T*>(sources[i / each])[i % each];
  };
  if (summaries.bytes % chunk_bytes == 0) {
    copy(tile);
  } else {
    copy(reinterpret_cast<std::byte*>(tile));
  }
}

/// A thread scores one summary for one head.
template <class Summary, class Table>
__global__ void __launch_bounds__(block_threads)
    score_runs(const __grid_constant__ Table table, const __grid_constant__ selection_job job) {
  const selecting_group group(job);
  if (group.row == nullptr || group.selection.reads_all()) return;
  const attend_arguments& arguments = job.attention.arguments;
  const int all_runs = group.selection.first_recent;
  const int first_run = static_cast<int>(blockIdx.y) * job.tile_runs;
  auto* const tile = static_cast<uint4*>(shared_memory());
  auto* const queries = reinterpret_cast<float*>(tile + job.tile_runs * job.summary_stride);

  for (int first_head = 0; first_head < job.group_size() && first_run < all_runs; first_head += job.tile_heads) {
    const int heads = lesser(job.tile_heads, job.group_size() - first_head);
    const int head_base = group.kv_head * job.group_size() + first_head;
#pragma unroll 1
    for (int i = thread_index(); i < heads * job.key_size; i += block_threads) {
      const int head = i / job.key_size;
      queries[head * job.query_stride + i % job.key_size] =
          arguments.queries.get(group.token, head_base + head, i % job.key_size) * (arguments.scale * ln_2);
    }
    for (int first = first_run; first < all_runs; first += static_cast<int>(gridDim.y) * job.tile_runs) {
      const int runs = lesser(job.tile_runs, all_runs - first);
      fetch_summaries(table, job, group, first, runs, tile);
      __syncthreads();
#pragma unroll 1
      for (int i = thread_index(); i < runs * heads; i += block_threads) {
        const int head = i % heads;
        const float score = Summary::score(queries + head * job.query_stride, job.key_size,
                                           reinterpret_cast<const std::byte*>(tile + i / heads * job.summary_stride));
        store_score(job, group, first_head + head, first + i / heads, score);
      }
      __syncthreads();
    }
  }
}

/// Scores `two_centroids` for up to 8 heads of a group, from f16 or bf16 queries. In a product, each of 8 runs has its
/// first mean in row r and its second in row r + 8, so a lane ends with both of a run, for two heads. Codes go straight
/// from global memory to registers, since a product takes the channels in any order that its operands agree on.
class centroid_scorer {
 public:
  static constexpr int heads = 8;
  static constexpr int runs = 8;

  /// Lanes past the group's last head repeat that head.
  __device__ centroid_scorer(const selection_job& job, const selecting_group& group, int first_head) noexcept
      : job_(job), group_(group), first_head_(first_head), scale_(job.attention.arguments.scale * ln_2) {
    const auto& tensor = job.attention.arguments.queries;
    const int head = group.kv_head * job.group_size() + lesser(first_head + fragment_row(), job.group_size() - 1);
    query_ = static_cast<const half*>(tensor.data) + group.token * tensor.strides.token + head * tensor.strides.head;
    float square = 0;
    for (int channel = 4 * fragment_column(); channel < job.key_size; channel += 32) {
      const auto channels = bit_cast<vector<half, 8>>(read_query(channel));
      for (const half value : channels.at) square += static_cast<float>(value) * static_cast<float>(value);
    }
    const float length = ::sqrtf(reduce_across<1, 2>(square, add())) * ::fabsf(scale_);
    for (int i = 0; i < 2; ++i) lengths_[i] = __shfl_sync(all_lanes, length, 4 * (fragment_column() + i));
  }

  /// The whole warp calls this, with a run for each row of the product.
  __device__ void score(const std::byte* summary, int run, bool is_wanted) const noexcept {
    const auto last = bit_cast<two_centroids::trailer>(read_codes(summary + 2 * job_.key_size));
    float products[4]{};
#pragma unroll 2
    for (int first = 0; first < job_.key_size; first += 4 * chunk_bytes)
      multiply(products, summary, first + chunk_bytes / 2 * fragment_column());
    for (int i = 0; i < 2; ++i) {
      const int head = first_head_ + fragment_column() + i;
      const float score =
          two_centroids::score_from({products[i] * scale_, products[2 + i] * scale_}, lengths_[i], last);
      if (is_wanted && head < job_.group_size()) store_score(job_, group_, head, run, score);
    }
  }

 private:
  using words = vector<std::uint32_t, 4>;

  [[nodiscard]] __device__ static words read_codes(const std::byte* first) noexcept {
    return load_vector<4>(reinterpret_cast<const std::uint32_t*>(first));
  }

  /// 8 channels, in f16.
  [[nodiscard]] __device__ words read_query(int channel) const noexcept {
    auto pairs = bit_cast<words>(load_vector<8>(query_ + channel));
    if (job_.attention.arguments.queries.type == element_type::bf16) {
      for (std::uint32_t& pair : pairs.at) pair = as_operands<half>(pair, element_type::bf16);
    }
    return pairs;
  }

  /// Adds the 16 channels from `channel` on, which are zeros if they are past the last.
  __device__ void multiply(float (&products)[4], const std::byte* summary, int channel) const noexcept {
    words means[2]{};
    words query[2]{};
    if (channel < job_.key_size) {
      for (int i = 0; i < 2; ++i) means[i] = read_codes(summary + i * job_.key_size + channel);
      for (int i = 0; i < 2; ++i) query[i] = read_query(channel + 8 * i);
    }
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      std::uint32_t codes[4];
#pragma unroll
      for (unsigned i = 0; i < 4; ++i) codes[i] = widen<std::int8_t>(means[i % 2].at[word], i / 2 * 2, i / 2 * 2 + 1);
      multiply_add<half>(products, codes, query[word / 2].at[word % 2 * 2], query[word / 2].at[word % 2 * 2 + 1]);
    }
  }

  const selection_job& job_;
  const selecting_group& group_;
  int first_head_;
  float scale_;
  const half* query_;  // of the head in the lane's column of the second operand
  float lengths_[2];
};

/// Empty before sm_80. Keys are a multiple of 16 wide, and the queries' heads start on a chunk.
template <class Table>
__global__ void __launch_bounds__(block_threads, 4)
    score_centroids([[maybe_unused]] const __grid_constant__ Table table,
                    [[maybe_unused]] const __grid_constant__ selection_job job) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  const selecting_group group(job);
  if (group.row == nullptr || group.selection.reads_all()) return;
  const int all_runs = group.selection.first_recent;
  const int first_run = (static_cast<int>(blockIdx.y) * block_warps + warp_index()) * centroid_scorer::runs;
  const int stride = static_cast<int>(gridDim.y) * block_warps * centroid_scorer::runs;
  for (int head = 0; head < job.group_size() && first_run < all_runs; head += centroid_scorer::heads) {
    const centroid_scorer scorer(job, group, head);
    for (int first = first_run; first < all_runs; first += stride) {
      const int run = first + fragment_row();
      scorer.score(find_summary(table, job, group, lesser(run, all_runs - 1)), run, run < all_runs);
    }
  }
#endif
}

}  // namespace kvcache::detail::cuda
