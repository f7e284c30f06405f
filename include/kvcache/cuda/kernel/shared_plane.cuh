#pragma once

#include <cstdint>

#include "kvcache/cuda/kernel/operands.cuh"
#include "kvcache/cuda/kernel/work_list.cuh"
#include "kvcache/storage/fp8.hpp"

namespace kvcache::detail::cuda {

/// One step's keys or values in shared memory, still as codes.
template <tensor_core_format Format, int Width, int Keys>
class shared_plane {
  using code = typename Format::code;
  static constexpr int chunk_codes = sizeof(uint4) / sizeof(code);
  static constexpr int row_chunks = packing<Format>::units(Width) / chunk_codes;
  static constexpr int strips = Keys / strip_keys;
  using scale_type = typename scale_of<Format>::type;
  using operand = operands<Format>;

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
      copy_async(&chunks_[strip * strip_keys + first_row + pass][chunk], from,
                 present.contains(first_row + pass) ? 16 : 0);
    }
    if constexpr (scaled_format<Format> || staged_format<Format>) {
      constexpr int chunk_scales = sizeof(uint4) / sizeof(scale_type);
      const int first = thread_index() * chunk_scales;
      if (first >= strip_scales) return;
      const int count = present.end <= 0
                            ? 0
                            : lesser(greater((scaled_format<Format> ? present.end : Width) - first, 0), chunk_scales);
      const std::int64_t index = plane.scale_strides.at(place.block, head, place.offset) + first;
      copy_async(&scales_[strip][first], plane.scales + index, count * int{sizeof(scale_type)});
      if constexpr (staged_format<Format>)
        copy_async(&centres_[strip][first], plane.centres + index, count * int{sizeof(scale_type)});
    }
  }

  /// Two channels of a key, from a word that `load` gave, as operands. They are in one half of a slice.
  [[nodiscard]] __device__ std::uint32_t key_pair(std::uint32_t word, [[maybe_unused]] int strip, int slice,
                                                  [[maybe_unused]] int upper) const noexcept {
    const std::uint32_t codes = operand::pair(word, slice % operand::packing);
    if constexpr (staged_format<Format>) {
      const int channel = operand::template channel<Width>(slice, upper, lane_index() % 4 * 2);
      return multiply_add_halves(codes, pair_at(&scales_[strip][channel]), pair_at(&centres_[strip][channel]));
    } else {
      return codes;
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
      return static_cast<float>(scales_[key / strip_keys][key % strip_keys]);
    } else {
      return 1;
    }
  }

 private:
  static constexpr int strip_scales = staged_format<Format> ? Width : strip_keys;

  /// The steps or centres of a lane's two channels, which are two apart, as `half`s.
  template <class T>
  [[nodiscard]] __device__ static std::uint32_t pair_at(const T* first) noexcept {
    if constexpr (std::is_same_v<T, float8_e4m3>) {
      return operands<fp8_e4m3>::pair(first[0].bits | std::uint32_t{first[2].bits} << 16U, 0);
    } else {
      return static_cast<half>(first[0]).bits | std::uint32_t{static_cast<half>(first[2]).bits} << 16U;
    }
  }

  uint4 chunks_[Keys][row_chunks + 1];  // padded, so that a column of 8 chunks covers every memory bank
  scale_type scales_[scaled_format<Format> || staged_format<Format> ? strips : 1][strip_scales];
  typename scale_of<Format>::centre centres_[staged_format<Format> ? strips : 1][staged_format<Format> ? Width : 1];
};

}  // namespace kvcache::detail::cuda
