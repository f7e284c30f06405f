#pragma once

#include <cstdint>

#include "kvcache/cuda/kernel/operands.cuh"
#include "kvcache/cuda/kernel/work_list.cuh"

namespace kvcache::detail::cuda {

/// One step's keys or values in shared memory, still as codes.
template <tensor_core_format Format, int Width, int Keys>
class shared_plane {
  using code = typename Format::code;
  static constexpr int chunk_codes = sizeof(uint4) / sizeof(code);
  static constexpr int row_chunks = Width / chunk_codes;

 public:
  /// `load` takes two 16-byte chunks of each row at a time.
  static constexpr int chunk_pairs = row_chunks / 2;

  /// Starts to copy a strip, with all `Threads`. Rows outside `present` become zeros, since a stale NaN
  /// would survive a weight of 0.
  template <int Threads>
  __device__ void fill(int strip, const plane_view<Format>& plane, token_place place, int head,
                       position_range present) noexcept {
    constexpr int rows_a_pass = Threads / row_chunks;
    const int first_row = thread_index() / row_chunks;
    const int chunk = thread_index() % row_chunks;
    const code* from = plane.row(place.block, head, place.offset + first_row) + chunk * chunk_codes;
#pragma unroll
    for (int pass = 0; pass < strip_keys; pass += rows_a_pass, from += rows_a_pass * plane.strides.token) {
      if (rows_a_pass > strip_keys && first_row >= strip_keys) break;
      copy_async<16>(&chunks_[strip * strip_keys + first_row + pass][chunk], from, present.contains(first_row + pass));
    }
    if constexpr (scaled_format<Format>) {
      if (const int row = thread_index(); row < strip_keys) {
        copy_async<4>(&scales_[strip * strip_keys + row],
                      &plane.scales[plane.scale_strides.at(place.block, head, place.offset + row)],
                      present.contains(row));
      }
    }
  }

  /// Four matrices: the strip's first 8 rows and then its last 8, in the first chunk and then the second.
  template <bool Transposed>
  __device__ void load(std::uint32_t (&words)[4], int strip, int chunk_pair) const noexcept {
    load_matrices<Transposed>(words,
                              &chunks_[strip * strip_keys + lane_index() % 16][2 * chunk_pair + lane_index() / 16]);
  }

  [[nodiscard]] __device__ float scale([[maybe_unused]] int key) const noexcept {
    if constexpr (scaled_format<Format>) {
      return scales_[key];
    } else {
      return 1;
    }
  }

 private:
  uint4 chunks_[Keys][row_chunks + 1];  // padded, so that a column of 8 chunks covers every memory bank
  float scales_[scaled_format<Format> ? Keys : 1];
};

}  // namespace kvcache::detail::cuda
