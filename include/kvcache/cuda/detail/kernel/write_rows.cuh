#pragma once

// Stores rows, each of one token and head, with the arithmetic of storage/detail/quantize.hpp.

#include <bit>
#include <cstdint>

#include "kvcache/cuda/detail/kernel/threads.cuh"
#include "kvcache/cuda/detail/kernel/vectors.cuh"
#include "kvcache/view/detail/store.hpp"

namespace kvcache::detail::cuda {

/// The channels whose codes make up one chunk of a row. With 4 bits they are two runs, half a head apart.
template <class Format>
struct chunk_of {
  using code = typename packing<Format>::stored;
  static constexpr int packs = chunk_bytes / sizeof(code);
  static constexpr int fields = nibble_format<Format> ? 2 : 1;

  float values[fields][packs];

  template <class T>
  __device__ void read(const T* row, int chunk, int width) noexcept {
#pragma unroll
    for (int field = 0; field < fields; ++field) {
      const vector<T, packs> run = load_vector<packs>(row + field * (width / 2) + chunk * packs);
#pragma unroll
      for (int i = 0; i < packs; ++i) values[field][i] = static_cast<float>(run.at[i]);
    }
  }

  /// Stores the chunk. `encode(value, field, index)` gives the code of `values[field][index]`.
  template <class Encode>
  __device__ void store(code* row, int chunk, Encode encode) const noexcept {
    vector<code, packs> codes;
#pragma unroll
    for (int i = 0; i < packs; ++i) {
      codes.at[i] = encode(values[0][i], 0, i);
      if constexpr (fields == 2) codes.at[i] = join_nibbles(codes.at[i], encode(values[1][i], 1, i));
    }
    store_vector(row + chunk * packs, codes);
  }
};

/// How a plane's rows are divided among threads. Where alignment allows, each thread writes one chunk.
struct row_shape {
  int chunks = 0;              ///< In a row. 0 if a warp writes each row a pack at a time.
  int threads = warp_threads;  ///< For a row: a power of two.

  template <class Format>
  [[nodiscard]] static row_shape of(const plane_view<Format>& plane, const shaped_tensor<const void>& tensor) noexcept {
    const int chunks = plane.packs() / chunk_of<Format>::packs;
    // A scale needs all of its row at once.
    if (grouped_format<Format> || (scaled_format<Format> && chunks > warp_threads) ||
        !has_aligned_rows(plane, chunk_bytes) || !has_aligned_rows(tensor, plane.width))
      return {};
    return {chunks, lesser(static_cast<int>(std::bit_ceil(static_cast<unsigned>(chunks))), warp_threads)};
  }
};

/// Stores the scale of a row, given each of its threads' greatest `magnitude_rank`. The whole warp calls it.
template <class Format>
[[nodiscard]] __device__ float store_scale(const plane_view<Format>& plane, token_place place, int head, int threads,
                                           std::uint32_t rank) noexcept {
  for (int bit = 1; bit < threads; bit *= 2) rank = greater(rank, __shfl_xor_sync(all_lanes, rank, bit));
  const auto scale = scale_for<Format>(rank);
  if (place.is_held() && (thread_index() & (threads - 1)) == 0)
    plane.scales[plane.scale_strides.at(place.block, head, place.offset)] = scale;
  return static_cast<float>(scale);
}

/// Writes a row, one chunk per thread. The whole warp must call this, as it must `write_packs`. To skip a row, its
/// threads pass a place that is not held.
template <class Format>
__device__ void write_chunks(const plane_view<Format>& plane, const row_shape& shape,
                             const shaped_tensor<const void>& tensor, std::int64_t token, int head,
                             token_place place) noexcept {
#pragma unroll 1
  for (int first = 0; first < shape.chunks; first += warp_threads) {
    const int own = first + (thread_index() & (shape.threads - 1));
    const bool has_chunk = place.is_held() && own < shape.chunks;
    chunk_of<Format> chunk{};
    if (has_chunk) tensor.visit(token, head, [&](const auto* row) { chunk.read(row, own, plane.width); });
    float scale = 1;
    if constexpr (scaled_format<Format>) {
      std::uint32_t rank = 0;
#pragma unroll
      for (int i = 0; i < chunk.fields * chunk.packs; ++i)
        rank = greater(rank, magnitude_rank(chunk.values[i / chunk.packs][i % chunk.packs]));
      scale = store_scale(plane, place, head, shape.threads, rank);
    }
    if (!has_chunk) continue;
    chunk.store(plane.row(place.block, head, place.offset), own,
                [&](float value, int /*field*/, int /*index*/) { return quantize<Format>(value, scale); });
  }
}

template <class Format>
__device__ void write_packs(const plane_view<Format>& plane, const shaped_tensor<const void>& tensor,
                            std::int64_t token, int head, token_place place) noexcept {
  if (!place.is_held()) return;
  tensor.visit(token, head, [&](const auto* row) {
    float scale = 1;
    if constexpr (scaled_format<Format>) {
      std::uint32_t rank = 0;
#pragma unroll 1
      for (int i = lane_index(); i < plane.width; i += warp_threads)
        rank = greater(rank, magnitude_rank(static_cast<float>(row[i])));
      scale = store_scale(plane, place, head, warp_threads, rank);
    }
#pragma unroll 1
    for (int index = lane_index(); index < plane.packs(); index += warp_threads)
      store_pack(plane, place, head, index, row, scale);
  });
}

/// A thread block writes one head of the tokens from `first` to `end`, each to `place_of(token)` if that is held.
template <class Format, class PlaceOf>
__device__ void write_rows(const plane_view<Format>& plane, const row_shape& shape,
                           const shaped_tensor<const void>& tensor, std::int64_t first, std::int64_t end, int head,
                           PlaceOf place_of) noexcept {
  const int shift = __ffs(shape.threads) - 1;
#pragma unroll 1
  for (first += warp_index() * warp_threads >> shift; first < end; first += block_threads >> shift) {
    const std::int64_t token = first + (lane_index() >> shift);
    const token_place place = token < end ? place_of(token) : token_place{};
    if (shape.chunks == 0) {
      write_packs(plane, tensor, token, head, place);
    } else if constexpr (!grouped_format<Format>) {
      write_chunks(plane, shape, tensor, token, head, place);
    }
  }
}

}  // namespace kvcache::detail::cuda
