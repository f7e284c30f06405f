#pragma once

#include <cstdint>

#include "kvcache/cuda/detail/kernel/write_rows.cuh"

namespace kvcache::detail::cuda {

/// *Seals* one head of the cache block that the batch's `token` fills: a thread block quantizes its staged f16 keys.
/// First each thread finds the range of a channel, and then each thread encodes chunks of codes. The bytes are the same
/// as `seal_pack` stores.
template <class Layer>
class block_sealer {
  using format = key_format_of<typename Layer::storage>;
  using chunk_type = chunk_of<format>;

 public:
  __device__ block_sealer(const Layer& layer, const batch_view& batch, std::int64_t token, int head) noexcept
      : layer_(layer),
        plane_(layer.key_plane()),
        batch_(batch),
        token_(token),
        head_(head),
        block_(place_of_slot(layer, batch.slot(token, layer.group)).block) {}

  __device__ void run(bool has_aligned_rows) const noexcept {
    if (!has_aligned_rows) {
      for (int index = thread_index(); index < plane_.packs(); index += block_threads)
        seal_pack(layer_, batch_, token_, head_, index);
      return;
    }
    for (int channel = thread_index(); channel < plane_.width; channel += block_threads) find_range(channel);
    __syncthreads();
    const int chunks = plane_.packs() / chunk_type::packs;
#pragma unroll 1
    for (int index = thread_index(); index < layer_.block_size * chunks; index += block_threads)
      quantize_chunk(index / chunks, index % chunks);
  }

 private:
  [[nodiscard]] __device__ const half* staged_row(int offset) const noexcept {
    const token_place place = staged_place(layer_, batch_, token_, offset);
    return layer_.staging.keys.row(place.block, head_, place.offset);
  }
  [[nodiscard]] __device__ std::int64_t range_index(int channel) const noexcept {
    return plane_.scale_strides.at(block_, head_, 0) + channel;
  }

  __device__ void find_range(int channel) const noexcept {
    key_bounds bounds;
    for (int first = 0; first < layer_.block_size; first += layer_.staging.part_tokens) {
      const half* keys = staged_row(first) + channel;
#pragma unroll 16
      for (int i = 0; i < layer_.staging.part_tokens; ++i) bounds.add(static_cast<float>(keys[i * plane_.width]));
    }
    const auto range = channel_range<format>::covering(bounds.min_key, bounds.max_key, bounds.are_finite);
    plane_.scales[range_index(channel)] = range.step;
    plane_.centres[range_index(channel)] = range.centre;
  }

  __device__ void quantize_chunk(int offset, int chunk) const noexcept {
    constexpr int packs = chunk_type::packs;
    chunk_type keys;
    keys.read(staged_row(offset), chunk, plane_.width);
    vector<typename format::step, packs> steps[chunk_type::fields];
    vector<typename format::centre, packs> centres[chunk_type::fields];
#pragma unroll
    for (int field = 0; field < chunk_type::fields; ++field) {
      const std::int64_t first = range_index(field * plane_.packs() + chunk * packs);
      steps[field] = load_vector<packs>(plane_.scales + first);
      centres[field] = load_vector<packs>(plane_.centres + first);
    }
    keys.store(plane_.row(block_, head_, offset), chunk, [&](float key, int field, int index) {
      return channel_range<format>{steps[field].at[index], centres[field].at[index]}.quantize(key);
    });
  }

  const Layer& layer_;
  const plane_view<format>& plane_;
  const batch_view& batch_;
  std::int64_t token_;
  int head_;
  block_id block_;
};

}  // namespace kvcache::detail::cuda
