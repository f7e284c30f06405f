#pragma once

#include <cstdint>
#include <numeric>

#include "kvcache/cuda/kernel/operands.cuh"
#include "kvcache/cuda/kernel/strip_list.cuh"
#include "kvcache/cuda/kernel/vectors.cuh"

namespace kvcache::detail::cuda {

/// The order of the four 8 × 8 matrices in 16 rows of two chunks.
enum class matrix_order : std::uint8_t { down_first, across_first };

/// Rows of 16-byte chunks in shared memory. They are swizzled, so that a column of 8 covers every memory bank.
template <int Rows, int Chunks>
class shared_matrix {
  static constexpr unsigned period = std::gcd(Chunks, 8);

 public:
  [[nodiscard]] __device__ uint4& at(unsigned row, unsigned chunk) noexcept {
    return chunks_[row * Chunks + chunk / period * period + ((chunk ^ row / (8 / period)) % period)];
  }

  template <matrix_order Order, bool Transposed = false>
  __device__ void load(std::uint32_t (&words)[4], unsigned first_row, unsigned chunk_pair) noexcept {
    const unsigned lane = threadIdx.x % warp_threads;
    const unsigned row = Order == matrix_order::down_first ? lane % 16 : lane % 8 + lane / 16 * 8;
    const unsigned chunk = Order == matrix_order::down_first ? lane / 16 : lane / 8 % 2;
    load_matrices<Transposed>(words, &at(row, 2 * chunk_pair + chunk) + first_row * Chunks);
  }

 private:
  uint4 chunks_[Rows * Chunks];
};

/// What a format stores beside the codes of some strips.
template <class Format, int Width, int Strips>
struct plane_scales {};

template <scaled_format Format, int Width, int Strips>
struct plane_scales<Format, Width, Strips> {
  alignas(chunk_bytes) typename scale_of<Format>::type scales[Strips][strip_keys];
};

template <staged_format Format, int Width, int Strips>
struct plane_scales<Format, Width, Strips> {
  alignas(chunk_bytes) typename Format::step steps[Strips][Width];
  typename Format::centre centres[Strips][Width];

  /// Those of 2 × `Pairs` channels. Each field of the codes has its own part of the arrays, however narrow the head.
  template <int Pairs>
  __device__ void read_ranges(range_pair (&ranges)[Pairs], int strip, int channel) const noexcept {
    const auto read = [&]<class T>(const T* first, int pair) {
      const auto words = bit_cast<vector<std::uint32_t, Pairs * sizeof(T) / 2>>(load_vector<2 * Pairs>(first));
      if constexpr (sizeof(T) == 2) {
        return words.at[pair];
      } else {
        return widen<T>(words.at[pair / 2], pair % 2 * 2, pair % 2 * 2 + 1);
      }
    };
#pragma unroll
    for (int i = 0; i < Pairs; ++i) ranges[i] = {read(&steps[strip][channel], i), read(&centres[strip][channel], i)};
  }
};

/// One step's keys or values in shared memory, as they are stored. A head may be narrower than `Width`.
template <tensor_core_format Format, int Width, int Keys>
struct shared_plane : plane_scales<Format, Width, Keys / strip_keys> {
  using format = Format;
  using code = typename Format::code;
  static constexpr int width = Width;
  static constexpr int chunks = packing<Format>::units(Width) * int{sizeof(code)} / chunk_bytes;

  shared_matrix<Keys, chunks> codes;

  /// Starts to copy the codes of strip `index`, with `Threads` threads. Absent keys and channels become zeros, since a
  /// stale NaN would survive a weight of 0.
  template <int Threads, class Alike>
    requires std::is_same_v<typename Alike::code, code>
  __device__ void fill_codes(int index, const plane_view<Alike>& plane, token_place place, int head,
                             unsigned present) noexcept {
    constexpr unsigned across = row_threads<Threads>;
    constexpr unsigned down = Threads / across;
    const unsigned first_row = threadIdx.x % Threads / across;
    const unsigned first_chunk = threadIdx.x % across;
    const int row_bytes = (nibble_format<Format> ? plane.width / 2 : plane.width * int{sizeof(code)}) -
                          static_cast<int>(first_chunk) * chunk_bytes;
    const std::int64_t stride = plane.strides.token * std::int64_t{sizeof(code)};
    const auto* from =
        reinterpret_cast<const std::byte*>(plane.codes + plane.strides.at(place.block, head, place.offset)) +
        (first_row * stride + first_chunk * chunk_bytes);
    if (down > strip_keys && first_row >= strip_keys) return;
    const auto target = [&](unsigned row, unsigned chunk) {
      return &codes.at(first_row + row, first_chunk + chunk) + index * strip_keys * chunks;
    };

    const bool has_half_chunks = nibble_format<Format> && plane.width % (2 * chunk_bytes) != 0;
    if (present == UINT16_MAX && !has_half_chunks) {
#pragma unroll
      for (int row = 0; row < strip_keys; row += down, from += down * stride) {
#pragma unroll
        for (int chunk = 0; chunk < chunks; chunk += across)
          copy_async(target(row, chunk), from + chunk * chunk_bytes, chunk * chunk_bytes < row_bytes);
      }
      return;
    }
    constexpr int piece_bytes = nibble_format<Format> ? chunk_bytes / 2 : chunk_bytes;
#pragma unroll 1
    for (int row = 0; row < strip_keys; row += down, from += down * stride) {
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; chunk += across) {
#pragma unroll
        for (int byte = 0; byte < chunk_bytes; byte += piece_bytes) {
          copy_async<piece_bytes>(reinterpret_cast<std::byte*>(target(row, chunk)) + byte,
                                  from + chunk * chunk_bytes + byte,
                                  (present >> (first_row + row) & 1U) != 0 && chunk * chunk_bytes + byte < row_bytes);
        }
      }
    }
  }

  /// The same for the strip's scales, or for its block's ranges.
  template <int Threads>
  __device__ void fill_scales([[maybe_unused]] int index, [[maybe_unused]] const plane_view<Format>& plane,
                              [[maybe_unused]] token_place place, [[maybe_unused]] int head) noexcept {
    if constexpr (scaled_format<Format> || staged_format<Format>) {
      constexpr int chunk_scales = chunk_bytes / sizeof(*plane.scales);
      const int first = static_cast<int>(threadIdx.x % Threads) * chunk_scales;
      if constexpr (scaled_format<Format>) {
        if (first < strip_keys)
          copy_async(&this->scales[index][first],
                     plane.scales + plane.scale_strides.at(place.block, head, 0) + place.offset + first, true);
      } else if (first < Width) {
        static_assert(Width <= Threads * chunk_scales);
        constexpr int field_width = Width / operands<Format>::fields;
        const int units = plane.width / operands<Format>::fields;
        const std::int64_t at =
            plane.scale_strides.at(place.block, head, 0) + (first / field_width * units + first % field_width);
        copy_async(&this->steps[index][first], plane.scales + at, first % field_width < units);
        copy_async(&this->centres[index][first], plane.centres + at, first % field_width < units);
      }
    }
  }

 private:
  template <int Threads>
  static constexpr unsigned row_threads = std::gcd(std::gcd(chunks, Threads), 8 * ceil_div(Threads, 128));
};

}  // namespace kvcache::detail::cuda
