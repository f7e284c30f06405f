#pragma once

#include <cstdint>

#include "kvcache/core/array_ref.hpp"
#include "kvcache/core/step_plan.hpp"
#include "kvcache/cuda/detail/kernel/threads.cuh"

// These are templates only so that every translation unit may define them.

namespace kvcache::detail::cuda {

/// A thread for each word.
template <class Edit>
__global__ void apply_edits(array_ref<const Edit> edits, std::int32_t* words) {
  const std::int64_t index = std::int64_t{blockIdx.x} * block_threads + thread_index();
  if (index >= edits.size() * Edit::line_words) return;
  const Edit& edit = edits[index / Edit::line_words];
  words[edit.first_word + index % Edit::line_words] = edit.words[index % Edit::line_words];
}

/// A row of the grid for each copy. A copy from no block fills its target with zeros.
template <class Chunk>
__global__ void copy_blocks(const block_copy* copies, Chunk* pool, std::int64_t block_chunks) {
  const block_copy copy = copies[blockIdx.y];
  const bool clears = index_of(copy.from) < 0;
  const Chunk* __restrict__ from = pool + (clears ? 0 : index_of(copy.from) * block_chunks);
  Chunk* __restrict__ to = pool + index_of(copy.to) * block_chunks;
  const std::int64_t stride = std::int64_t{gridDim.x} * block_threads;
  for (std::int64_t i = std::int64_t{blockIdx.x} * block_threads + thread_index(); i < block_chunks; i += stride)
    to[i] = clears ? Chunk{} : from[i];
}

}  // namespace kvcache::detail::cuda
